"""Draws each chart of the docs from the table above it."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
# Each panel's title, and the rows of the table that it compares.
PANELS = {
    "MXFP4": ("`mxfp4`", "Humming MXFP4"),
    "MXFP4 W4A4 (Humming: FP8)": (
        "`mxfp4 --activations mxfp4`",
        "Humming MXFP4, FP8 activations with one scale a token",
    ),
    "MXFP8": ("`mxfp8`", "Humming MXFP8"),
}


def read_table(page: str, name: str) -> dict[str, list[str]]:
    paragraphs = (DOCS / page).read_text(encoding="utf-8").split("\n\n")
    chart = next(index for index, text in enumerate(paragraphs) if f"({name})" in text)
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in paragraphs[chart - 1].splitlines()]
    return {row[0]: row[1:] for row in rows}


def beside_vllm(table: dict[str, list[str]]) -> Figure:
    heading, _rule, *workloads = table
    models = table[heading]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(models)
    for column, model in enumerate(models):
        rates = [[float(re.sub("[,†]", "", rate)) for rate in table[row][column].split("/")] for row in workloads]
        places = [index + (column + 0.5) * width - 0.4 for index in range(len(workloads))]
        axes.bar(places, [ours / theirs for ours, theirs in rates], width, label=model)
    axes.axhline(1, color="black", linestyle=":", label="vLLM")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set(xlabel=heading.lower(), ylabel="output over vLLM's (higher is better)")
    axes.legend(loc="upper center", ncols=2)
    return figure


def beside_humming(table: dict[str, list[str]]) -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, rows) in zip(panels, PANELS.items(), strict=True):
        for label, row in zip(["nybble", "Humming"], rows, strict=True):
            ratios = [float(own) / float(cublas) for own, cublas in zip(table[row], table["cuBLAS bf16"], strict=True)]
            axes.plot(table["Rows"], ratios, marker="o", label=label)
        axes.axhline(1, color="grey", linestyle=":", label="cuBLAS bf16")
        axes.set(title=title, xlabel="rows", ylim=(0, 1.6))
    panels[0].set_ylabel("time over cuBLAS (lower is better)")
    panels[-1].legend(loc="lower right")
    return figure


def beside_llama_cpp(table: dict[str, list[str]]) -> Figure:
    heading, _rule, *rows = table
    figure = Figure(figsize=(12, 5), layout="constrained")
    panels = figure.subplots(1, len(table[heading]) // 2, sharey=True)
    # Each model has two columns: a size and a divergence.
    for column, axes in zip(range(0, len(table[heading]), 2), panels, strict=True):
        for maker in ("plain", "calibrated", "llama.cpp", "llm-compressor"):
            own = [row for row in rows if row.startswith(maker) and table[row][column]]
            sizes, divergences = ([float(table[row][index]) for row in own] for index in (column, column + 1))
            axes.scatter(sizes, divergences, label=maker)
            for row, point in zip(own, zip(sizes, divergences, strict=True), strict=True):
                label = row.removeprefix(maker).split(",")[0].strip(" `")
                # Points that lie close together get their labels on different sides.
                is_left = maker == "llama.cpp" or (maker != "calibrated" and label == "int4")
                offset, side = ((-6, -3), "right") if is_left else ((6, -3), "left")
                if row == "plain `nvfp4`":
                    offset, side = (0, 7), "center"
                axes.annotate(label, point, offset, textcoords="offset points", horizontalalignment=side)
        axes.margins(x=0.3)
        axes.set(title=table[heading][column].split(":")[0], xlabel="MB", yscale="log")
    panels[0].set_ylabel("KL divergence (lower is better)")
    panels[0].legend(loc="upper right")
    return figure


def main() -> None:
    for page, name, draw in [
        ("performance.md", "vllm.svg", beside_vllm),
        ("performance.md", "performance.svg", beside_humming),
        ("formats.md", "accuracy.svg", beside_llama_cpp),
    ]:
        # The same table gives the same file.
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nybble"}):
            draw(read_table(page, name)).savefig(DOCS / name, metadata={"Date": None})


if __name__ == "__main__":
    main()

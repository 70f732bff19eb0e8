"""Draws docs/performance.svg from the table above it in docs/performance.md."""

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


def read_table() -> dict[str, list[str]]:
    paragraphs = (DOCS / "performance.md").read_text(encoding="utf-8").split("\n\n")
    chart = next(index for index, text in enumerate(paragraphs) if "(performance.svg)" in text)
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in paragraphs[chart - 1].splitlines()]
    return {row[0]: row[1:] for row in rows}


def main() -> None:
    table = read_table()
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
    # The same table gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nybble"}):
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Prints decode speeds of a chat model with and without n-gram drafts, as rows of a table."""

import argparse
import json
import statistics
import subprocess

TEXT = (
    "The harbour froze in January, and the ferry stayed at the pier until the ice broke up in March. "
    "Children walked to school across the bay, while their parents mended nets in the old boathouse. "
    "When the first ship came back, the whole town went down to the water to watch it unload flour, coffee and mail. "
    "Nobody could remember a longer winter, and nobody wished for another."
)
WORKLOADS = {
    "repeat": ["--prompt", f"Repeat this text word for word: {TEXT}", "--output-len", "76"],
    "edit": [
        "--prompt",
        f"Correct the spelling: {TEXT.replace('school', 'shcool').replace('coffee', 'cofee')}",
        "--output-len",
        "76",
    ],
    "random tokens": [],
}
DRAFTS = [
    "--speculative-config",
    '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 3, "prompt_lookup_max": 5}',
]


def bench(command: list[str]) -> dict[str, float]:
    report: dict[str, float] = json.loads(subprocess.check_output([*command, "--json"]))
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `nybble bench`.")
    parser.add_argument("--program", default="build/bin/nybble")
    parser.add_argument("--runs", type=int, default=3)
    options, arguments = parser.parse_known_args()
    for name, workload in WORKLOADS.items():
        command = [options.program, "bench", *arguments, *workload]
        pairs = [(bench(command), bench(command + DRAFTS)) for _ in range(options.runs)]
        plain, drafted = (statistics.median(pair[side]["decode_tokens_per_s"] for pair in pairs) for side in (0, 1))
        last = pairs[-1][1]
        accepted = f"{last['acceptance_rate']:.0%}" if last["draft_tokens"] else "no drafts"
        print(f"| {name} | {plain:.0f} | {drafted:.0f} | {drafted / plain:.2f} | {accepted} |")


if __name__ == "__main__":
    main()

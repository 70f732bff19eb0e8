"""Writes unicode_tables.h: where the `tokenizers` library and our libraries know different editions of Unicode.

Run it with Python 3.11, whose Unicode 14 is that of the oldest PCRE2 that we accept, after
`pip install tokenizers unicodedata2`.
"""

import bisect
import importlib
import unicodedata
from collections import defaultdict
from pathlib import Path

tokenizers = importlib.import_module("tokenizers")
newest = importlib.import_module("unicodedata2")

CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]


def library_categories() -> dict[str, str]:
    """The general category of each character that the library's patterns know."""
    text = "".join(CHARACTERS)
    categories = {}
    for name in {newest.category(character) for character in CHARACTERS} - {"Cn"}:
        keep = tokenizers.pre_tokenizers.Split(tokenizers.Regex(rf"\p{{{name}}}+"), "removed", invert=True)
        for run, _ in keep.pre_tokenize_str(text):
            categories.update(dict.fromkeys(run, name))
    return categories


def stand_ins() -> list[list[int]]:
    """Rows of first, last, and the nearest old code point of the same category and UTF-8 length."""
    categories = library_categories()
    old = defaultdict(list)
    for character in CHARACTERS:
        if unicodedata.category(character) == categories.get(character) == newest.category(character):
            old[categories[character], len(character.encode())].append(ord(character))
    rows: list[list[int]] = []
    for character, category in sorted(categories.items()):
        if unicodedata.category(character) == category == newest.category(character):
            continue
        code = ord(character)
        if rows and rows[-1][1] == code - 1 and categories[chr(code - 1)] == category:
            rows[-1][1] = code
            continue
        candidates = old[category, len(character.encode())]
        place = bisect.bisect(candidates, code)
        _, nearest = min((abs(other - code), other) for other in candidates[max(place - 1, 0) : place + 1])
        rows.append([code, code, nearest])
    return rows


def unknown_to_normalizer() -> list[list[int]]:
    """Rows of first and last: characters that decompose, reorder or compose today, and not in the library."""
    decompose = tokenizers.normalizers.NFKD().normalize_str
    unknown: set[str] = set()
    old_parts: set[str] = set()
    new_parts: set[str] = set()
    for character in CHARACTERS:
        parts = newest.normalize("NFKD", character)
        if parts != character and decompose(character) == parts:
            old_parts.update(parts)
        elif parts != character:
            unknown.add(character)
            new_parts.update(set(newest.normalize("NFD", character)))
        elif newest.combining(character):
            between_extreme_classes = f"\u0345{character}\u0334"
            if decompose(between_extreme_classes) == between_extreme_classes:
                unknown.add(character)
    rows: list[list[int]] = []
    for code in sorted(map(ord, unknown | (new_parts - old_parts))):
        if rows and rows[-1][1] == code - 1:
            rows[-1][1] = code
        else:
            rows.append([code, code])
    return rows


def table(declaration: str, rows: list[list[int]], per_line: int) -> str:
    cells = ["{" + ", ".join(f"0x{code:05X}" for code in row) + "}," for row in rows]
    lines = ["    " + " ".join(cells[i : i + per_line]) for i in range(0, len(cells), per_line)]
    return "\n".join([f"inline constexpr {declaration}[] = {{", *lines, "};"])


def main() -> None:
    if unicodedata.unidata_version != "14.0.0":
        raise SystemExit("this needs Python 3.11")
    Path(__file__).with_name("unicode_tables.h").write_text(f"""\
// Made by make_unicode_tables.py from tokenizers {tokenizers.__version__} and Unicode {newest.unidata_version}.
#pragma once

namespace nybble {{

struct CodePointRange {{
  char32_t first;
  char32_t last;
  char32_t stand_in = 0;
}};

// clang-format off
{table("CodePointRange kStandIns", stand_ins(), 3)}

{table("CodePointRange kUnknownToNormalizer", unknown_to_normalizer(), 5)}
// clang-format on

}}  // namespace nybble
""")


if __name__ == "__main__":
    main()

"""Runs clang-tidy from the top of a checkout, except on files that have passed before with the very same inputs."""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

TIDY = "clang-tidy-19"
CLANG = "clang++-19"
ROOT = Path.cwd()
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble" / "clang-tidy"
DECLARES_SHORT_NAME = re.compile(rb"\busing\s+[\w:]+\s*[;,]|\bnamespace\s+\w+\s*=")
UNITY_MEMBER = re.compile(r'^#include "(.+)"$', re.MULTILINE)
UNUSED_NAME_CHECKS = "--checks=-*,misc-unused-using-decls,misc-unused-alias-decls"


@dataclass(frozen=True)
class Unit:
    source: Path
    directory: Path
    flags: tuple[str, ...]
    target: str | None  # None if this build leaves the file out

    def run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*command, *self.flags], cwd=self.directory, capture_output=True, text=True, errors="replace"
        )


def read_units(database: Path) -> list[Unit]:
    units = []
    for entry in json.loads(database.read_text()):
        words = shlex.split(entry["command"])
        # -Werror is for the compiler that the warnings were chosen for.
        flags = tuple(word for word in words[1 : words.index("-o")] if word != "-Werror")
        target = words[words.index("-o") + 1].partition(".dir/")[0]
        file = Path(entry["file"])
        members = UNITY_MEMBER.findall(file.read_text()) if file.parent.name == "Unity" else [file]
        units += [Unit(Path(member), Path(entry["directory"]), flags, target) for member in members]
    return units


def units_of(source: Path, built: list[Unit]) -> list[Unit]:
    """The ways in which a file is compiled. One that this build leaves out borrows its nearest neighbour's flags."""
    if own := [unit for unit in built if unit.source == source]:
        return own
    if "cuda" in str(source.relative_to(ROOT)) and not any(unit.source.suffix == ".cu" for unit in built):
        print(f"clang-tidy: skipped {source.relative_to(ROOT)}, which needs the CUDA toolkit")
        return []
    host = (unit for unit in built if unit.source.suffix == ".cpp")
    nearest = max(host, key=lambda unit: len(os.path.commonpath([unit.source, source])))
    return [replace(nearest, source=source, target=None)]


@functools.cache
def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def fingerprint(unit: Unit, version: str) -> str | None:
    """A hash of all that the verdict depends on, less the checkout's place. None if the includes cannot be found."""
    # clang-tidy defines this macro, and a file may include other headers under it.
    rule = unit.run(CLANG, "-M", "-w", "-D__clang_analyzer__", str(unit.source))
    if rule.returncode != 0:
        return None
    inputs = [unit.directory / name for name in shlex.split(rule.stdout.replace("\\\n", " "))[1:]]
    folders = {folder for file in inputs if file.is_relative_to(ROOT) for folder in file.parents}
    inputs += sorted(file for folder in folders if (file := folder / ".clang-tidy").is_file())
    lines = [version, digest(Path(__file__)), *unit.flags, *(f"{file} {digest(file)}" for file in inputs)]
    return hashlib.sha256("\n".join(lines).replace(str(ROOT), "<root>").encode()).hexdigest()


def batches_of(units: Iterable[Unit]) -> list[list[Unit]]:
    """The files of a target that share their flags, the largest batch first."""
    batches = defaultdict(list)
    for unit in units:
        # A file that is left out defines what its neighbours do, and a file of kernels includes itself.
        is_alone = unit.target is None or b"HWY_TARGET_INCLUDE" in unit.source.read_bytes()
        batches[unit.source if is_alone else unit.target, unit.directory, *unit.flags].append(unit)
    return sorted(batches.values(), key=len, reverse=True)


def pass_together(batch: list[Unit]) -> bool:
    """Nearly all of the time goes into headers, which files that are joined into one read only once."""
    texts = [unit.source.read_bytes() for unit in batch]
    with tempfile.NamedTemporaryFile() as joined:
        # After a change of macros, including a header again is no finding.
        joined.write(b"\n#undef NEXT_FILE\n".join(texts))
        joined.flush()
        first = batch[0]
        remap = ["-Xclang", "-remap-file", "-Xclang", f"{first.source};{joined.name}"]
        if first.run(TIDY, "--quiet", str(first.source), "--", *remap).returncode != 0:
            return False
    # A later file may use a name that this one declared in vain.
    declaring = [unit for unit, text in zip(batch, texts, strict=True) if DECLARES_SHORT_NAME.search(text)]
    return all(unit.run(TIDY, UNUSED_NAME_CHECKS, str(unit.source), "--").returncode == 0 for unit in declaring)


def passes_alone(unit: Unit) -> bool:
    result = unit.run(TIDY, "--quiet", str(unit.source), "--")
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
    return result.returncode == 0


def passing(batch: list[Unit]) -> list[Unit]:
    """Joined files may fail just because their names clash, so a finding counts only in a file on its own."""
    return batch if len(batch) > 1 and pass_together(batch) else list(filter(passes_alone, batch))


def remember(clean: list[Unit], keys: dict[Unit, str | None], version: str) -> list[Unit]:
    """Marks the files at once, so that an interrupted run keeps them, unless they were edited in the meantime."""
    digest.cache_clear()
    PASSES.mkdir(parents=True, exist_ok=True)
    for unit in clean:
        if (key := keys[unit]) and key == fingerprint(unit, version):
            (PASSES / key).touch()
    return clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("sources", nargs="+", type=Path)
    arguments = parser.parse_args()

    built = read_units(ROOT / "build" / "compile_commands.json")
    units = [unit for source in arguments.sources for unit in units_of(ROOT / source, built)]
    banner = subprocess.check_output([TIDY, "--version"], text=True)
    version = "".join(line for line in banner.splitlines() if "Host CPU" not in line)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        keys = pool.map(lambda unit: fingerprint(unit, version), units)
        due = {unit: key for unit, key in zip(units, keys, strict=True) if not (key and (PASSES / key).exists())}
        checked = pool.map(lambda batch: remember(passing(batch), due, version), batches_of(due))
        clean = [unit for batch in checked for unit in batch]
    print(f"clang-tidy: {len(clean)} clean, {len(units) - len(due)} cached, {len(due) - len(clean)} failed")
    return int(len(clean) < len(due))


if __name__ == "__main__":
    sys.exit(main())

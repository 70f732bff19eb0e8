"""Runs clang-tidy from the top of a checkout, except on files that have passed before with the very same inputs."""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

TIDY = "clang-tidy-19"
CLANG = "clang++-19"
ROOT = Path.cwd()
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble" / "clang-tidy"


@dataclass(frozen=True)
class Unit:
    source: Path
    directory: Path
    flags: list[str]

    def run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*command, *self.flags], cwd=self.directory, capture_output=True, text=True, errors="replace"
        )


def read_units(database: Path) -> list[Unit]:
    units = []
    for entry in json.loads(database.read_text()):
        words = shlex.split(entry["command"])
        # -Werror is for the compiler that the warnings were chosen for.
        flags = [word for word in words[1 : words.index("-o")] if word != "-Werror"]
        units.append(Unit(Path(entry["file"]), Path(entry["directory"]), flags))
    return units


def units_of(source: Path, built: list[Unit]) -> list[Unit]:
    """The ways in which a file is compiled. One that this build leaves out borrows its nearest neighbour's flags."""
    if own := [unit for unit in built if unit.source == source]:
        return own
    if "cuda" in str(source.relative_to(ROOT)) and not any(unit.source.suffix == ".cu" for unit in built):
        print(f"clang-tidy: skipped {source.relative_to(ROOT)}, which needs the CUDA toolkit")
        return []
    host = (unit for unit in built if unit.source.suffix == ".cpp")
    return [replace(max(host, key=lambda unit: len(os.path.commonpath([unit.source, source]))), source=source)]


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


def check(unit: Unit, version: str) -> str:
    key = fingerprint(unit, version)
    if key and (PASSES / key).exists():
        return "cached"
    result = unit.run(TIDY, "--quiet", str(unit.source), "--")
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
        return "failed"
    digest.cache_clear()
    if key and key == fingerprint(unit, version):  # nobody edited a file in the meantime
        PASSES.mkdir(parents=True, exist_ok=True)
        (PASSES / key).touch()
    return "clean"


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
        verdicts = list(pool.map(lambda unit: check(unit, version), units))
    print("clang-tidy:", ", ".join(f"{verdicts.count(kind)} {kind}" for kind in ("clean", "cached", "failed")))
    return int("failed" in verdicts)


if __name__ == "__main__":
    sys.exit(main())

"""The last step of scripts/wheel: makes the portable wheel and the archive from the wheels that pip has built.

Usage: bundle.py WORK_FOLDER OUTPUT_FOLDER
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

PLATFORM = "manylinux_2_28_x86_64"
# Headers and static archives, which leave no file of their own in the wheel.
LINKED_IN = {
    "cli11",
    "cuda-cudart-static",
    "fmt",
    "libboost-headers",
    "libhwy",
    "libstdcxx",
    "nlohmann_json",
    "opencl-headers",
    "yaml-cpp-static",
}
# The program opens OpenBLAS only to calibrate. A wheel, with its three copies of the engine, has no room for it.
IN_ARCHIVE_ALONE = ["libopenblas.so.0", "libgfortran.so.5", "libquadmath.so.0"]


def run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, check=True, env=os.environ | variables, stdout=sys.stderr)


def only(folder: Path, pattern: str) -> Path:
    (path,) = folder.glob(pattern)
    return path


def unpack(wheel: Path, folder: Path) -> Path:
    run("wheel", "unpack", "--dest", folder, wheel)
    return only(folder, "nybble-*")


def pack(tree: Path, folder: Path) -> Path:
    folder.mkdir()
    run("wheel", "pack", "--dest-dir", folder, tree)
    return only(folder, "*.whl")


def join_modules(work: Path, scratch: Path) -> Path:
    """One wheel with both modules. Python 3.11 prefers the one with its own name, and later ones do not see it."""
    tree = unpack(only(work, "parts/*-cp311-cp311-*.whl"), scratch / "first")
    later = unpack(only(work, "parts/*-cp312-abi3-*.whl"), scratch / "second")
    shutil.copy(later / "nybble/_native.abi3.so", tree / "nybble")
    run("patchelf", "--remove-rpath", tree / "nybble/bin/nybble", *tree.glob("nybble/*.so"))
    wheel = pack(tree, scratch / "joined")
    run("wheel", "tags", "--remove", "--abi-tag", "abi3", wheel)
    return only(wheel.parent, "*.whl")


def licences(work: Path, libraries: Path) -> Iterator[tuple[str, list[Path]]]:
    """The name and the licence files of each package that is linked in or has a file in that folder."""
    # auditwheel has put a hash into each name.
    files = {"lib/" + re.sub(r"-[0-9a-f]{8}\.", ".", file.name) for file in libraries.iterdir()}
    names = set(LINKED_IN)
    for record in [*work.glob("bundled/conda-meta/*.json"), *work.glob("compilers/conda-meta/*.json")]:
        package = json.loads(record.read_text())
        if package["name"] in names or files.intersection(package["files"]):
            names.discard(package["name"])
            files.difference_update(package["files"])
            texts = [
                path for path in Path(package["extracted_package_dir"], "info/licenses").rglob("*") if path.is_file()
            ]
            # GCC's libraries and PCRE2 have theirs among their files.
            texts += [record.parents[1] / file for file in package["files"] if re.match("(?i)share/.*licen[cs]e", file)]
            yield f"{package['name']}-{package['version']}", texts
    if names or files:
        sys.exit(f"error: no package has {', '.join(sorted(names | files))}")
    nanobind = importlib.metadata.distribution("nanobind")
    texts = [Path(file.locate()) for file in nanobind.files or [] if file.name == "LICENSE"]
    yield f"nanobind-{nanobind.version}", texts
    # The notices of GCC's libraries and of soxr only refer to these.
    for name in ("GPL-3", "LGPL-2.1"):
        yield name, [Path("/usr/share/common-licenses", name)]
    yield "marked", [Path("/usr/share/doc/libjs-marked/copyright")]


def add_licences(work: Path, libraries: Path, folder: Path) -> None:
    for name, texts in licences(work, libraries):
        if not texts:
            sys.exit(f"error: {name} comes with no licence")
        (folder / name).write_bytes(b"\n\n".join(text.read_bytes() for text in sorted(texts)))


def write_archive(work: Path, tree: Path, output: Path, scratch: Path) -> Path:
    top = scratch / f"{tree.name}-linux-x86_64"
    shutil.copytree(tree / "nybble/bin", top / "bin")
    shutil.copytree(tree / "nybble.libs", top / "lib")
    for name in IN_ARCHIVE_ALONE:
        shutil.copy(work / "bundled/lib" / name, top / "lib")
    shutil.copytree(only(tree, "*.dist-info/licenses"), top / "licenses")
    add_licences(work, top / "lib", top / "licenses")
    run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", top / "bin/nybble")

    def as_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
        return entry

    path = output / f"{top.name}.tar.gz"
    with tarfile.open(path, "w:gz", compresslevel=6) as archive:
        archive.add(top, top.name, filter=as_root)
    return path


def main(work: Path, output: Path) -> None:
    output.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        repair = ["auditwheel", "repair", "--plat", PLATFORM, "--only-plat", "--wheel-dir", f"{scratch}/repaired"]
        run(*repair, join_modules(work, scratch), LD_LIBRARY_PATH=str(work / "bundled/lib"))
        tree = unpack(only(scratch, "repaired/*.whl"), scratch / "whole")
        add_licences(work, tree / "nybble.libs", only(tree, "*.dist-info/licenses"))
        wheel = Path(shutil.copy(pack(tree, scratch / "done"), output))
        for path in (wheel, write_archive(work, tree, output, scratch)):
            print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))

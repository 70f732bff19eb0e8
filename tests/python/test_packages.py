"""What `cmake --install` and pip give, used from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from program import ROOT

CLEAN = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": "/nowhere/"}
QUESTION = "What is the capital of France?"


def run(*command, cwd="/", env=None, status=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN | (env or {}), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def assert_answers_without_a_gpu(program, model, *binaries):
    for file in binaries:
        assert not re.search(
            r"cuda|cublas|nccl|nvidia|opencl|not found|" + re.escape(str(ROOT)), run("ldd", file), re.I
        )
    answer = run(program, "run", model, QUESTION, "--temperature", 0, env=NO_GPUS)
    assert "Paris" in answer


@pytest.fixture(scope="module")
def prefix(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", programs.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_the_installed_tree_is_small_and_needs_no_gpu_software(prefix, smollm):
    assert sum(file.lstat().st_size for file in prefix.rglob("*")) < 100e6
    (library,) = prefix.rglob("libnybble.so")
    assert_answers_without_a_gpu(prefix / "bin/nybble", smollm, prefix / "bin/nybble", library)
    exported = {line.split()[-1] for line in run("nm", "--dynamic", "--defined-only", library).splitlines()}
    assert exported == set(re.findall(r"(nybble_\w+)\(", (prefix / "include/nybble.h").read_text()))


def test_an_outside_project_links_the_c_example(prefix, smollm, tmp_path):
    source = shutil.copytree(ROOT / "examples", tmp_path / "source")
    strict = "-DCMAKE_C_FLAGS=-std=c99 -Wall -Wextra -pedantic -Werror"
    run("cmake", "-S", source, "-B", tmp_path / "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", strict)
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/chat", smollm, QUESTION) == "The capital of France is Paris.\n"
    assert "not a directory" in run(tmp_path / "build/chat", "./nowhere", QUESTION, status=1)


def test_missing_dependencies_come_with_the_line_that_installs_them(tmp_path):
    configure = ["cmake", "-S", ROOT, "-G", "Ninja", "-B"]
    without = ["-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_hwy=ON"]
    log = run(*configure, tmp_path / "a", *without, env={"PKG_CONFIG_LIBDIR": "/nowhere"}, status=1)
    assert (
        "sudo apt-get install libfmt-dev libhwy-dev libnuma-dev libpcre2-dev libsndfile1-dev libsoxr-dev "
        "libutf8proc-dev libwebp-dev libyaml-cpp-dev\n" in log
    )
    assert "sudo apt-get install g++\n" in run(*configure, tmp_path / "b", env={"CXX": "/nowhere"}, status=1)


def mock_nvcc(folder, release):
    """Says its release as nvcc does, and compiles nothing."""
    folder.mkdir()
    banner = f"Cuda compilation tools, release {release}, V{release}.89"
    (folder / "nvcc").write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{banner}"\n')
    (folder / "nvcc").chmod(0o755)
    return folder / "nvcc"


def configure_with(compilers, source, build, *options, env=None, status=0):
    """Runs CMake where the machine's own nvcc is hidden, and returns its messages as one line."""
    path = os.environ["PATH"].split(":")
    hidden = [folder for folder in [*path, "/usr/local/cuda/bin"] if shutil.which("nvcc", path=folder)]
    if any(shutil.which("sh", path=folder) for folder in hidden):
        pytest.skip("nvcc is among the system's programs, and cannot be hidden")
    env = {
        "PATH": ":".join([*(str(nvcc.parent) for nvcc in compilers), *path]),
        "CUDACXX": "",
        "CUDA_PATH": "/nowhere",
    } | (env or {})
    command = ["cmake", "-S", source, "-B", build, "-G", "Ninja", f"-DCMAKE_IGNORE_PATH={';'.join(hidden)}", *options]
    return " ".join(run(*command, env=env, status=status).split())


def test_an_old_nvcc_leaves_cuda_out_unless_it_is_named(tmp_path):
    old = mock_nvcc(tmp_path / "old", "12.4")
    complaint = f"{old} is from CUDA 12.4, and 12.5 or later is needed"
    build = tmp_path / "build"
    assert f"Building without the CUDA back end: {complaint}" in configure_with([old], ROOT, build)
    assert complaint in configure_with([], ROOT, build, env={"CUDACXX": str(old)}, status=1)
    assert complaint in configure_with([], ROOT, build, f"-DCMAKE_CUDA_COMPILER={old}", status=1)


def test_the_first_nvcc_that_is_new_enough_is_tried(tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.22)", "project(p NONE)", f"include({ROOT}/cmake/Cuda.cmake)"]
    lines += ["nybble_choose_cuda_compiler()", 'message(STATUS "${NYBBLE_CUDA_PROBLEM}")']
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    assert "nvcc is neither on PATH nor" in configure_with([], tmp_path, tmp_path / "build")
    old = mock_nvcc(tmp_path / "old", "11.8")
    for release in ["12.5", "12.10"]:
        new = mock_nvcc(tmp_path / release, release)
        assert f"{new} cannot compile a test program" in configure_with([old, new], tmp_path, tmp_path / "build")


def test_a_native_build_tries_cuda_only_with_a_gpu_or_when_asked(tmp_path):
    if Path("/dev/nvidiactl").exists():
        pytest.skip("this machine's GPU cannot be hidden")
    lines = ["cmake_minimum_required(VERSION 3.22)", "project(p NONE)", f"include({ROOT}/cmake/Cuda.cmake)"]
    lines += ["nybble_choose_cuda_compiler()", 'message(STATUS "${NYBBLE_CUDA_PROBLEM}")']
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    nvcc = mock_nvcc(tmp_path / "bin", "13.0")

    def is_tried(*options, gpus=0):
        (smi := nvcc.with_name("nvidia-smi")).write_text(f"#!/bin/sh\n[ {gpus} != 0 ]\n")
        smi.chmod(0o755)
        log = configure_with([nvcc], tmp_path, tmp_path / "build", "-DNYBBLE_NATIVE=ON", "-DNYBBLE_CUDA=AUTO", *options)
        assert ("cannot compile a test program" in log) != ("has no NVIDIA GPU" in log)
        return "cannot compile a test program" in log

    assert not is_tried()
    assert is_tried(gpus=1) and is_tried("-DNYBBLE_CUDA=ON") and is_tried("-DNYBBLE_NATIVE=OFF")
    as_for_tests = ["-DNYBBLE_NATIVE=OFF", "-DNYBBLE_CUDA=WITH_GPU"]
    assert not is_tried(*as_for_tests) and is_tried(*as_for_tests, gpus=1)


@pytest.mark.parametrize(
    ("cards", "expected"), [("", "80"), ("8.9\n9.0", "80"), ("12.0\n10.0\n12.0", "80,120,100"), ("13.5", "80")]
)
def test_this_machines_cards_get_machine_code(tmp_path, cards, expected):
    nvcc = mock_nvcc(tmp_path / "bin", "13.0")
    for program, output in [(nvcc, "sm_80\nsm_89\nsm_100\nsm_120"), (nvcc.with_name("nvidia-smi"), cards)]:
        program.write_text(f"#!/bin/sh\necho '{output}'\n")
        program.chmod(0o755)
    lines = ["cmake_minimum_required(VERSION 3.22)", "project(p NONE)", f"include({ROOT}/cmake/Cuda.cmake)"]
    lines += ["nybble_choose_cuda_architectures(chosen nvcc)", 'message(STATUS "<${chosen}>")']
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    assert f"<{expected}>" in configure_with([nvcc], tmp_path, tmp_path / "build")


def test_a_wheel_from_a_git_url(programs, smollm, tmp_path):
    git = [
        "git",
        f"--git-dir={tmp_path}/nybble.git",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@t",
    ]
    for command in [["init"], ["add", "--", ".", ":!tests"], ["commit", "--message", "As it stands"]]:
        run(*git, *command, cwd=ROOT)
    # With the compilers and options of the main build, ccache has most of it.
    cache = (programs.parent / "CMakeCache.txt").read_text()
    options = [
        f"-D{name}={value}"
        for name, value in re.findall(r"(?m)^(NYBBLE_WERROR|NYBBLE_CUDA|CMAKE_\w+_COMPILER):\w+=(.*)", cache)
    ]
    env = {"CMAKE_ARGS": " ".join(options)}
    run(sys.executable, "-m", "pip", "wheel", f"git+file://{tmp_path}/nybble.git", "--wheel-dir", tmp_path, env=env)
    (wheel,) = tmp_path.glob("nybble-*.whl")

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    (package,) = tmp_path.glob("venv/lib/*/site-packages/nybble")
    assert_answers_without_a_gpu(tmp_path / "venv/bin/nybble", smollm, package / "bin/nybble", *package.glob("*.so"))
    example = shutil.copy(ROOT / "examples/generate.py", tmp_path)
    assert "Paris" in run(python, example, smollm).splitlines()[-1]
    version = run(python, "-c", "import nybble.ops; print('nybble', nybble.__version__)")
    assert version == run(programs / "nybble", "--version") == f"nybble {wheel.name.split('-')[1]}\n"
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, example, cwd=tmp_path)

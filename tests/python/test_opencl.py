"""What only the OpenCL back end has. The other files run their tests on it too."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from program import CHECKPOINTS, LONG_IDS, ROOT, distances
from serving import Server, followers_of
from test_logits import NAMES, known, worst_quarter

AWQ = CHECKPOINTS / "qwen2-awq-gemm"
EXACT = ["--device", "opencl", "--dtype", "float32"]
NO_CUDA = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def simulator(tmp_path):
    """Variables under which the only device is Oclgrind's, which calls itself a GPU."""
    (tmp_path / "drivers").mkdir()
    (tmp_path / "drivers/oclgrind.icd").write_text("/usr/lib/oclgrind/liboclgrind-rt-icd.so\n")
    return NO_CUDA | {"OCL_ICD_VENDORS": f"{tmp_path}/drivers", "XDG_CACHE_HOME": str(tmp_path)}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_float32_beside_the_producers(nybble, name, ranks):
    (long, *short), expected, tolerance = known(name)
    ours = nybble.logits(CHECKPOINTS / name, long, *EXACT, "-tp", ranks)
    assert worst_quarter(ours, expected[: len(long)]) <= tolerance["long_float32"]
    if ranks == 1:
        ours = np.concatenate([nybble.logits(CHECKPOINTS / name, ids, *EXACT) for ids in short])
        assert np.median(distances(ours, expected[len(long) :])) <= tolerance["short_float32"]


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_float32_beside_transformers(nybble, tmp_path, family):
    model = tiny_models.build(family)
    folder, expected = tiny_models.save(model, tmp_path), tiny_models.logits_of(model, LONG_IDS)
    for flags in [[], ["-tp", 3, "-ep", "--max-num-batched-tokens", 23]]:
        assert distances(nybble.logits(folder, LONG_IDS, *EXACT, *flags), expected).max() < 1e-4


@pytest.mark.parametrize("flags", [[], ["-tp", 2], ["--cpu-offload-gb", 1]], ids=["alone", "ranks", "offloaded"])
def test_ngram_tables_stay_on_the_host(nybble, tmp_path, flags):
    """The host hashes each sampled token, so no step may start before the last one's tokens have come back."""
    model = tiny_models.build("qwen3.8-flash")
    prompts = [LONG_IDS[:45], LONG_IDS[3:6]]
    request = {"prompt": prompts, "max_tokens": 9, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    folder = tiny_models.save(model, tmp_path)
    assert (
        distances(nybble.logits(folder, LONG_IDS, *EXACT, *flags), tiny_models.logits_of(model, LONG_IDS)).max() < 1e-4
    )
    with Server(nybble, folder, *EXACT, *flags) as server:
        replies = [own["token_ids"] for own in server.json("/v1/completions", request)["choices"]]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply == tiny_models.logits_of(model, prompt + reply[:-1])[-9:].argmax(-1).tolist()


def test_a_long_decode_does_not_drift(nybble):
    overrides = '{"max_position_embeddings": 8192, "num_hidden_layers": 1}'
    flags = ["--load-format", "dummy", "--hf-overrides", overrides, "--device", "opencl", "--tokens", 1024]
    decode = nybble.json("verify", AWQ, *flags)["decode"]
    assert decode["tokens"] > 900 and decode["worst_quarter_kl"] < 1e-6


def test_every_kernel_is_clean_under_oclgrind(programs, simulator, tmp_path):
    checks = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_CHECK_API": "1", "OCLGRIND_COMPUTE_UNITS": "4"}
    env = os.environ | simulator | checks
    command = [programs / "kernels_test", "--gtest_filter=On/SmallRuns*"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and "SKIPPED" not in done.stdout, done.stdout
    assert re.sub(r"\d+ warnings? generated.\n", "", done.stderr) == ""
    sources = "".join(path.read_text() for path in (ROOT / "src/backends/opencl/device").iterdir())
    compiled = b"".join(path.read_bytes() for path in tmp_path.glob("nybble/opencl/*")).decode("latin-1")
    assert set(re.findall(r"#define ENTRY_(\w+)", compiled)) == set(re.findall(r"KERNEL (\w+)\(", sources))


def test_auto_takes_an_opencl_gpu_that_can_be_used(nybble, simulator):
    def chosen(env):
        done = nybble("explain", AWQ, "--json", env=env)
        return json.loads(done.stdout)["layers"][0]["kernel"], done.stderr

    assert chosen(simulator) == ("opencl_fused", "")
    assert nybble.json("devices", env=simulator)["auto"] == "Oclgrind Simulator"
    for variable, value, problem in [
        ("OCLGRIND_MAX_WGSIZE", "128", "its work-groups hold 128 items, and the kernels need 256"),
        ("OCLGRIND_LOCAL_MEM_SIZE", "16384", "it has 16384 bytes of local memory, and the kernels need 32768"),
    ]:
        env = simulator | {variable: value}
        kernel, log = chosen(env)
        assert kernel.startswith("cpu") and log == f"warning: Oclgrind Simulator cannot be used: {problem}\n"
        assert problem in nybble.error("explain", AWQ, "--device", "opencl", env=env)
        assert problem in nybble("devices", env=env).stdout


def test_auto_leaves_a_cpu_to_its_own_kernels(nybble, tmp_path):
    (tmp_path / "pocl.icd").write_text("libpocl.so.2\n")
    env = NO_CUDA | {"OCL_ICD_VENDORS": str(tmp_path)}
    report = nybble.json("devices", env=env)
    assert [(device["device"], bool(device["problem"])) for device in report["devices"]] == [
        ("cuda", True),
        ("opencl:0", False),
        ("cpu", False),
    ]
    assert report["auto"] == "this CPU"
    assert nybble.json("explain", AWQ, "--device", "OpenCL:0", env=env)["layers"][0]["kernel"] == "opencl_fused"
    assert "opencl:1 is not among" in nybble.error("explain", AWQ, "--device", "opencl:1", env=env)
    assert "not in" in nybble.error("explain", AWQ, "--device", "opencl0", status=2)


def test_without_opencl_the_program_runs_and_says_why(nybble, tmp_path):
    (tmp_path / "libOpenCL.so.1").write_text("not a library")
    for variable, problem in [("LD_LIBRARY_PATH", "no OpenCL loader"), ("OCL_ICD_VENDORS", "no OpenCL driver")]:
        env = NO_CUDA | {variable: str(tmp_path)}
        assert problem in nybble("devices", env=env).stdout
        assert problem in nybble.error("explain", AWQ, "--device", "opencl", env=env)
        assert nybble("score", AWQ, "--ids", "/dev/stdin", stdin="[1, 2]", env=env).stderr == ""


def test_ranks_inherit_the_whole_list_of_drivers(nybble, tmp_path):
    """This loader does to the variable what the one in NVIDIA's toolkit does."""
    source = """#include <stdlib.h>
#include <string.h>
__attribute__((constructor)) static void cut(void) { strtok(getenv("OCL_ICD_FILENAMES"), ":"); }"""
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libOpenCL.so.1"], input=source.encode(), check=True)
    env = NO_CUDA | {"LD_LIBRARY_PATH": str(tmp_path), "OCL_ICD_FILENAMES": "one.so:two.so"}
    with Server(nybble, AWQ, "-tp", 2, "--skip-tokenizer-init", env=env) as server:
        (follower,) = followers_of(server.process.pid).values()
        assert "OCL_ICD_FILENAMES=one.so:two.so" in Path(f"/proc/{follower}/environ").read_text().split("\0")


def test_programs_are_kept_and_damaged_ones_made_again(nybble, tmp_path):
    def score(folder):
        # The driver's own cache stays where it is.
        env = {"XDG_CACHE_HOME": str(folder), "POCL_CACHE_DIR": str(Path.home() / ".cache/pocl/kcache")}
        return nybble("score", AWQ, "--ids", "/dev/stdin", "--device", "opencl", stdin="[1, 2, 3]", env=env)

    def stamps():
        return {path: path.stat().st_ino for path in tmp_path.glob("nybble/opencl/*")}

    expected, first = score(tmp_path).stdout, stamps()
    assert score(tmp_path).stdout == expected and stamps() == first
    cut, flipped, *_ = first
    cut.write_bytes(cut.read_bytes()[:-100])
    data = flipped.read_bytes()
    flipped.write_bytes(data[:-40] + bytes([data[-40] ^ 1]) + data[-39:])
    assert score(tmp_path).stdout == expected
    assert {path for path, stamp in stamps().items() if stamp != first[path]} == {cut, flipped}
    unwritable = score(cut)
    assert unwritable.stdout == expected and unwritable.stderr.count("will be compiled at every start") == 1


def test_a_layers_kv_fits_one_buffer(nybble, tmp_path):
    config = json.loads((AWQ / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "max_position_embeddings": 1 << 30}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert 3.9 * 2**30 < nybble.json("explain", tmp_path, "--platform", "b60")["memory"]["kv"] <= 4 * 2**30

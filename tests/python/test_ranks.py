"""Models that are split over processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from program import CHECKPOINTS, EXACT, LONG_IDS, Copy, distances
from serving import Server, followers_of, read_all, wait_for
from test_logits import NAMES, known, worst_quarter

LLAMA = CHECKPOINTS / "llama-bf16"
MPIRUN = [shutil.which("mpirun"), "--allow-run-as-root", "--oversubscribe"]
MPIRUN += ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
LAUNCH = "--mm-encoder-tp-mode data --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --trust-remote-code"


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize("name", NAMES)
def test_float32_beside_the_producers(nybble, name):
    (long, *short), expected, tolerance = known(name)
    for ranks in [2, 3, 8]:
        ours = nybble.logits(CHECKPOINTS / name, long, *EXACT, "-tp", ranks)
        assert worst_quarter(ours, expected[: len(long)]) <= tolerance["long_float32"]
    ours = np.concatenate([nybble.logits(CHECKPOINTS / name, ids, *EXACT, "-tp", 4) for ids in short])
    assert np.median(distances(ours, expected[len(long) :])) <= tolerance["short_float32"]


@pytest.mark.parametrize("name", ["qwen2-awq-gemm", "llama-gptq-4bit-desc-act", "gpt-oss-quark-router"])
def test_default_arithmetic(nybble, device, name):
    (ids, *_), expected, tolerance = known(name)
    for flags in [["-ep"], ["--max-num-batched-tokens", 1]]:
        ours = nybble.logits(CHECKPOINTS / name, ids[:100], "--device", device, "-tp", 2, *flags)
        assert np.median(distances(ours, expected[: len(ours)])) <= tolerance["long"]


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_families(nybble, tmp_path, family):
    model = tiny_models.build(family)
    folder, expected = tiny_models.save(model, tmp_path), tiny_models.logits_of(model, LONG_IDS)
    for flags in [["-tp", 2], ["-tp", 3, "-ep"], ["-tp", 8, "--max-num-batched-tokens", 7]]:
        assert distances(nybble.logits(folder, LONG_IDS, *EXACT, *flags), expected).max() < 1e-4
    # A code that differed would move a row by a hundred times as much.
    for rounding in [
        "-q mxfp4 --activations mxfp4 --rotation 8",
        "-q fp8 --activations fp8",
        "-q int8 --activations int8",
    ]:
        whole, split = (nybble.logits(folder, LONG_IDS[:12], *EXACT, *rounding.split(), "-tp", n) for n in [1, 4])
        assert np.median(distances(split, whole)) < 1e-5


def test_a_rank_reads_only_its_share(nybble, tmp_path):
    """Zero points that are not neutral fail whoever reads them."""
    model = Copy("llama-gptq-4bit-desc-act", tmp_path)
    name = "model.layers.0.mlp.up_proj.qzeros"
    dtype, shape, data = model.tensors[name]
    model.tensors[name] = (dtype, shape, data[:-4] + bytes(4))
    flags = [model.save(), "--device", "cpu", "--input-len", 4, "--output-len", 2, "-tp", 2]
    assert nybble.error("bench", *flags).startswith(f"error: rank 1 failed: tensor {name} holds zero points")
    nybble("bench", *flags, "--one-rank")


def test_under_mpirun_over_tcp(nybble, tmp_path):
    (ids, *_), expected, tolerance = known("qwen2-awq-gemm")
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    launcher = [*MPIRUN, "-n", "2", "--bind-to", "none"]
    command = [*launcher, nybble.path, "score", CHECKPOINTS / "qwen2-awq-gemm", "--ids", tmp_path / "ids.json", *EXACT]

    def run(*flags):
        return subprocess.run([*command, *flags], capture_output=True, text=True, timeout=120)

    done = run("-tp", "2", "--logits", tmp_path / "out.npy", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tokens"] == len(ids)
    ours = np.load(tmp_path / "out.npy")
    assert worst_quarter(ours, expected[: len(ids)]) <= tolerance["long_float32"]
    assert np.array_equal(ours, nybble.logits(CHECKPOINTS / "qwen2-awq-gemm", ids, *EXACT, "-tp", 2))
    assert "mpirun started 2 processes, but -tp asks for 3" in run("-tp", "3").stderr


@pytest.mark.parametrize("binding", [[], ["--bind-to", "core:overload-allowed"]])
def test_mpirun_binds_a_rank_to_one_core_only_if_asked(nybble, binding):
    def cores(pid):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return {Path(topology.format(cpu)).read_text() for cpu in os.sched_getaffinity(pid)}

    server = Server(nybble, LLAMA, "-tp", 2, "--device", "cpu", "--skip-tokenizer-init", status=1)
    server.command = [*MPIRUN, "-n", "2", *binding, *server.command]
    with server:
        threads = Path(f"/proc/{server.process.pid}/task").glob("*/children")
        ranks = [int(child) for path in threads for child in path.read_text().split()]
        assert [len(cores(rank)) for rank in ranks] == [1 if binding else len(cores(0))] * 2


def test_the_rank_with_the_least_memory_bounds_the_plan(nybble, tmp_path):
    """PoCL's device has as many GiB as a variable says, so two ranks can differ on one machine."""
    from test_families import GPT_OSS_120B

    devices = [found for found in nybble.json("devices")["devices"] if "Portable Computing" in (found["driver"] or "")]
    if not devices:
        pytest.skip("needs PoCL")
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_120B))
    bench = [nybble.path, "bench", tmp_path, "--load-format", "dummy", "-tp", "2", "--device", devices[0]["device"]]
    first, second = (["-n", "1", "env", f"POCL_MEMORY_LIMIT={gib}", *bench] for gib in [2, 1])
    done = subprocess.run([*MPIRUN, *first, ":", *second], capture_output=True, text=True, timeout=120)
    assert "counts on 1.07 GB of the first one's 2.15 GB" in done.stderr
    assert " has 483 MB" in done.stderr  # nine tenths, for two ranks


def test_the_launch_line_of_kimi(nybble, tmp_path, smollm):
    model = tiny_models.build("kimi")
    floats = tiny_models.save(model, tmp_path / "floats")
    nybble("quantize", floats, tmp_path / "kimi", "-q", "mxfp4", "--activations", "mxfp4")
    request = {"prompt": LONG_IDS[:9], "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    replies = []
    for ranks in [8, 1]:
        with Server(nybble, tmp_path / "kimi", "-tp", ranks, *LAUNCH.split(), "--tokenizer", smollm, *EXACT) as server:
            assert len(followers_of(server.process.pid)) == ranks - 1
            replies.append(server.json("/v1/completions", request)["choices"][0]["token_ids"])
    assert len(replies[0]) == 6 and replies[0] == replies[1]


def test_explain_plans_a_rank(nybble, tmp_path):
    from test_families import GPT_OSS_120B

    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_120B))
    whole, split = (nybble.json("explain", tmp_path, "--platform", "l40s", "-tp", n) for n in [1, 4])
    assert (whole["memory"]["fits"], split["memory"]["fits"], split["ranks"]) == (False, True, 4)
    assert 0.25 < split["memory"]["weights"] / whole["memory"]["weights"] < 0.27
    assert "it fits with -tp 2" in nybble("explain", tmp_path, "--platform", "l40s").stdout
    memory = nybble.json("explain", tmp_path, "--platform", "l40s", "--cpu-offload-gb", 2)["memory"]
    assert 2 << 30 <= memory["offloaded"] < 4 << 30
    assert memory["weights"] == pytest.approx(whole["memory"]["weights"] - memory["offloaded"], rel=0.01)


def test_offloading_needs_experts_and_a_gpu(nybble):
    assert "this model has none" in nybble.error("explain", LLAMA, "--platform", "h100", "--cpu-offload-gb", 1)
    assert "has no effect" in nybble("explain", LLAMA, "--device", "cpu", "--cpu-offload-gb", 1).stderr
    for flag, value in [("-tp", 0), ("-tp", 65), ("--cpu-offload-gb", "nan"), ("--cpu-offload-gb", -1)]:
        nybble.error("explain", LLAMA, flag, value, status=2)


@pytest.mark.parametrize("busy", [True, False])
def test_when_a_rank_dies_all_stop(nybble, device, busy):
    flags = ["-tp", 3, "--device", device, "--skip-tokenizer-init", "--max-num-seqs", 1]
    with Server(nybble, LLAMA, *flags, status=1) as server:
        followers = followers_of(server.process.pid)
        endless = {"prompt": [1], "ignore_eos": True, "max_tokens": 200, "n": 100}
        requests = [server.begin("/v1/completions", endless) for _ in range(2 * busy)]
        wait_for(
            lambda: (
                not busy or (server.metric("num_requests_waiting") > 100 and server.metric("generation_tokens_total"))
            )
        )
        os.kill(followers[2], signal.SIGKILL)
        server.process.wait(10)
        for request in requests:
            response = read_all(request)
            assert " 503 " in response and "rank 2 died of signal 9" in response
        assert "rank 2 died of signal 9 (Killed)\n" in server.log()
        assert not any(map(is_alive, followers.values()))


def test_followers_sleep_and_end_with_the_leader(nybble):
    with Server(nybble, LLAMA, "-tp", 3, "--device", "cpu", "--skip-tokenizer-init", status=-9) as server:
        followers = followers_of(server.process.pid).values()
        before = sum(map(cpu_seconds, followers))
        time.sleep(1)
        assert sum(map(cpu_seconds, followers)) - before < 0.2
        server.process.kill()
        wait_for(lambda: not any(map(is_alive, followers)), 10)
        assert server.log().count("rank 0 has died") == 1


def test_from_python():
    code = f"""
from nybble import LLM, SamplingParams
for ranks in [1, 2]:
    llm = LLM({str(LLAMA)!r}, tensor_parallel_size=ranks, skip_tokenizer_init=True, device="cpu", dtype="float32")
    print(llm.generate([{{"prompt_token_ids": [1, 5]}}], SamplingParams(seed=1))[0].outputs[0].token_ids)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "error" not in done.stderr, done.stderr
    whole, split = done.stdout.splitlines()
    assert whole == split

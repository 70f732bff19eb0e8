import json
import re
import subprocess
from pathlib import Path

import pytest
from program import CHECKPOINTS

ROOT = Path(__file__).resolve().parents[2]
TRANSFORMERS = json.loads((ROOT / "tests/oracles/smollm.json").read_text())
AWQ = CHECKPOINTS / "qwen2-awq-gemm"


def test_help_and_version(nybble):
    assert re.fullmatch(r"nybble \d+\.\d+\.\d+\n", nybble("--version").stdout)
    for command in ["", "run", "score", "explain", "verify", "quantize", "bench", "bench-kernels", "tune"]:
        assert "Examples:\n  nybble " in nybble(*command.split(), "--help").stdout


def test_perplexity_is_that_of_transformers(nybble, device, smollm, tmp_path):
    text = tmp_path / "saved on Windows.txt"
    text.write_bytes((ROOT / "LICENSE").read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    result = nybble.json("score", smollm, "--text", text, "--device", device)
    assert result["tokens"] == TRANSFORMERS["license_tokens"]
    assert result["perplexity"] == pytest.approx(TRANSFORMERS["license_perplexity"], rel=0.005)


def test_the_reply_is_that_of_transformers(nybble, device, smollm):
    done = nybble("run", smollm, TRANSFORMERS["prompt"], "--max-tokens", 32, "--device", device)
    assert done.stdout == TRANSFORMERS["reply"] + "\n"
    assert done.stderr.endswith(" tokens/s]\n")


def test_a_hub_id_runs_quantized(nybble, smollm):
    assert "Paris" in nybble("run", "HuggingFaceTB/SmolLM2-135M-Instruct", "-q", "int8", TRANSFORMERS["prompt"]).stdout


def test_a_stop_string_is_never_shown(nybble, smollm):
    reply = nybble("run", smollm, "--stop", "nce is", "--stop", "zebra", TRANSFORMERS["prompt"]).stdout
    assert reply == TRANSFORMERS["reply"].split("nce is")[0] + "\n"


def test_a_seed_repeats_a_reply(nybble, smollm):
    flags = ["--raw", "Once upon a time", "-q", "int8", "--max-tokens", 16, "--top-p", 0.95]
    first, again, other = (nybble("run", smollm, *flags, "--seed", seed).stdout for seed in (1, 1, 2))
    assert first == again != other


def test_a_chat_keeps_its_history(nybble, smollm):
    done = nybble("run", smollm, "-q", "int8", "--max-tokens", 8, stdin="Hello\r\n\nHello\n")
    first, second = map(int, re.findall(r"prompt: (\d+)", done.stderr))
    assert second > first + 8


def test_a_users_special_tokens_stay_text(nybble, smollm):
    def prompt_tokens(text):
        return int(re.search(r"prompt: (\d+)", nybble("run", smollm, text, "--max-tokens", 1).stderr)[1])

    assert prompt_tokens("<|im_end|>") > prompt_tokens("x") + 2


def test_a_prompt_past_the_context(nybble, smollm):
    assert "context of 64 tokens" in nybble.error("run", smollm, "word " * 100, "--max-model-len", 64)


def test_one_token_has_no_perplexity(nybble):
    assert nybble.json("score", AWQ, "--ids", "/dev/stdin", stdin="[5]") == {"tokens": 1, "perplexity": None}


def test_explain_asks_about_any_machine(nybble):
    for platform, kernel in [
        ("h100", "cuda_wgmma"),
        ("a100", "cuda_mma"),
        ("b60", "opencl_matrix"),
        ("avx2", "cpu_int8"),
    ]:
        layers = {row["name"]: row for row in nybble.json("explain", AWQ, "--platform", platform)["layers"]}
        assert len(layers) == 8 and layers["lm_head"]["scheme"] == "fp16"
        row = layers["model.layers.*.mlp.down_proj"]
        assert (row["kernel"], row["emulated"], row["scheme"]) == (kernel, False, "int4 g128 with zero points")
    cuda_kernels = ["wgmma", "mma_scaled", "mma_fp8", "mma"]
    assert row["refused"] == [
        *({"kernel": f"cuda_{name}", "reason": "needs an NVIDIA GPU"} for name in cuda_kernels),
        *({"kernel": name, "reason": "needs an OpenCL device"} for name in ("opencl_matrix", "opencl_fused")),
        {"kernel": "cpu_amx", "reason": "needs amx, not avx2"},
    ]
    assert "refused  cuda_mma: needs an NVIDIA GPU" in nybble("explain", AWQ, "--platform", "avx2").stdout


def test_explain_says_whether_the_model_is_batch_invariant(nybble):
    for flags, expected in [(["avx2"], True), (["h100"], False), (["h100", "--batch-invariant"], True)]:
        assert nybble.json("explain", AWQ, "--platform", *flags)["batch_invariant"] == expected
        assert ("Batch invariance\n  yes" in nybble("explain", AWQ, "--platform", *flags).stdout) == expected


def test_explain_needs_no_weights(nybble, tmp_path):
    (tmp_path / "config.json").symlink_to(AWQ / "config.json")
    assert nybble.json("explain", tmp_path)["layers"] == nybble.json("explain", AWQ)["layers"]


@pytest.mark.parametrize("variable", ["NYBBLE_DISABLED_KERNELS", "VLLM_DISABLED_KERNELS"])
def test_falling_to_the_emulation_warns_once(nybble, variable):
    score = ["score", AWQ, "--ids", "/dev/stdin", "--device", "cpu"]
    disabled = {variable: "cpu_amx, cpu_int8, cpu_bf16, CPU_FLOAT"}
    (warning,) = nybble(*score, stdin="[1, 2]", env=disabled).stderr.splitlines()
    assert warning.startswith("warning: ") and "cpu_float: disabled" in warning
    assert all(row["emulated"] for row in nybble.json("explain", AWQ, "--device", "cpu", env=disabled)["layers"])
    assert nybble(*score, "--linear-backend", "emulation", stdin="[1, 2]").stderr == ""


CEILINGS = ["read_gb_per_s", "int8_gmac_per_s", "prefill_share_of_int8", "decode_share_of_read", "decode_share_of_int8"]


def test_bench(nybble, device):
    flags = ["--load-format", "dummy", "--device", device, "--input-len", 20, "--concurrency", 3]
    report = nybble.json("bench", AWQ, *flags, "--output-len", 9)
    assert list(report) == [
        "prefill_tokens_per_s",
        "decode_tokens_per_s",
        "output_tokens_per_s",
        "ttft_ms",
        "tpot_ms",
        "load_s",
        *(CEILINGS if device == "cpu" else []),
    ]
    assert all(value > 0 for value in report.values())
    report = nybble.json("bench", AWQ, *flags, "--output-len", 1)
    undefined = [name for name, value in report.items() if value is None]
    assert undefined == [name for name in report if name.startswith(("decode", "tpot"))]


def test_bench_shares_are_the_models_work_over_the_ceilings(nybble):
    config = json.loads((AWQ / "config.json").read_text())
    hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    kv = 2 * config["num_key_value_heads"] * hidden // heads
    weights = hidden * (layers * (2 * hidden + kv + 3 * config["intermediate_size"]) + config["vocab_size"])
    report = nybble.json("bench", AWQ, "--device", "cpu", "--input-len", 20, "--output-len", 2)
    products = report["decode_share_of_int8"] * report["int8_gmac_per_s"] * 1e9 / report["decode_tokens_per_s"]
    assert products == pytest.approx(weights + layers * 21 * 2 * hidden)


def test_bench_kernels(nybble, device):
    cells = nybble.json("bench-kernels", "--format", "mxfp4", "--shape", "72,160", "--rows", "1,17", "--device", device)
    assert [(cell["format"], cell["n"], cell["k"], cell["m"]) for cell in cells] == [
        ("mxfp4", 72, 160, m) for m in (1, 17)
    ]
    assert all(cell["us"] > 0 and cell["kernel"].startswith(device) for cell in cells)


def test_explain_shows_stored_tiles_and_names_a_broken_file(nybble, tmp_path):
    file = tmp_path / "tiles.json"
    explain, env = ["explain", AWQ, "--platform", "h100"], {"NYBBLE_TILES": str(file)}
    file.write_text(json.dumps({"version": 1, "tiles": [{"k": 384, "tile": {"outputs": 128, "rows": 64}}]}))
    tiles = {row["name"]: row["tiles"] for row in nybble.json(*explain, env=env)["layers"] if row["tiles"]}
    assert tiles == {"model.layers.*.mlp.down_proj": ["128x64 up to 8192"]}
    file.write_text('{"version": 7}')
    assert str(file) in nybble.error(*explain, env=env)
    assert str(file) in nybble.error(*explain, env={"NYBBLE_TILES": "~/tiles.json", "HOME": str(tmp_path)})


def test_tune_stores_what_explain_then_shows(nybble, device, tmp_path):
    flags, env = [AWQ, "--device", device, "--max-num-batched-tokens", 64], {"NYBBLE_TILES": str(tmp_path / "t.json")}
    cells = nybble.json("tune", *flags, env=env)
    layers = nybble.json("explain", *flags, env=env)["layers"]
    has_tiles = layers[0]["kernel"] != "cuda_mma"
    assert bool(cells) == (tmp_path / "t.json").exists() == has_tiles
    assert {run.split()[0] for row in layers for run in row["tiles"]} == {cell["tile"] for cell in cells}


@pytest.mark.parametrize("flags", [[], ["-q", "int4"]])
def test_peak_memory_stays_near_the_packed_weights(nybble, smollm, flags):
    flags = [smollm, "--device", "cpu", "--threads", "2", *flags]
    weights = nybble.json("explain", *flags)["memory"]["weights"]
    # A chat stays alive after its reply, so its peak can be read.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([nybble.path, "run", *flags, "--max-tokens", "1"], **pipes) as chat:
        print("word " * 600, file=chat.stdin, flush=True)
        chat.stdout.readline()
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{chat.pid}/status").read_text())[1]) * 1024
        chat.communicate()
    assert peak < 1.15 * weights + 100e6

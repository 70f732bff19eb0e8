import json
from pathlib import Path

import numpy as np
import pytest
from program import CHECKPOINTS, EMULATION, Copy

ROOT = Path(__file__).resolve().parents[2]
NAMES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json"))


@pytest.mark.parametrize("name", NAMES)
def test_every_checkpoint_passes(nybble, device, name):
    report = nybble.json("verify", CHECKPOINTS / name, "--device", device)
    assert report["passed"] and report["against"] is None
    last = json.loads((CHECKPOINTS / name / "config.json").read_text())["num_hidden_layers"] - 1
    assert {f"model.layers.{last}.self_attn", "lm_head"} <= {layer["name"] for layer in report["layers"]}
    assert report["decode"]["tokens"] > 100
    if device == "cpu":
        assert (report["decode"]["kl"], report["decode"]["top1_agreement"]) == (0, 1)


def test_the_cost_of_quantizing_is_what_the_logits_give(nybble, smollm, tmp_path):
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode((ROOT / "LICENSE").read_text()).ids[:40]
    flags = ["-q", "mxfp4", "--device", "cpu"]
    report = nybble.json("verify", smollm, *flags, "--against", smollm, "--text", ROOT / "LICENSE", "--tokens", 40)
    ours, floats = (nybble.logits(smollm, ids, *given).astype(float) for given in (flags, flags[2:]))
    ours, floats = (logits - np.logaddexp.reduce(logits, 1, keepdims=True) for logits in (ours, floats))
    assert report["against"] == pytest.approx(
        {
            "tokens": 40,
            "kl": (np.exp(floats) * (floats - ours)).sum(1).mean(),
            "worst_quarter_kl": (np.exp(floats) * (floats - ours)).sum(1).reshape(4, 10).mean(1).max(),
            "top1_agreement": (ours.argmax(1) == floats.argmax(1)).mean(),
            "perplexity": np.exp(-ours[range(39), ids[1:]].mean()),
            "reference_perplexity": np.exp(-floats[range(39), ids[1:]].mean()),
        },
        rel=1e-4,
    )


def test_the_table(nybble):
    model = CHECKPOINTS / "llama-bf16"
    done = nybble("verify", model, "-q", "int4", "--against", model, "--tokens", 40)
    assert "random token ids" in done.stderr
    for words in ["The worst 8 of 11 layers", "Decode against a fresh prefill", "Against the float model", "Passed."]:
        assert words in done.stdout


def test_a_damaged_checkpoint_fails(nybble, device, tmp_path):
    copy = Copy("qwen3-quark-mxfp4-w4a4", tmp_path)
    dtype, shape, scales = copy.tensors["model.layers.1.mlp.down_proj.weight_scale"]
    copy.tensors["model.layers.1.mlp.down_proj.weight_scale"] = (dtype, shape, b"\xff" + scales[1:])
    done = nybble("verify", copy.save(), "--json", "--device", device, status=1)
    assert "error: model.layers.1.mlp.down_proj on " in done.stderr
    assert json.loads(done.stdout)["passed"] is False


def test_against_another_model(nybble, smollm):
    done = nybble("verify", CHECKPOINTS / "llama-bf16", "--against", smollm, status=1)
    assert "a vocabulary of 49152, not 128" in done.stderr


def test_the_cpus_own_rounding_stays_near_the_emulation(nybble, smollm):
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode((ROOT / "LICENSE").read_text()).ids[:256]
    flags = ["-q", "mxfp4", "--device", "cpu"]
    fast, exact = (nybble.logits(smollm, ids, *flags, *kernels).astype(float) for kernels in ([], EMULATION))
    fast, exact = (logits - np.logaddexp.reduce(logits, 1, keepdims=True) for logits in (fast, exact))
    assert 0 < (np.exp(exact) * (exact - fast)).sum(1).mean() < 0.006

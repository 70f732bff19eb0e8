"""The lists by which a config says which layers are quantized, and how."""

import json

import numpy as np
import pytest
from program import CHECKPOINTS, EXACT, SHORT_IDS, Copy

NAMES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json"))
MODELOPT = "qwen3-modelopt-nvfp4"
TYPO = "model.layers.7.mlp.up_proj"


def explain(nybble, name, changes, *flags):
    overrides = json.dumps({"quantization_config": changes})
    return nybble("explain", CHECKPOINTS / name, "--json", "--hf-overrides", overrides, *flags)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(
    ("name", "changes", "entry"),
    [
        ("qwen2-awq-gemm", {"modules_to_not_convert": ["embed_tokens", "input_layernorm", "up"]}, "up"),
        ("llama-gptq-4bit-desc-act", {"dynamic": {"-:lm_head": {}, "-:up_proj": {}}}, "-:up_proj"),
        ("llama-ct-w4a16-asym", {"ignore": ["lm_head", "Embedding", "re:.*norm$", "re:up_proj"]}, "re:up_proj"),
        ("qwen3-quark-mxfp4-w4a4", {"exclude": ["lm_head", "*.norm", "mlp.*"]}, "mlp.*"),
        (MODELOPT, {"ignore": ["lm_head*", TYPO], "exclude_modules": [TYPO]}, TYPO),
        ("llama-ar-nvfp4", {"extra_config": {"lm_head": {"bits": 16}, TYPO: {"bits": 16}}}, TYPO),
        ("llama-ar-nvfp4", {"modules_to_not_convert": ["head$", "ffn"]}, "ffn"),
    ],
)
def test_entries_that_match_nothing_are_reported(nybble, name, changes, entry, load_format):
    notes = explain(nybble, name, changes, "--load-format", load_format).stderr
    assert f"nothing in the model matches '{entry}' in the config's skip list" in notes


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_long_report_is_cut_short(nybble, method):
    changes = {"quant_method": method, "modules_to_not_convert": [f"model.layers.{i}" for i in range(10)]}
    notes = explain(nybble, "llama-bf16", changes, "--load-format", "dummy").stderr
    assert "matches 'model.layers.2', " in notes and "'model.layers.6' and 3 more" in notes


def test_the_producers_own_lists_match(nybble):
    for name in NAMES:
        assert "skip list" not in nybble("explain", CHECKPOINTS / name).stderr, name


def mixed(keys, algorithm="NVFP4"):
    layers = {key: {"quant_algo": algorithm} for key in keys}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    "parts", [[""], [".mlp", ".self_attn"], [".self_attn.qkv_proj", ".self_attn.o_proj", ".mlp.gate_up_proj", ".mlp"]]
)
def test_modelopt_keys_apply_to_their_children(nybble, tmp_path, parts):
    copy = Copy(MODELOPT, tmp_path)
    copy.config["quantization_config"] = mixed(f"model.layers.{i}{part}" for i in range(2) for part in parts)
    assert np.array_equal(*(nybble.logits(one, SHORT_IDS, *EXACT) for one in [copy.save(), CHECKPOINTS / MODELOPT]))


def test_modelopt_experts_by_their_parent_and_the_closest_key_wins(nybble, tmp_path):
    copy = Copy("gpt-oss-quark-router", tmp_path)
    config = copy.config["quantization_config"] = mixed(f"model.layers.{i}.mlp.experts" for i in range(2))
    config["quantized_layers"] |= {f"model.layers.{i}.mlp.experts.down_proj": {"quant_algo": "MXFP8"} for i in range(2)}
    config["quantized_layers"]["model.layers.0.self"] = {"quant_algo": "FP8"}
    layers = nybble.json("explain", copy.save(), "--load-format", "dummy")["layers"]
    schemes = {(row["name"].rpartition(".")[2], row["scheme"].split(",")[0]) for row in layers}
    assert {one for one in schemes if one[1] != "bf16"} == {("gate_up_proj", "nvfp4"), ("down_proj", "mxfp8")}


def test_a_quantized_layer_that_modelopt_does_not_list_is_named(nybble):
    overrides = json.dumps({"quantization_config": mixed(["model.layers.0"])})
    message = nybble.error("explain", CHECKPOINTS / MODELOPT, "--hf-overrides", overrides)
    assert "quantized_layers has no entry for model.layers.1.self_attn.q_proj" in message

"""The configs and tensor names of published FP8 and FP4 checkpoints, put on small models.

Each layer's codes and scales are random, and PyTorch works out the floats that they stand for. transformers runs those.
"""

import json
import math
import re

import numpy as np
import pytest
import torch
from program import CHECKPOINTS, EXACT, SHORT_IDS, Copy, distances
from safetensors.torch import load_file, save_file
from tiny_models import build, logits_of, save
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, FbgemmFp8Config

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LINEAR = re.compile(r"layers\.\d+\..*(_proj|\.w[123])\.weight$")


def spread(scales, shape, block):
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def powers_of_two(shape, block, middle):
    sizes = [math.ceil(size / side) for size, side in zip(shape, block, strict=True)]
    return (2.0 ** torch.randint(middle - 1, middle + 1, sizes)).to(torch.float8_e8m0fnu)


def fp4_codes(shape):
    codes = torch.randint(16, shape)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), E2M1[codes]


def fp8_in(block, name, dtype):
    def make(shape):
        codes, scales = (torch.randn(shape) * 64).to(torch.float8_e4m3fn), powers_of_two(shape, block, -9)
        return {"weight": codes, name: scales.view(dtype)}, codes.float() * spread(scales, shape, block)

    return make


def static_fp8(shape):
    codes, scale = (torch.randn(shape) * 64).to(torch.float8_e4m3fn), torch.tensor(0.0017).bfloat16()
    stored = {"weight": codes, "weight_scale_inv": scale, "activation_scale": torch.tensor(0.03).bfloat16()}
    return stored, codes.float() * scale.float()


def fp8_rows(shape):
    codes, scales = (torch.randn(shape) * 64).to(torch.float8_e4m3fn), (torch.rand(shape[0], 1) + 1) / 1000
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def mxfp4(shape):
    (codes, values), scales = fp4_codes(shape), powers_of_two(shape, (1, 32), -5)
    return {"weight": codes.view(torch.int8), "scale": scales}, values * spread(scales, shape, (1, 32))


def nvfp4(shape):
    codes, values = fp4_codes(shape)
    scales = (torch.rand(shape[0], shape[1] // 16) * 64 + 64).to(torch.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(1 / 3000)}
    return stored | {"input_scale": torch.tensor(0.004)}, values * spread(scales, shape, (1, 16)) / 3000


def packed_nvfp4(shape, input_scale=1.0):
    stored, floats = nvfp4(shape)
    scales = {"weight_global_scale": torch.tensor(3000.0), "input_global_scale": torch.tensor(input_scale)}
    return {"weight_packed": stored["weight"], "weight_scale": stored["weight_scale"]} | scales, floats


def mixed_precision(names):
    layers = {name: {"quant_algo": "NVFP4" if ".experts." in name else "MXFP8"} for name in names}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
DEEPSEEK = fp8_in((128, 128), "scale", torch.float8_e8m0fnu)
MINIMAX = fp8_in((1, 32), "weight_scale_inv", torch.uint8)
PACKED = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "group_size": 16}
PACKED |= {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"}
REQUANTIZED = BLOCKS | {"expert_dtype": "fp4", "quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}


def targeted(*targets):
    """compressed-tensors, with FP8 rows for these modules."""
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    group = {
        "targets": targets,
        "weights": weights,
        "input_activations": weights | {"strategy": "token", "dynamic": True},
    }
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


FP8_ROWS = {"fp8_e4m3 per row, activations fp8_e4m3 per token (absmax)"}
# By the checkpoint that has it: a family, the config, the format of routed experts and of the rest, and their schemes.
SPELLINGS = {
    "DeepSeek-V4": (
        "qwen3-moe",
        BLOCKS | {"expert_dtype": "fp4"},
        (mxfp4, DEEPSEEK),
        {"mxfp4, activations fp8_e4m3 g128 (rceil)"},
    ),
    "nvidia/DeepSeek-V4-NVFP4": (
        "qwen3-moe",
        REQUANTIZED | {"quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}}, "ignore": ["*.attn.*"]},
        (nvfp4, DEEPSEEK),
        {"nvfp4, activations nvfp4"},
    ),
    "the MTP layer of that": (
        "qwen3-moe",
        REQUANTIZED | {"ignore": ["model.*"]},
        (mxfp4, fp8_in((128, 128), "weight_scale_inv", torch.uint8)),
        {"mxfp4, activations fp8_e4m3 g128 (rceil)"},
    ),
    "MiniMax-M3.1": ("minimax", PACKED, (packed_nvfp4, MINIMAX), {"nvfp4", "nvfp4, activations nvfp4"}),
    "nvidia/MiniMax-M3-NVFP4": ("minimax", mixed_precision, (nvfp4, MINIMAX), {"nvfp4, activations nvfp4"}),
    "vLLM's names as targets": ("minimax", targeted("re:.*_proj$"), (fp8_rows, fp8_rows), FP8_ROWS),
    "stored names as targets": (
        "minimax",
        targeted(r"re:.*experts\.\d+\.w[123]$", r"re:(?!.*\.experts\.).*_proj$"),
        (fp8_rows, fp8_rows),
        FP8_ROWS,
    ),
    "Ministral-3": (
        "qwen3-moe",
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "fmt": "float8_e4m3fn"},
        (static_fp8, static_fp8),
        {"fp8_e4m3 per tensor, activations fp8_e4m3 per tensor (static)"},
    ),
}


def write(folder, family, config, formats):
    """Saves a quantized model, and returns the same in floats."""
    save(build(family), folder)
    torch.manual_seed(0)
    floats, stored, names = load_file(folder / "model.safetensors"), {}, []
    for name, tensor in floats.items():
        if not LINEAR.search(name) or "vision" in name:
            stored[name] = tensor
            continue
        names.append(name.removesuffix(".weight"))
        tensors, floats[name] = formats[".experts." not in name](tensor.shape)
        stored |= {f"{names[-1]}.{own}": value.clone() for own, value in tensors.items()}
    save_file(floats, folder / "model.safetensors")
    loader = AutoModelForImageTextToText if family == "minimax" else AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", disable_mmap=True)
    save_file(stored, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = config(names) if callable(config) else config
    (folder / "config.json").write_text(json.dumps(settings))
    return model


@pytest.mark.parametrize("name", SPELLINGS)
def test_weights_and_schemes(nybble, tmp_path, name):
    family, config, formats, of_experts = SPELLINGS[name]
    expected = logits_of(write(tmp_path, family, config, formats), SHORT_IDS)
    assert distances(nybble.logits(tmp_path, SHORT_IDS, *EXACT, "--activations", "none"), expected).max() < 1e-3
    # Rounding the inputs moves the logits, but not far.
    rounded = nybble.logits(tmp_path, SHORT_IDS, *EXACT)
    assert 1e-3 < np.median(distances(rounded, expected)) < 0.5
    for load in ["auto", "dummy"]:
        layers = nybble.json("explain", tmp_path, "--platform", "h100", "--load-format", load)["layers"]
        assert {row["scheme"] for row in layers if ".experts" in row["name"]} == of_experts
        assert not any(row["emulated"] for row in layers)


def test_a_target_may_be_the_fused_projection_of_deepseek_v4(nybble, tmp_path):
    save(build("deepseek-v4"), tmp_path)
    overrides = json.dumps({"quantization_config": targeted("re:.*attn.*fused_wqa_wkv$")})
    layers = nybble.json("explain", tmp_path, "--load-format", "dummy", "--hf-overrides", overrides)["layers"]
    assert {row["name"] for row in layers if row["scheme"] in FP8_ROWS} == {"layers.*.attn.wq_a", "layers.*.attn.wkv"}


def test_fbgemm_leaves_inputs_unrounded_and_says_so(nybble, tmp_path):
    model = write(tmp_path, "qwen3-moe", FbgemmFp8Config().to_dict(), (fp8_rows, fp8_rows))
    assert distances(nybble.logits(tmp_path, SHORT_IDS, *EXACT), logits_of(model, SHORT_IDS)).max() < 1e-3
    assert "activation_scale_ub" in nybble("explain", tmp_path).stderr
    rounded = nybble("explain", tmp_path, "--activations", "fp8")
    assert "fp8_e4m3 per row, activations fp8_e4m3 per token" in rounded.stdout
    assert "activation_scale_ub" not in rounded.stderr


def test_minimax_placeholders_give_way_to_the_scale_that_was_trained(nybble, tmp_path):
    write(tmp_path, "minimax", PACKED, (packed_nvfp4, MINIMAX))
    stored, logits = load_file(tmp_path / "model.safetensors"), []
    for scale in [1.0, 16.0, 20.0]:
        scales = {name: torch.tensor(scale) for name in stored if name.endswith("w2.input_global_scale")}
        save_file({name: tensor.clone() for name, tensor in (stored | scales).items()}, tmp_path / "next")
        (tmp_path / "next").replace(tmp_path / "model.safetensors")
        logits.append(nybble.logits(tmp_path, SHORT_IDS, *EXACT))
    assert np.array_equal(logits[0], logits[1]) and not np.array_equal(logits[0], logits[2])
    assert "placeholder" in nybble("explain", tmp_path).stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"group_size": 32}, "group_size must be 16"),
        ({"moe_quant_format": "int4"}, "moe_quant_format is 'int4'"),
        ({"quantized_layers": {"layers.0.attn": {"quant_algo": "NVFP4"}}}, "layers.0.attn is no routed expert"),
        ({"quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "FP8"}}}, "quant_algo is 'FP8'"),
    ],
)
def test_other_formats_of_experts_are_refused(nybble, changes, words):
    overrides = json.dumps({"quantization_config": REQUANTIZED | changes})
    assert words in nybble.error("explain", CHECKPOINTS / "llama-bf16", "--hf-overrides", overrides)


def test_infinity_and_nan_in_a_config(nybble, tmp_path):
    copy = Copy("llama-bf16", tmp_path)
    notes = [None, math.inf, 'a \\" NaN, null', -math.inf, None, math.nan, {"__float__": "Infinity"}]
    copy.config["notes"] = notes
    nybble("quantize", copy.save(), tmp_path / "out", "-q", "int8")
    tagged = [{"__float__": word} for word in ["Infinity", "-Infinity", "NaN"]]
    written = json.loads((tmp_path / "out/config.json").read_text())["notes"]
    assert written == [None, tagged[0], notes[2], tagged[1], None, tagged[2], tagged[0]]
    for key, value, words in [
        ("rms_norm_eps", math.nan, "rms_norm_eps must be a number, not nan"),
        ("rms_norm_eps", tagged[0], "rms_norm_eps must be above 0, not inf"),
        ("hidden_size", math.inf, "hidden_size must be a whole number of at most 32 bits, not inf"),
    ]:
        (copy.folder / "config.json").write_text(json.dumps(copy.config | {key: value}))
        assert words in nybble.error("explain", copy.folder)

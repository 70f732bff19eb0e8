"""--kv-cache-dtype fp8, beside transformers with its keys and values rounded by PyTorch."""

import json
import sys

import numpy as np
import pytest
import tiny_models
import torch
from program import CHECKPOINTS, EMULATION, LONG_IDS, Copy, distances

FP8 = ["--kv-cache-dtype", "fp8"]
EXACT = ["--device", "cpu", "--dtype", "float32", *FP8]
FAMILIES = ["gpt-oss", "qwen3-moe", "deepseek", "minimax"]
# For keys and values, by layer. The smallest saturate.
SCALES = [(0.004, 0.3), (1.7, 0.005)]
ATTENTION = "model.layers.0.self_attn."


def numbers(*values):
    return ("F32", [len(values)], np.float32(values).tobytes())


def rounded(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def logits_with_rounded_cache(model, scales):
    source = sys.modules[type(model).__module__]
    attend = source.eager_attention_forward

    def attend_rounded(module, queries, keys, values, *rest, **options):
        key_scale, value_scale = scales[module.layer_idx]
        return attend(module, queries, rounded(keys, key_scale), rounded(values, value_scale), *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        if latent := getattr(source, "DeepseekV3Attention", None):
            expand = latent.expand_kv
            patch.setattr(
                latent,
                "expand_kv",
                lambda module, *cached: expand(
                    module, *(rounded(part, scales[module.layer_idx][0]) for part in cached)
                ),
            )
        else:
            patch.setattr(source, "eager_attention_forward", attend_rounded)
        return tiny_models.logits_of(model, LONG_IDS)


@pytest.fixture(scope="module", params=[(family, stored) for family in FAMILIES for stored in (False, True)], ids=str)
def case(request, tmp_path_factory):
    """A folder, with or without stored scales, and its logits."""
    family, stored = request.param
    model = tiny_models.build(family)
    folder = tiny_models.save(model, tmp_path_factory.mktemp(family))
    if stored:
        copy = Copy(folder, tmp_path_factory.mktemp("scaled"))
        modules = sorted(name.removesuffix("o_proj.weight") for name in copy.tensors if name.endswith("o_proj.weight"))
        for module, (key, value) in zip(modules, SCALES, strict=True):
            copy.tensors |= {module + "k_scale": numbers(key), module + "v_scale": numbers(value)}
        folder = copy.save()
    return folder, logits_with_rounded_cache(model, SCALES if stored else [(1, 1)] * 2)


def test_float32(nybble, case):
    folder, expected = case
    for flags in [[], EMULATION, ["--max-num-batched-tokens", 1]]:
        assert distances(nybble.logits(folder, LONG_IDS, *EXACT, *flags), expected).max() < 1e-4
    assert (
        np.median(distances(nybble.logits(folder, LONG_IDS, "--device", "cpu", "--dtype", "float32"), expected)) > 0.01
    )


def test_default_arithmetic(nybble, case, device):
    folder, expected = case
    for flags in [[], ["--max-num-batched-tokens", 1], EMULATION]:
        assert np.median(distances(nybble.logits(folder, LONG_IDS, "--device", device, *FP8, *flags), expected)) < 0.06
    assert nybble.json("verify", folder, "--device", device, "--tokens", 200, *FP8)["passed"]


def with_tensors(folder, tensors):
    copy = Copy("llama-bf16", folder)
    copy.tensors |= {ATTENTION + name: tensor for name, tensor in tensors.items()}
    return copy.save()


def test_every_spelling_of_the_scales(nybble, tmp_path):
    scale = numbers(0.003)
    spellings = [
        {"k_scale": scale, "v_scale": scale, "k_zero_point": ("F8_E4M3", [1], b"\0")},
        {"k_proj.k_scale": scale, "v_proj.v_scale": scale},
        {"k_proj.output_scale": scale, "v_proj.output_scale": scale},
        {"attn.k_scale": scale, "attn.v_scale": scale},
        {"kv_scale": ("F32", [], scale[2])},
    ]
    folders = [with_tensors(tmp_path / str(i), tensors) for i, tensors in enumerate(spellings)]
    first, *others = (nybble.logits(folder, LONG_IDS, *EXACT) for folder in folders)
    assert all(np.array_equal(first, other) for other in others)
    assert not np.array_equal(first, nybble.logits(CHECKPOINTS / "llama-bf16", LONG_IDS, *EXACT))
    for folder in folders:
        done = nybble("explain", folder, *FP8)
        assert "stored KV scales" in done.stdout and "unread" not in done.stderr


def test_scales_of_queries_are_noted_and_left(nybble, tmp_path):
    folder = with_tensors(tmp_path, {"q_scale": numbers(2)})
    assert f"{ATTENTION}q_scale are left unread" in nybble("explain", folder, *FP8).stderr


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("k_scale", numbers(1, 2), "k_scale holds 2 scales"),
        ("v_scale", numbers(0), "v_scale is 0, which is no scale"),
        ("v_proj.output_zero_point", ("I8", [1], b"\3"), "output_zero_point is not zero"),
    ],
)
def test_scales_that_cannot_be_honoured(nybble, tmp_path, name, tensor, words):
    folder = with_tensors(tmp_path, {name: tensor})
    assert words in nybble.error("explain", folder, *FP8)
    assert "KV scales are left unread" in nybble("explain", folder).stderr


def quark_cache(dtype):
    config = json.loads((CHECKPOINTS / "qwen3-quark-mxfp4-w4a16/config.json").read_text())["quantization_config"]
    layer = config["global_quant_config"] | {"output_tensors": {"dtype": dtype, "qscheme": "per_tensor"}}
    return {"layer_quant_config": {"*k_proj": layer}, "export": {"kv_cache_group": ["*k_proj"]}}


@pytest.mark.parametrize(
    ("name", "fitting", "other"),
    [
        ("llama-ct-w4a16-asym", {"kv_cache_scheme": {"type": "float"}}, {"kv_cache_scheme": {"type": "int"}}),
        ("qwen3-modelopt-nvfp4", {"kv_cache_quant_algo": "FP8"}, {"kv_cache_quant_algo": "NVFP4"}),
        ("qwen3-quark-mxfp4-w4a16", quark_cache("fp8_e4m3"), quark_cache("fp8_e5m2")),
    ],
)
def test_a_config_that_declares_another_cache(nybble, name, fitting, other):
    def command(changes):
        return ["explain", CHECKPOINTS / name, "--hf-overrides", json.dumps({"quantization_config": changes})]

    nybble(*command(fitting), *FP8)
    nybble(*command(other))
    assert "is not E4M3 with one static scale" in nybble.error(*command(other), *FP8)


def test_explain_shows_half_the_bytes(nybble):
    command = ["explain", CHECKPOINTS / "llama-bf16", "--platform", "h100", "--kv-cache-dtype"]
    wide, narrow = (nybble.json(*command, dtype) for dtype in ("auto", "fp8_e4m3"))
    assert wide["memory"]["kv"] == 2 * narrow["memory"]["kv"]
    assert narrow["attention"][0]["arithmetic"].endswith("e4m3 KV")
    assert "fp8_e5m2 is not supported" in nybble.error(*command, "fp8_e5m2")

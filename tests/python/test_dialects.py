"""One model in other spellings gives the same logits, and what is not understood is refused."""

import json

import numpy as np
import pytest
from program import CHECKPOINTS, EXACT, SHORT_IDS, Copy, distances

NAMES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json"))
ROTATED = "qwen3-quark-mxfp4-hadamard32"
GPTQ = "llama-gptq-4bit-desc-act"


@pytest.fixture
def same_logits(nybble):
    def check(copy, original):
        assert np.array_equal(
            nybble.logits(copy.save(), SHORT_IDS, *EXACT), nybble.logits(CHECKPOINTS / original, SHORT_IDS, *EXACT)
        )

    return check


def rename(copy, old, new):
    copy.tensors = {name.removesuffix(old) + new if name.endswith(old) else name: t for name, t in copy.tensors.items()}


def change(copy, ending, dtype, function):
    for name, (stored, shape, data) in copy.tensors.items():
        if name.endswith(ending):
            copy.tensors[name] = (stored, shape, function(np.frombuffer(data, dtype).reshape(shape)).tobytes())


@pytest.mark.parametrize("name", NAMES)
def test_no_layer_is_emulated_and_dummy_weights_follow_the_config(nybble, name):
    def rows(*flags):
        layers = nybble.json("explain", CHECKPOINTS / name, *flags)["layers"]
        assert not any(row["emulated"] for row in layers)
        return {(row["name"], row["scheme"].replace(", inputs reordered", ""), row["count"]) for row in layers}

    assert rows("--platform", "h100") == rows("--platform", "avx2") == rows("--load-format", "dummy")


def respelled(value, key=""):
    """Without nulls, with unknown keys, and with keywords in capitals."""
    if isinstance(value, list):
        return [respelled(item) for item in value]
    if isinstance(value, dict):
        kept = {name: respelled(item, name) for name, item in value.items() if item is not None}
        return (
            kept
            | {"added_later": None}
            | ({"note": "new"} if {"dtype", "num_bits", "quant_method"} & set(value) else {})
        )
    keywords = {"dtype", "qscheme", "quant_method", "format", "type", "strategy", "version", "name", "location"}
    return value.upper() if key in keywords and isinstance(value, str) else value


@pytest.mark.parametrize("name", NAMES)
def test_configs_as_people_save_them(nybble, tmp_path, name):
    folder = Copy(name, tmp_path).save()
    for file in folder.glob("*config.json"):
        text = json.dumps(respelled(json.loads(file.read_text())), indent=2)
        file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert np.array_equal(nybble.logits(folder, SHORT_IDS), nybble.logits(CHECKPOINTS / name, SHORT_IDS))


@pytest.mark.parametrize("name", [GPTQ, "qwen3-modelopt-nvfp4"])
def test_settings_in_a_file_of_their_own(same_logits, tmp_path, name):
    copy = Copy(name, tmp_path)
    del copy.config["quantization_config"]
    same_logits(copy, name)


def test_awq_with_its_old_keys(same_logits, tmp_path):
    copy = Copy("llama-awq-gemv", tmp_path)
    del copy.config["quantization_config"]
    (copy.folder / "quant_config.json").write_text(
        '{"zero_point": true, "q_group_size": 64, "w_bit": 4, "version": "GEMV"}'
    )
    same_logits(copy, "llama-awq-gemv")


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 64, "sym": False},
        {
            "quant_method": "gptq",
            "format": "gptq_v2",
            "checkpoint_format": "gptq_v2",
            "bits": 8,
            "dynamic": {r"+:model\.": {"bits": 4}},
        },
        {"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel", "bits": 4, "group_size": 64},
        {
            "quant_method": "auto-round",
            "packing_format": "auto_round",
            "bits": 4,
            "extra_config": {".*_proj": {"group_size": 64}},
        },
    ],
)
def test_zero_points_stored_as_they_are(same_logits, tmp_path, config):
    copy = Copy(GPTQ, tmp_path)
    change(copy, "qzeros", np.uint32, lambda words: words + 0x11111111)
    copy.config["quantization_config"] = config
    same_logits(copy, GPTQ)


def test_a_v1_zero_point_of_0_borrows_from_its_neighbour(nybble, tmp_path):
    logits = []
    for name, taken_off in [("gptq", 0x11111111), ("gptq_v2", 0)]:
        copy = Copy(GPTQ, tmp_path / name)
        change(copy, "qzeros", np.uint32, lambda words, taken_off=taken_off: words * 0 + (0x88808788 - taken_off))
        copy.config["quantization_config"] |= {"checkpoint_format": name, "sym": False}
        logits.append(nybble.logits(copy.save(), SHORT_IDS, *EXACT))
    assert np.array_equal(*logits)


@pytest.mark.parametrize("online", [None, {"online_rotation_layers": None}])
def test_rotated_layers_are_derived_where_they_are_not_listed(same_logits, tmp_path, online):
    copy = Copy(ROTATED, tmp_path)
    copy.config["quantization_config"]["algo_config"] = copy.config["quantization_config"]["algo_config"][0] | {
        "online_config": online
    }
    same_logits(copy, ROTATED)


def test_tuned_rotations_may_differ_within_a_fused_product(nybble, device, tmp_path):
    """Negating k's rotation and its weights changes nothing, unless k is given the rotation of q or v."""
    copy = Copy(ROTATED, tmp_path)
    copy.config["quantization_config"]["algo_config"][0]["trainable"] = True
    for name, (_, shape, data) in copy.tensors.items():
        if name.endswith("input_rotation"):
            copy.tensors[name] = (
                "F64",
                shape,
                (np.frombuffer(data, np.int8) / 32**0.5 * (-1 if "k_proj" in name else 1)).tobytes(),
            )
    change(copy, "k_proj.weight", np.uint8, lambda codes: codes ^ 0x88)
    flags = ["--device", device, "--activations", "none"]
    assert (
        distances(
            nybble.logits(copy.save(), SHORT_IDS, *flags), nybble.logits(CHECKPOINTS / ROTATED, SHORT_IDS, *flags)
        ).max()
        < 1e-6
    )


def test_mxfp8_in_three_dialects(nybble, tmp_path):
    nybble("quantize", CHECKPOINTS / "llama-bf16", tmp_path / "ours", "-q", "mxfp8")
    expected = nybble.logits(tmp_path / "ours", SHORT_IDS, *EXACT)
    spec = {"dtype": "fp8_e4m3", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    for config, scale in [
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": ["lm_head"]}, "weight_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["lm_head*"]}, "weight_scale"),
        ({"quant_method": "quark", "global_quant_config": {"weight": spec}, "exclude": ["lm_head"]}, "weight_scale"),
    ]:
        copy = Copy(tmp_path / "ours", tmp_path / config["quant_method"])
        copy.config["quantization_config"] = config
        rename(copy, "weight_scale", scale)
        assert np.array_equal(nybble.logits(copy.save(), SHORT_IDS, *EXACT, "--activations", "none"), expected)


def test_partial_fp8_blocks_are_the_same_as_their_scales_spelled_out(nybble, device, tmp_path):
    nybble("quantize", CHECKPOINTS / "llama-bf16", tmp_path / "ours", "-q", "fp8")
    logits = []
    for block_rows in [48, 1]:
        copy = Copy(tmp_path / "ours", tmp_path / str(block_rows))
        copy.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [block_rows, 128]}
        for name in [name for name in copy.tensors if name.endswith("weight_scale")]:
            del copy.tensors[name]
            rows, inputs = copy.tensors[name.removesuffix("_scale")][1]
            scales = (
                np.random.default_rng(0).uniform(2e-4, 6e-4, (-(-rows // 48), -(-inputs // 128))).astype(np.float32)
            )
            scales = scales if block_rows == 48 else scales.repeat(48, 0)[:rows]
            copy.tensors[name + "_inv"] = ("F32", scales.shape, scales.tobytes())
        logits.append(nybble.logits(copy.save(), SHORT_IDS, "--device", device))
    assert np.array_equal(*logits)


def test_kv_scales_are_noted_and_left(nybble, same_logits, tmp_path):
    copy = Copy("llama-ct-w4a16-asym", tmp_path)
    copy.config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    copy.tensors |= {f"model.layers.0.self_attn.{part}_scale": ("F32", [1], b"\0\0\0\x40") for part in "kv"}
    same_logits(copy, "llama-ct-w4a16-asym")
    assert "KV scales are left unread" in nybble("explain", copy.folder).stderr


def test_a_scale_over_the_batch_becomes_one_for_each_token(nybble):
    changes = {"quantization_config": {"config_groups": {"group_0": {"input_activations": {"dynamic": True}}}}}
    done = nybble("explain", CHECKPOINTS / "llama-ct-w4a16-asym", "--hf-overrides", json.dumps(changes))
    assert "each token gets its own" in done.stderr and "activations int8 per token" in done.stdout


def transform(**changes):
    return {"transform_config": {"config_groups": {"R4": changes}}}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (ROTATED, {"algo_config": None}, "unused tensors model.layers.0.mlp.down_proj.input_rotation"),
        (ROTATED, {"algo_config": [{"name": "rotation", "r3": True}]}, "r3 rotates queries and keys"),
        (ROTATED, {"algo_config": [{"name": "rotation", "r4": True}]}, "input_rotation is I8 [32, 32], but"),
        (ROTATED, {"algo_config": [{"name": "rotation", "r4": True, "rotation_size": 50}]}, "does not divide"),
        (ROTATED, {"algo_config": [{"name": "rotation", "online_r1_rotation": True}]}, "scaling_layers is missing"),
        (ROTATED, {"global_quant_config": {"weight": {"dtype": "int3"}}}, "weight.dtype is 'int3'"),
        (ROTATED, {"global_quant_config": {"weight": None}}, "rounding inputs alone"),
        (ROTATED, {"global_quant_config": {"input_tensors": {"group_size": 24}}}, "power of two from 8 to 256"),
        ("qwen3-quark-mxfp4-w4a4", {"algo_config": [{"name": "rotation", "r4": True}]}, "missing tensors"),
        ("llama-ct-w4a16-hadamard", transform(type="givens"), "'givens', an unknown transform"),
        ("llama-ct-w4a16-hadamard", transform(apply=[{"location": "k_cache"}]), "location is 'k_cache'"),
        (
            "llama-ct-w4a16-hadamard",
            transform(randomize=True),
            "missing tensors model.layers.0.mlp.down_proj.R4_input.perm",
        ),
        ("llama-ct-w4a16-asym", {"ignore": ["re:("]}, "'(', which is not a regular expression"),
        ("llama-ct-w4a16-asym", {"config_groups": {"group_0": {"weights": {"symmetric": True}}}}, "not neutral"),
        (GPTQ, {"bits": 3}, "bits is 3"),
        (GPTQ, {"checkpoint_format": "marlin"}, "'marlin', a packing"),
        (GPTQ, {"checkpoint_format": "gptq_v2"}, "q_proj.qzeros holds zero points that are not neutral"),
        (GPTQ, {"group_size": 65}, "g_idx does not put 65 inputs in each group"),
        ("qwen3-modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ', an algorithm"),
    ],
)
def test_what_is_not_understood_is_refused(nybble, name, changes, words):
    overrides = json.dumps({"quantization_config": changes})
    score = ["score", CHECKPOINTS / name, "--ids", "/dev/stdin", "--device", "cpu"]
    assert words in nybble.error(*score, "--hf-overrides", overrides, stdin="[1, 2]")

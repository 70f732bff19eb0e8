"""Gemma 3 and Gemma 4 beside transformers."""

import copy
import dataclasses
import json

import ml_dtypes
import numpy as np
import pytest
import tiny_models
import transformers as tf
from program import EMULATION, EXACT, LONG_IDS, Copy, distances
from test_speculation import drive
from tiny_gemmas import GEMMAS, LAYER_TYPES, build, published_config


class Saved:
    """A model's folder with the makers' config and names, its folder as it stands in memory, and its logits."""

    def __init__(self, config, folder):
        model = build(config)
        self.published = tiny_models.save(model, folder / "published")
        (self.published / "config.json").write_text(json.dumps(config))
        self.resaved = tiny_models.save(model, folder / "resaved", save_original_format=False)
        self.logits = tiny_models.logits_of(model, LONG_IDS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {family: Saved(published_config(family), tmp_path_factory.mktemp(family)) for family in GEMMAS}


def changed(family, changes=None, without=()):
    config = published_config(family)
    text = config.get("text_config", config)
    text.update(copy.deepcopy(changes or {}))
    for key in without:
        text.pop(key, None)
    return config


@pytest.mark.parametrize("family", GEMMAS)
def test_float32(nybble, saved, family):
    model = saved[family]
    for folder, flags in [
        (model.published, []),
        (model.published, [*EMULATION, "--max-num-batched-tokens", 37]),
        (model.resaved, ["--max-num-batched-tokens", 1]),
        (model.resaved, ["-tp", 2, "--max-num-batched-tokens", 7]),
        (model.published, ["-tp", 3, "--enable-expert-parallel"] if "experts" in family else ["-tp", 3]),
    ]:
        assert distances(nybble.logits(folder, LONG_IDS, *EXACT, *flags), model.logits).max() < 1e-4, flags


@pytest.mark.parametrize("family", ["gemma3", "gemma4-experts", "gemma4-edge"])
def test_default_arithmetic(nybble, saved, device, family):
    model = saved[family]
    for rows, ranks in [(512, 1), (7, 1), (1, 1), (37, 2)]:
        flags = ["--device", device, "--max-num-batched-tokens", rows, "-tp", ranks]
        logits = nybble.logits(model.published, LONG_IDS, *flags)
        # A close choice of experts may flip for a few tokens.
        assert np.quantile(distances(logits, model.logits), 0.9 if "experts" in family else 1) < 0.05
    flags = ["--device", device, "--tokens", 100, "-q", "mxfp4", "--activations", "mxfp4", "--kv-cache-dtype", "fp8"]
    assert nybble.json("verify", model.published, *flags)["passed"]


def test_experts_on_the_host(nybble, saved, device):
    if device == "cpu":
        pytest.skip("the CPU is the host")
    model = saved["gemma4-experts"]
    logits = nybble.logits(model.published, LONG_IDS, "--device", device, "--cpu-offload-gb", 1)
    assert np.quantile(distances(logits, model.logits), 0.9) < 0.05


@pytest.mark.parametrize("family", ["gemma4-experts", "gemma4-edge"])
def test_the_same_bits_for_any_threads_and_chunks(nybble, saved, family):
    flags = [saved[family].published, LONG_IDS, "--device", "cpu", "-q", "int4"]
    runs = [
        nybble.logits(*flags, "--threads", threads, "--max-num-batched-tokens", rows)
        for threads, rows in [(1, 512), (3, 7), (2, 1)]
    ]
    assert all(np.array_equal(run, runs[0]) for run in runs)


def test_rejected_drafts_leave_shared_kv_as_it_was(programs, saved):
    folder = saved["gemma4-edge"].published
    config = {"method": "draft_model", "model": str(folder), "quantization": "mxfp4", "num_speculative_tokens": 3}
    result, _, _ = drive(programs, folder, LONG_IDS, 40, config, *EXACT, "-tp", 2)
    logits = tiny_models.logits_of(build(published_config("gemma4-edge")), LONG_IDS + result["reply"][:-1])
    assert result["reply"] == logits[-40:].argmax(-1).tolist()
    assert 0 < result["accepted"] < result["drafted"]


def test_shared_kv_is_stored_once(nybble, saved):
    flags = ["explain", saved["gemma4-edge"].published, "--platform", "h100", "--load-format", "dummy"]
    shared = nybble.json(*flags)
    owners_alone = nybble.json(*flags, "--hf-overrides", '{"num_hidden_layers": 3, "num_kv_shared_layers": 0}')
    assert shared["memory"]["kv"] == owners_alone["memory"]["kv"]
    assert sorted(row["scheme"].partition("shared by ")[2] for row in shared["attention"]) == [
        "",
        "2 layers",
        "3 layers",
    ]


def test_the_unused_keys_and_values_that_the_makers_store(nybble, saved, tmp_path):
    model = saved["gemma4-edge"]
    padded = Copy(model.published, tmp_path)
    for name in ["k_proj", "v_proj", "k_norm"]:
        stored = "model.language_model.layers.{}.self_attn." + name + ".weight"
        padded.tensors |= {stored.format(layer): padded.tensors[stored.format(0)] for layer in (3, 4, 5)}
    assert distances(nybble.logits(padded.save(), LONG_IDS, *EXACT), model.logits).max() < 1e-4
    assert "and 8 more, since their layers share the KV" in nybble("explain", padded.folder).stderr


@pytest.mark.parametrize(
    "recipe", ["-q int4", "-q nvfp4 --activations none", "-q mxfp6 --activations mxfp6 --rotation 16"]
)
@pytest.mark.parametrize("family", ["gemma3", "gemma4-experts", "gemma4-edge"])
def test_quantize(nybble, saved, tmp_path, family, recipe):
    folder = saved[family].published
    nybble("quantize", folder, tmp_path, *recipe.split())
    assert np.array_equal(
        nybble.logits(tmp_path, LONG_IDS, *EXACT), nybble.logits(folder, LONG_IDS, *EXACT, *recipe.split())
    )


@pytest.mark.parametrize("recipe", ["-q int4 --rotation 32", "-q nvfp4", "-q int4 --quantize-embeddings"])
@pytest.mark.parametrize("family", ["gemma3", "gemma4-edge"])
def test_compressed_tensors_reads_what_is_written(nybble, saved, tmp_path, family, recipe):
    from producers import logits_by_producer

    nybble("quantize", saved[family].published, tmp_path, *recipe.split())
    assert distances(nybble.logits(tmp_path, LONG_IDS, *EXACT), logits_by_producer(tmp_path, LONG_IDS)).max() < 1e-4


def test_experts_as_nvidia_publishes_them(nybble, saved, device, tmp_path):
    """ModelOpt's NVFP4 for each expert's matrices, and floats for all else. The codes are random."""
    model = build(published_config("gemma4-experts"))
    stored = Copy(saved["gemma4-experts"].published, tmp_path)
    rng = np.random.default_rng(0)
    for key, stack in model.state_dict().items():
        parent, _, matrices = key.rpartition(".")
        if not parent.endswith(".experts"):
            continue
        del stored.tensors[key]
        names = ["down_proj"] if matrices == "down_proj" else ["gate_proj", "up_proj"]
        for index, expert in enumerate(stack):
            for name, matrix in zip(names, expert.chunk(len(names)), strict=True):
                rows, columns = matrix.shape
                codes = rng.integers(0, 16, (rows, columns), np.uint8)
                scales = rng.uniform(1, 4, (rows, columns // 16)).astype(ml_dtypes.float8_e4m3fn)
                outer = np.float32(rng.uniform(0.01, 0.03))
                values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales.astype(np.float32).repeat(
                    16, 1
                )
                matrix.numpy()[:] = values * outer
                module = f"{parent}.{index}.{name}"
                stored.tensors |= {
                    f"{module}.weight": ("U8", [rows, columns // 2], (codes[:, ::2] | codes[:, 1::2] << 4).tobytes()),
                    f"{module}.weight_scale": ("F8_E4M3", scales.shape, scales.tobytes()),
                    f"{module}.weight_scale_2": ("F32", [], outer.tobytes()),
                    f"{module}.input_scale": ("F32", [], np.float32(0.01).tobytes()),
                }
    floats = [
        f"model.language_model.layers.{layer}.{name}*" for layer in (0, 1) for name in ["mlp", "router", "self_attn"]
    ]
    stored.config["quantization_config"] = {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ["lm_head", "model.embed_vision*", "model.vision_tower*", *floats],
    }
    logits = nybble.logits(stored.save(), LONG_IDS, *EXACT, "--activations", "none")
    assert distances(logits, tiny_models.logits_of(model, LONG_IDS)).max() < 1e-4
    assert "skip list" not in nybble("explain", stored.folder).stderr
    assert nybble.json("verify", stored.folder, "--device", device, "--tokens", 100)["passed"]


# Beside these, every field of the config classes has a value in tiny_gemmas.py that is not its default.
HARMLESS = """transformers_version output_hidden_states return_dict dtype chunk_size_feed_forward id2label label2id
    problem_type initializer_range use_cache attention_dropout architectures"""
REFUSED = {"is_encoder_decoder": True, "hidden_activation": "gelu", "attn_logit_softcapping": 50.0}
APPLIED = {"rms_norm_eps": 0.01}


def test_every_field_has_a_verdict():
    tried = {key for _, config in GEMMAS.values() for key in config.get("text_config", config)}
    for kind in [tf.Gemma3TextConfig, tf.Gemma4TextConfig, tf.Gemma4UnifiedTextConfig]:
        assert {field.name for field in dataclasses.fields(kind)} <= {*tried, *HARMLESS.split(), *REFUSED, *APPLIED}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SLOWED = {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.3, "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "changes", "without"),
    [
        ("gemma3", APPLIED | {"rope_scaling": YARN, "layer_types": [*LAYER_TYPES[::-1], LAYER_TYPES[1]]}, []),
        ("gemma3", {"num_hidden_layers": 6}, ["sliding_window_pattern", "query_pre_attn_scalar", "head_dim"]),
        ("gemma3-text", {"rope_scaling": None}, ["rope_theta", "rope_local_base_freq", "num_key_value_heads"]),
        ("gemma4-text", APPLIED | {"num_hidden_layers": 7}, ["layer_types", "rope_parameters", "global_head_dim"]),
        ("gemma4-text", {"layer_types": [LAYER_TYPES[0]] * 2, "num_global_key_value_heads": None}, []),
        ("gemma4-text", {"rope_parameters": dict.fromkeys(LAYER_TYPES, SLOWED), "final_logit_softcapping": None}, []),
        ("gemma4-edge", APPLIED | {"attention_k_eq_v": True}, ["hidden_size_per_layer_input"]),
    ],
)
def test_settings_and_their_defaults(nybble, tmp_path, family, changes, without):
    model = Saved(changed(family, changes, without), tmp_path)
    for folder in [model.published, model.resaved]:
        assert distances(nybble.logits(folder, LONG_IDS, *EXACT), model.logits).max() < 1e-4


def by_layer_type(full=None, sliding=None):
    return {"rope_parameters": {"full_attention": full or {}, "sliding_attention": sliding or {}}}


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        ({"rope_theta": 99.0, "rope_local_base_freq": 7.0},) * 2,
        (by_layer_type({"rope_theta": 99.0}, {"rope_theta": 7.0}), {"rope_theta": 99.0, "rope_local_base_freq": 7.0}),
        ({"rope_scaling": None},) * 2,
        ({"rope_scaling": YARN},) * 2,
        (by_layer_type(YARN), {"rope_scaling": YARN}),
    ],
)
def test_overrides_of_rope_win_over_either_spelling(nybble, saved, overrides, changes):
    expected = tiny_models.logits_of(build(changed("gemma3", changes)), LONG_IDS)
    assert distances(expected, saved["gemma3"].logits).max() > 1e-3
    for folder in [saved["gemma3"].published, saved["gemma3"].resaved]:
        logits = nybble.logits(folder, LONG_IDS, *EXACT, "--hf-overrides", json.dumps(overrides))
        assert distances(logits, expected).max() < 1e-4


def test_overrides_of_the_global_heads_win_over_either_spelling(nybble, saved):
    flags = ["--load-format", "dummy", "--hf-overrides", '{"global_head_dim": 96, "num_global_key_value_heads": 4}']
    for folder in [saved["gemma4-text"].published, saved["gemma4-text"].resaved]:
        assert nybble.json("explain", folder, *flags)["attention"][1]["scheme"] == "4 heads of 96 over 4 KV heads"


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        *[(family, {key: value}, key) for key, value in REFUSED.items() for family in ["gemma3", "gemma4-text"]],
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("gemma3", {"partial_rotary_factor": 0.5}, "must be 1 in this family"),
        ("gemma4-text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-text", {"rope_parameters": {"rope_theta": 5.0}}, "must stand inside full_attention"),
        ("gemma4-text", {"num_global_key_value_heads": 3}, "num_global_key_value_heads must divide"),
        ("gemma4-text", {"per_layer_config": {"01": {"sliding_window": 4}}}, "cannot differ between layers"),
        ("gemma4-text", {"per_layer_config": {"last": {}}}, "is not the number of a layer"),
        ("gemma4-edge", {"num_kv_shared_layers": 5}, "leaves layer 1 with no earlier layer"),
        ("gemma4-edge", {"vocab_size_per_layer_input": 100}, "must be at least vocab_size"),
    ],
)
def test_settings_that_cannot_be_met(nybble, tmp_path, family, changes, words):
    (tmp_path / "config.json").write_text(json.dumps(changed(family, changes)))
    assert words in nybble.error("explain", tmp_path, "--load-format", "dummy")

"""Checkpoints whose makers store them otherwise than transformers saves them, and what depends on the context."""

import copy
import json

import numpy as np
import pytest
import tiny_models
import torch
import transformers as tf
from program import EXACT, LONG_IDS, distances
from safetensors.torch import load_file, save_file

STACKS = ("experts.gate_up_proj", "experts.down_proj")


def rewrite(folder, tensors=None, config=None):
    """Each argument is a function from the old contents to the new."""
    if tensors:
        changed = tensors(load_file(folder / "model.safetensors"))
        save_file({key: value.contiguous() for key, value in changed.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    return folder


def assert_agrees(nybble, folder, model, *flags, ids=LONG_IDS):
    assert distances(nybble.logits(folder, ids, *EXACT, *flags), tiny_models.logits_of(model, ids)).max() < 1e-4


def with_text_config(family, **changes):
    name, settings = copy.deepcopy(tiny_models.EVERY_FAMILY[family])
    settings.get("text_config", settings).update(changes)
    kind = getattr(tf, name)
    return tiny_models.from_config(kind, kind.config_class(**settings, tie_word_embeddings=False))


# With the first two widths one of the stacks is square, so that only the other shows the layout.
@pytest.mark.parametrize("width", [32, 64, 96])
def test_qwen3_vl_with_transposed_experts(nybble, tmp_path, width):
    model = with_text_config("qwen3-vl-moe", moe_intermediate_size=width)
    folder = tiny_models.save(model, tmp_path / "floats", save_original_format=False)
    rewrite(folder, lambda old: {key: value.mT if key.endswith(STACKS) else value for key, value in old.items()})
    assert_agrees(nybble, folder, model, "-tp", 2)
    nybble("quantize", folder, tmp_path / "int8", "-q", "int8")
    assert np.array_equal(
        nybble.logits(tmp_path / "int8", LONG_IDS, *EXACT), nybble.logits(folder, LONG_IDS, *EXACT, "-q", "int8")
    )


def stacks_in_fp8(model, block):
    """Rounds the model's experts in place. Returns their codes and scales by name; no block means a whole matrix."""
    stored = {}
    for key, stack in model.state_dict().items():
        if not key.endswith(STACKS):
            continue
        count, rows, columns = stack.shape
        high, wide = block or (rows, columns)
        blocks = stack.view(count, rows // high, high, columns // wide, wide)
        scales = blocks.abs().amax((2, 4), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        blocks.copy_(codes.float() * scales)
        stored |= {key: codes.view(stack.shape), f"{key}_scale_inv": scales[:, :, 0, :, 0]}
    return stored


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_in_blocks_of_fp8(nybble, tmp_path, transposed):
    model = with_text_config("qwen3-vl-moe", moe_intermediate_size=96)
    folder = tiny_models.save(model, tmp_path, save_original_format=False)
    stored = {key: value.mT if transposed else value for key, value in stacks_in_fp8(model, (32, 32)).items()}
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    rewrite(folder, lambda old: old | stored, lambda old: old | {"quantization_config": fp8})
    for ranks in [1, 2]:
        assert_agrees(nybble, folder, model, "--activations", "none", "-tp", ranks)

    name = "model.language_model.layers.1.mlp.experts.down_proj_scale_inv"
    assert name in nybble.error("explain", rewrite(folder, lambda old: old | {name: old[name][1:]}))
    rewrite(folder, lambda old: {key: value for key, value in old.items() if key != name})
    assert "missing tensors model.language_model.layers.1.mlp.experts.0.down_proj" in nybble.error("explain", folder)


def test_stacked_experts_in_static_fp8(nybble, tmp_path):
    """As Mistral publishes them. Each expert's scale of its inputs must count as it does in a layer of its own."""
    model = tiny_models.build("glm4-moe")
    stacked, apart = (tiny_models.save(model, tmp_path / name, save_original_format=False) for name in "ab")
    stored, own = stacks_in_fp8(model, None), {}
    for key in [key for key in stored if key.endswith(STACKS)]:
        stored[f"{key}_activation_scale"] = torch.linspace(0.002, 0.05, len(stored[key]))
        parent, layer = key.rsplit(".", 1)
        for ending, name in [("", "weight"), ("_scale_inv", "weight_scale_inv"), ("_activation_scale", "input_scale")]:
            own |= {f"{parent}.{i}.{layer}.{name}": part.clone() for i, part in enumerate(stored[key + ending])}
    fp8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}}
    rewrite(stacked, lambda old: old | stored, lambda old: old | fp8)
    rewrite(apart, lambda old: {key: old[key] for key in old if key not in stored} | own, lambda old: old | fp8)
    assert_agrees(nybble, stacked, model, "--activations", "none")
    rounded = nybble.logits(stacked, LONG_IDS, *EXACT)
    assert np.array_equal(rounded, nybble.logits(apart, LONG_IDS, *EXACT))
    assert distances(rounded, tiny_models.logits_of(model, LONG_IDS)).max() > 1e-3


def test_qwen2_5_vl_with_a_flat_config(nybble, tmp_path):
    def flat(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        older = {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
        return text | config | older

    model = tiny_models.build("qwen2.5-vl")
    folder = rewrite(tiny_models.save(model, tmp_path), config=flat)
    assert "model.norm.weight" in load_file(folder / "model.safetensors")
    assert_agrees(nybble, folder, model)


def test_a_head_that_only_the_language_models_config_ties(nybble, tmp_path):
    model = tiny_models.build("qwen3-vl")
    model.lm_head.weight.data.copy_(model.get_input_embeddings().weight)
    folder = rewrite(
        tiny_models.save(model, tmp_path),
        lambda old: {key: value for key, value in old.items() if key != "lm_head.weight"},
    )
    assert "missing tensor lm_head.weight" in nybble.error("explain", folder)
    rewrite(folder, config=lambda old: old | {"text_config": old["text_config"] | {"tie_word_embeddings": True}})
    assert_agrees(nybble, folder, model)


def test_minimax_m2_says_rotary_dim_alone(nybble, tmp_path):
    def as_published(config):
        config.pop("partial_rotary_factor", None)
        return config | {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_parameters": None}

    model = tiny_models.build("minimax-m2")
    assert_agrees(nybble, rewrite(tiny_models.save(model, tmp_path), config=as_published), model)


@pytest.mark.parametrize("family", ["granite-moe", "granite-4-moe"])
def test_quantize_writes_granites_stacks_as_it_does_those_of_transformers(nybble, tmp_path, family):
    model = tiny_models.build(family)
    for published in [True, False]:
        folder = tiny_models.save(model, tmp_path / f"{published}", save_original_format=published)
        written = tmp_path / f"{published}-written"
        nybble("quantize", folder, written, "-q", "nvfp4")
        assert np.array_equal(
            nybble.logits(written, LONG_IDS, *EXACT), nybble.logits(folder, LONG_IDS, *EXACT, "-q", "nvfp4")
        )
        assert "model.layers.1.block_sparse_moe.experts.4.up_proj.weight_packed" in load_file(
            written / "model.safetensors"
        )


def test_longrope_takes_its_factors_from_the_context(nybble, tmp_path):
    """transformers goes by the sequence, so a short one has the short factors, and the start of a long one the long."""
    model = tiny_models.build("phi")
    folder, short = tiny_models.save(model, tmp_path), LONG_IDS[:32]
    assert_agrees(nybble, folder, model, "--max-model-len", 32, ids=short)
    of_long = tiny_models.logits_of(model, LONG_IDS)[:32]
    assert distances(of_long, tiny_models.logits_of(model, short)).max() > 0.01
    for flags in [[], ["--max-model-len", 33]]:
        assert distances(nybble.logits(folder, short, *EXACT, *flags), of_long).max() < 1e-4

    for kind in ["su", "yarn"]:
        older = {key: tiny_models.LONGROPE[key] for key in ["short_factor", "long_factor"]} | {"type": kind}
        changes = {"rope_scaling": older, "rope_parameters": None, "partial_rotary_factor": 0.75}
        assert_agrees(nybble, rewrite(folder, config=lambda old, changes=changes: old | changes), model)


def test_llama_4_with_its_experts_one_by_one_and_its_first_config(nybble, tmp_path):
    def one_by_one(tensors):
        for key in [key for key in tensors if key.endswith(STACKS)]:
            names = ["gate_proj", "up_proj"] if "gate_up" in key else ["down_proj"]
            for expert, matrix in enumerate(tensors.pop(key)):
                for name, part in zip(names, matrix.T.chunk(len(names)), strict=True):
                    tensors[f"{key.rpartition('.')[0]}.{expert}.{name}.weight"] = part.clone()
        return tensors

    def first_config(config):
        del config["text_config"]["layer_types"], config["text_config"]["moe_layers"]
        config["text_config"] |= {"no_rope_layers": [], "attn_temperature_tuning": 4}
        return config

    model = tiny_models.build("llama4")
    assert_agrees(nybble, rewrite(tiny_models.save(model, tmp_path), one_by_one, first_config), model)


def test_nemotron_with_a_pattern_of_letters(nybble, tmp_path):
    def as_published(config):
        del config["layers_block_type"]
        return config | {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "time_step_limit": [0.0, np.inf]}

    model = tiny_models.build("nemotron-nano")
    folder = rewrite(tiny_models.save(model, tmp_path / "floats"), config=as_published)
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in load_file(folder / "model.safetensors")
    assert_agrees(nybble, folder, model)
    nybble("quantize", folder, tmp_path / "int8", "-q", "int8")
    assert np.array_equal(
        nybble.logits(tmp_path / "int8", LONG_IDS, *EXACT), nybble.logits(folder, LONG_IDS, *EXACT, "-q", "int8")
    )


def test_every_spelling_of_shared_indexers(nybble, tmp_path):
    model = tiny_models.build("glm5")
    folder = tiny_models.save(model, tmp_path)
    for changes in [{"index_topk_pattern": "FS"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}]:
        assert_agrees(nybble, folder, model, "--hf-overrides", json.dumps(changes | {"indexer_types": None}))


def test_deepseek_v4_under_its_makers_names_and_keys(nybble, tmp_path):
    def renamed(key):
        key = key.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        return key.replace(".attn.norm.", ".attn.kv_norm.")

    def as_published(config):
        for key in ["layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"]:
            del config[key]
        scaling = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 64}
        return config | {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "rope_scaling": scaling}

    model = with_text_config("deepseek-v4", compress_rates=None)
    folder = tiny_models.save(model, tmp_path / "floats")
    rewrite(folder, lambda old: {renamed(key): value for key, value in old.items()}, as_published)
    ids = [int(token) for token in np.random.default_rng(1).integers(4, 128, 270)]
    assert_agrees(nybble, folder, model, "--max-num-batched-tokens", 50, ids=ids)
    nybble("quantize", folder, tmp_path / "int8", "-q", "int8")
    assert np.array_equal(
        nybble.logits(tmp_path / "int8", LONG_IDS, *EXACT), nybble.logits(folder, LONG_IDS, *EXACT, "-q", "int8")
    )

    table = "layers.0.ffn.gate.tid2eid"
    assert f"{table} names expert 8" in nybble.error(
        "explain", rewrite(folder, lambda old: old | {table: old[table] + 1})
    )


def test_glm_flash_with_its_makers_keys(nybble, tmp_path):
    def as_published(config):
        text = config["text_config"]
        keys = {
            "num_heads": "linear_num_heads",
            "head_dim": "linear_head_dim",
            "gate_lower_bound": "linear_lower_bound",
        }
        text["linear_attn_config"] = {key: text.pop(flat) for key, flat in keys.items()}
        text["layer_types"] = [kind.replace("indexed", "deepseek_sparse") for kind in text["layer_types"]]
        return config

    model = with_text_config("glm5-flash", linear_lower_bound=-2.0)
    assert_agrees(nybble, rewrite(tiny_models.save(model, tmp_path), config=as_published), model)

    fp8 = {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.1.self_attn.q_proj"]}
    rewrite(tmp_path, config=lambda old: old | {"quantization_config": fp8})
    done = nybble("explain", tmp_path, "--load-format", "dummy", "--json")
    schemes = {row["name"].split(".")[-1]: row["scheme"] for row in json.loads(done.stdout)["layers"]}
    assert schemes["q_proj"] == "bf16" and "fp8" in schemes["k_proj"] and "skip list" not in done.stderr

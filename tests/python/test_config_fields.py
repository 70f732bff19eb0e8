"""Every field of transformers' config classes is applied, harmless or refused by name.

The fields are listed from the classes themselves, so a new one fails here until it has a verdict.
"""

import copy
import dataclasses
import json
from functools import cache

import numpy as np
import pytest
import tiny_models
import transformers as tf
from program import EXACT, LONG_IDS, ROOT, distances
from tiny_models import DENSE, FAMILIES, YARN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

IDS = LONG_IDS[:40]
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
LAYERED_WINDOW = WINDOW | {"max_window_layers": 1}
OMNI = FAMILIES["omni"]
QWEN2_VL = tiny_models.RELATIVES["qwen2.5-vl"]
MODELS = {
    "llama": ("LlamaForCausalLM", DENSE),
    "qwen2": ("Qwen2ForCausalLM", DENSE | LAYERED_WINDOW),
    "qwen3": ("Qwen3ForCausalLM", DENSE | LAYERED_WINDOW),
    "qwen3-moe": ("Qwen3MoeForCausalLM", tiny_models.QWEN | WINDOW),
    "omni": (OMNI[0], OMNI[1] | {"text_config": OMNI[1]["text_config"] | LAYERED_WINDOW}),
    "deepseek": ("DeepseekV3ForCausalLM", tiny_models.LATENT | {"n_routed_experts": 16}),
    **{family: FAMILIES[family] for family in ["gpt-oss", "kimi", "minimax"]},
    **{family: FAMILIES[family] for family in ["qwen3-next", "qwen3.5", "qwen3.5-moe"]},
    **{
        family: FAMILIES[family]
        for family in [
            "minimax-m2",
            "granite-4-moe",
            "muse-glimmer",
            "llama4",
            "nemotron-h",
            "glm5",
            "glm5-flash",
            "deepseek-v4",
        ]
    },
    **{
        family: model for family, model in tiny_models.RELATIVES.items() if family not in ("granite-4", "nemotron-nano")
    },
    "qwen2.5-vl": (QWEN2_VL[0], QWEN2_VL[1] | {"text_config": QWEN2_VL[1]["text_config"] | LAYERED_WINDOW}),
}

# These decide the shapes of tensors, and the small models have other values than the classes' defaults.
SIZES = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    moe_intermediate_size num_experts num_local_experts n_routed_experts kv_lora_rank q_lora_rank qk_rope_head_dim
    qk_nope_head_dim v_head_dim dense_intermediate_size shared_intermediate_size index_n_heads index_head_dim
    linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim
    shared_expert_intermediate_size intermediate_size_mlp moe_shared_expert_intermediate_size moe_latent_size
    mamba_n_heads mamba_d_head mamba_d_state mamba_expand mamba_num_heads mamba_head_dim ssm_state_size
    linear_head_dim linear_num_heads o_groups o_lora_rank hc_lowrank indexer_n_heads indexer_head_dim
    ple_embed_dim ngram_vocab_size_base split_ngram_parts"""
# A value that changes transformers' logits, or a function from the old value to one.
APPLIED = {
    "rms_norm_eps": 1e-4,
    "tie_word_embeddings": True,
    "attention_bias": lambda old: not old,
    "mlp_bias": True,
    "rope_parameters": lambda old: old | {"rope_theta": 777.0},
    "use_sliding_window": False,
    "sliding_window": 5,
    "max_window_layers": 0,
    "layer_types": lambda old: old[1:] + old[:1],
    "linear_conv_kernel_dim": 3,
    "mlp_layer_types": lambda old: old[::-1],
    "decoder_sparse_step": 2,
    "mlp_only_layers": [0],
    "first_k_dense_replace": 0,
    "num_experts_per_tok": 1,
    "norm_topk_prob": lambda old: not old,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.3,
    "n_group": lambda old: 2 if old == 1 else 8,
    "topk_group": 1,
    "rope_interleave": False,
    "swiglu_alpha": 1.1,
    "swiglu_limit": 0.5,
    "index_block_size": 4,
    "index_topk_blocks": 2,
    "index_local_blocks": 2,
    "use_qk_norm": lambda old: not old,
    "embedding_multiplier": 9.0,
    "attention_multiplier": 0.5,
    "residual_multiplier": 0.01,
    "logits_scaling": 0.5,
    "position_embedding_type": "nope",
    "original_max_position_embeddings": 16,
    "final_logit_softcapping": 1.0,
    "qk_scale_factor": 1.5,
    "output_multiplier": 0.3,
    "post_norm_eps": 0.1,
    "layer_rope_theta": lambda old: old[::-1],
    "moe_layers": [0],
    "interleave_moe_layer_step": 1,
    "no_rope_layers": [0, 1],
    "no_rope_layer_interval": 1,
    "attention_chunk_size": 5,
    "attn_temperature_tuning": False,
    "floor_scale": 3,
    "attn_scale": 0.5,
    "index_topk": 8,
    "index_kpool": 2,
    "linear_lower_bound": -1.0,
    "hc_eps": 0.05,
    "hc_sinkhorn_iters": 1,
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 32},
    "indexer_types": ["full", "full"],
    "layers_block_type": lambda old: old[1:] + old[:1],
    "layer_norm_epsilon": 1e-3,
    "time_step_limit": [0.4, 0.9],
    **dict.fromkeys(["mamba_n_groups", "n_groups"], 4),
    **dict.fromkeys(["mamba_d_conv", "conv_kernel"], 3),
    **dict.fromkeys(["mamba_conv_bias", "use_conv_bias"], False),
    **dict.fromkeys(["mamba_proj_bias", "use_bias"], True),
}
# Keys from which transformers derives lists, which it saves too.
DERIVED = {
    **dict.fromkeys(["use_sliding_window", "max_window_layers"], ("layer_types",)),
    "no_rope_layer_interval": ("no_rope_layers", "layer_types"),
    "interleave_moe_layer_step": ("moe_layers",),
    "rope_parameters": ("layer_rope_theta",),
    **dict.fromkeys(["rope_theta", "compress_rope_theta", "partial_rotary_factor"], ("rope_parameters",)),
    "first_k_dense_replace": ("mlp_layer_types",),
}
# Where a family's verdict is another.
APPLIED_IN = {
    "qwen3.8-flash": {
        "layer_types": ["linear_attention"] * 3,
        "output_gate_type": "silu",
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [3],
        "ple_conv_kernel_size": 2,
        "ngram_size": 2,
        "heads_per_ngram": 2,
        "make_ngram_vocab_size_divisible_by": 50,
        "seed": 5,
        "eos_token_id": [IDS[7], 2],
    },
    "phi": {"max_position_embeddings": 512},
    "deepseek-v4": {
        "rope_parameters": lambda old: {"main": old["compress"], "compress": old["main"]},
        "rope_theta": 777.0,
        "compress_rope_theta": 777.0,
        "partial_rotary_factor": 0.5,
    },
}
IGNORED_IN = {"nemotron-h": ["tie_word_embeddings"]}  # transformers saves both matrices, and both are used
REFUSED_IN = {
    "llama4": {"num_experts_per_tok": 2},
    "glm5-flash": {"indexer_types": ["full", "full", "shared"], "qk_rope_head_dim": 8},
    "deepseek-v4": {"n_shared_experts": 2, "norm_topk_prob": False, "attention_bias": True, "mlp_bias": True},
    "mistral4": {"n_group": 2, "topk_group": 2},
    "nemotron-h": {"n_shared_experts": 2, "sliding_window": 5}
    | dict.fromkeys(["attention_bias", "mlp_bias", "mamba_proj_bias"], True),
    **{family: {"mlp_bias": True, "layer_types": ["full_attention"] * 2} for family in ["deepseek-v3.2", "glm5"]},
}
REFUSED = {
    "mlp_hidden_act": "silu",
    "hc_mult": 2,
    "hc_count": 2,
    "indexer_kv_heads": 2,
    "index_kpool_always_select_tail": False,  # the first tokens would see nothing
    "scoring_func": "tanh",
    "mamba_hidden_act": "gelu",
    "hidden_act": "gelu",
    "hidden_activation": "gelu",
    "is_encoder_decoder": True,
    "architectures": ["LlamaForSequenceClassification"],
}
# Values that change nothing in transformers' logits for text.
HARMLESS = {
    "transformers_version": "9.9",
    "output_hidden_states": True,
    "return_dict": True,
    "dtype": "float16",
    "chunk_size_feed_forward": 4,
    "id2label": {"0": "a", "1": "b"},
    "label2id": {"a": 0, "b": 1},
    "problem_type": "regression",
    "initializer_range": 0.5,
    "use_cache": False,
    "pretraining_tp": 2,
    "attention_dropout": 0.5,
    "resid_pdrop": 0.5,
    "embd_pdrop": 0.5,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
    "router_jitter_noise": 0.5,
    "rotary_dim": 8,
    "max_position_embeddings": 512,  # it is the context, and YaRN's default; see below
    "num_mtp_layers": 0,  # test_speculation.py has the layer that it declares
    "num_nextn_predict_layers": 0,
    "mtp_layers_block_type": ["moe"],
    "num_logits_to_keep": 2,
    "hidden_dropout": 0.5,
    "expand": 3,
    "mamba_ssm_cache_dtype": "float16",
    "residual_in_fp32": True,
    **dict.fromkeys(["time_step_min", "time_step_max", "time_step_floor"], 0.05),  # they only initialize
    **dict.fromkeys(["use_mamba_kernels", "moe_shared_expert_overlap"], False),
    "rescale_prenorm_residual": True,  # it only initializes, and False would draw other random weights
    **dict.fromkeys(["mamba_chunk_size", "chunk_size"], 16),  # another would change transformers' roundings
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
# What a config with towers has beside its text_config.
OF_TOWERS = """text_config thinker_config vision_config audio_config talker_config token2wav_config enable_audio_output
    projection_hidden_size projection_layer_norm_eps projector_hidden_size position_id_per_seconds seconds_per_chunk
    image_token_id video_token_id audio_token_id image_token_index video_token_index audio_token_index user_token_id
    vision_start_token_id vision_end_token_id audio_start_token_id audio_end_token_id out_hidden_size
    projector_hidden_act vision_feature_layer multimodal_projector_bias spatial_merge_size boi_token_id eoi_token_id
    boi_token_index eoi_token_index image_start_token_id image_end_token_id video_start_token_id video_end_token_id"""

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The test gives it lists of the model's length.
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 32, "short_factor": [], "long_factor": []}
ROPES = [
    {"rope_type": "default", "mrope_section": [4, 6, 6]},
    {"rope_type": "linear", "factor": 3.0, "mscale_all_dim": 0.8},
    LLAMA3,
    LLAMA3 | {"original_max_position_embeddings": 32, "low_freq_factor": 2.0},
    YARN,
    {"rope_type": "yarn", "factor": 4.0},
    YARN | {"factor": None},
    YARN | {"attention_factor": 0.8, "mscale": 2.0, "mscale_all_dim": 1.0},
    YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
    YARN | {"mscale": 2.0, "truncate": None},
    YARN | {"mscale_all_dim": 2.0, "attn_factor": 0.9},
    YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    LONGROPE,
    LONGROPE | {"factor": 3.0, "mscale_all_dim": 0.5},
    LONGROPE | {"attention_factor": 0.8},
]
REFUSED_ROPES = ["dynamic", "proportional"]


def fields_of(kind):
    return {field.name for field in dataclasses.fields(kind)} | {*kind.attribute_map, *kind.attribute_map.values()}


def text_of(config):
    return config.get("text_config", config)


def class_of(family):
    return getattr(tf, MODELS[family][0])


@cache
def saved_config(family):
    config = class_of(family).config_class(**copy.deepcopy(MODELS[family][1]), tie_word_embeddings=False)
    # JSON has no infinity, and from_dict() does not read transformers' own spelling of it.
    saved = json.loads(
        config.to_json_string(use_diff=False),
        object_hook=lambda own: float(own["__float__"]) if "__float__" in own else own,
    )
    return saved | {"architectures": [MODELS[family][0]]}


def config_with(family, changes=None, without=()):
    config = copy.deepcopy(saved_config(family))
    text_of(config).update(changes or {})
    if "tie_word_embeddings" in (changes or {}):
        config["tie_word_embeddings"] = changes["tie_word_embeddings"]
    for key in without:
        text_of(config).pop(key, None)
    return config


def text_fields(family):
    return fields_of(type(class_of(family).config_class.from_dict(config_with(family)).get_text_config()))


class Oracle:
    """Has transformers make a model for a config.json, and runs it beside us."""

    def __init__(self, nybble, folder):
        self.nybble, self.folder = nybble, folder

    def agree(self, family, config, note=None):
        kind = class_of(family)
        # Small embeddings let the norms' epsilon show.
        model = tiny_models.from_config(kind, kind.config_class.from_dict(copy.deepcopy(config)), embedding_size=0.01)
        tiny_models.save(model, self.folder)
        expected = tiny_models.logits_of(model, IDS)
        assert distances(self.logits(config), expected).max() < 1e-4, note
        return expected

    def logits(self, config, *flags):
        (self.folder / "config.json").write_text(json.dumps(config))
        return self.nybble.logits(self.folder, IDS, *EXACT, "--threads", 1, *flags)

    def explain(self, config, *flags, run=None):
        (self.folder / "config.json").write_text(json.dumps(config))
        device = ["--device", "cpu"] if text_of(config).get("ple_layer_ids") else ["--platform", "h100"]
        return (run or self.nybble.json)("explain", self.folder, "--load-format", "dummy", *device, *flags)

    def error(self, config, *flags):
        return self.explain(config, *flags, run=self.nybble.error)


@pytest.fixture
def oracle(nybble, tmp_path):
    return Oracle(nybble, tmp_path)


@pytest.mark.parametrize("family", MODELS)
def test_every_field_has_a_verdict(family):
    judged = {*SIZES.split(), *APPLIED, *REFUSED, *HARMLESS, *APPLIED_IN.get(family, {})}
    assert text_fields(family) <= judged
    assert fields_of(class_of(family).config_class) | fields_of(tf.Qwen2_5OmniConfig) <= judged | {*OF_TOWERS.split()}


def test_every_kind_and_parameter_of_rope_has_a_verdict():
    assert set(ROPE_INIT_FUNCTIONS) <= {*REFUSED_ROPES, *(rope["rope_type"] for rope in ROPES)}
    tried = {key for keys in ROPES for key in keys}
    assert set(RopeParameters.__annotations__) <= tried | {"partial_rotary_factor"}  # which MiniMax's model has


@pytest.mark.parametrize("family", MODELS)
def test_fields_are_applied_harmless_or_refused(oracle, family):
    fields = text_fields(family)
    plain = oracle.agree(family, config_with(family))
    refused = REFUSED | REFUSED_IN.get(family, {})
    # The saved config has only one of two names for a list.
    skipped = {
        *refused,
        *IGNORED_IN.get(family, []),
        *({"layer_types", "layers_block_type"} - {*text_of(saved_config(family))}),
    }
    applied = {key: value for key, value in (APPLIED | APPLIED_IN.get(family, {})).items() if key not in skipped}
    harmless = {key: value for key, value in HARMLESS.items() if key in fields and key not in applied}
    assert np.array_equal(oracle.agree(family, config_with(family, harmless)), plain)
    for key in sorted(fields & {*refused}):
        assert key in oracle.error(
            config_with(family) | {key: refused[key]}
            if key == "architectures"
            else config_with(family, {key: refused[key]})
        )
    # Kimi's language model is DeepSeek's class.
    for key in sorted(fields & {*applied}) if family != "kimi" else ["tie_word_embeddings", "rms_norm_eps"]:
        value = applied[key](text_of(saved_config(family))[key]) if callable(applied[key]) else applied[key]
        changed = oracle.agree(family, config_with(family, {key: value}, DERIVED.get(key, ())), key)
        assert distances(changed, plain).max() > 1e-3, key


@pytest.mark.parametrize("family", MODELS)
def test_absent_keys_have_the_defaults_of_transformers(oracle, family):
    needed = ["num_experts_per_tok", "first_k_dense_replace", "use_sliding_window", "max_window_layers"]
    absent = {*APPLIED, *HARMLESS, "hidden_act"} - {*needed, "pad_token_id"}
    absent -= {
        **{family: {"rope_parameters"} for family in ["omni", "qwen2.5-vl"]},
        "kimi": {"n_group", "topk_group"},
        "nemotron-h": {"layers_block_type"},
        "qwen3.8-flash": {"eos_token_id"},
        "deepseek-v4": {"rope_parameters"},
    }.get(family, set())
    config = config_with(family, without=absent)
    text_of(config).get("rope_parameters", {}).pop("rope_theta", None)
    oracle.agree(family, config)

    expected = class_of(family).config_class.from_dict(copy.deepcopy(config)).get_text_config()
    plan = oracle.explain(config)
    assert plan["memory"]["context"] == expected.max_position_embeddings
    if window := getattr(expected, "sliding_window", None):
        assert any(row["scheme"].endswith(f"window {window}") for row in plan["attention"] + plan["ops"])


@pytest.mark.parametrize("family", ["llama", "deepseek"])
def test_rope(oracle, family):
    pairs = saved_config(family)["head_dim"] // 2
    for rope in ROPES:
        rope = rope | {key: [1 + len(key) * i / 9 for i in range(pairs)] for key in rope if rope[key] == []}
        oracle.agree(family, config_with(family, {"rope_parameters": rope}), rope)
    outside = {"rope_theta": 3e3, "original_max_position_embeddings": 16}
    older = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    oracle.agree(family, config_with(family, outside | {"rope_scaling": older}))
    for kind in REFUSED_ROPES:
        assert f"rope_type is '{kind}'" in oracle.error(config_with(family, {"rope_parameters": {"rope_type": kind}}))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"sliding_window": None, "layer_types": None}),
        ("deepseek", {"norm_topk_prob": None, "rope_interleave": None}),
        ("llama", {"sliding_window": 2048, "rope_interleaved": False, "comment": "x", "rotation_config": None}),
    ],
)
def test_nulls_and_keys_that_change_nothing(oracle, family, changes):
    oracle.agree(family, config_with(family, changes))


def test_the_biases_that_only_vllm_names(oracle):
    expected = oracle.agree("llama", config_with("llama", {"attention_bias": True}))
    assert distances(oracle.logits(config_with("llama", {"bias": True})), expected).max() < 1e-4


# Keys that are no field of a class. transformers or vLLM reads the first ones; the names of the last say enough.
FOR_NO_FAMILY = {
    "is_causal": False,
    "per_layer_config": {"1": {"rms_norm_eps": 1.0}},
    "transformers_weights": "other.safetensors",
    "attention_chunk_size": 8,
    "logit_scale": 0.5,
    "index_topk": 8,
    "use_index_cache": True,
    "rswa_window": 8,
    "llama_4_scaling": {"beta": 0.1},
    "shared_expert_intermediate_size": 32,
    "dual_chunk_attention_config": {"chunk_size": 32, "local_size": 8},
    "attention_multiplier": 0.1,
    "final_logit_softcapping": 30,
    "head_dtype": "float8",
    "rotary_pct": 0.5,
    "no_rope_layers": [0, 1],
    "expert_dtype": "fp4",
    "moe_quant_algo": "NVFP4",
    "Rotation_Config": {"size": 32},
}
SLIDING = ["sliding_attention"] * 2


@pytest.mark.parametrize("family", MODELS)
def test_keys_that_no_family_can_obey(oracle, family):
    for key in FOR_NO_FAMILY.keys() - text_fields(family):
        assert key in oracle.error(config_with(family, {key: FOR_NO_FAMILY[key]}))
    for key in ["expert_dtype", "is_causal"]:
        assert key in oracle.error(config_with(family) | {key: FOR_NO_FAMILY[key]})
    assert "layer_types[0]" in oracle.error(config_with(family, {"layer_types": ["conv", "conv"]}))


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"sliding_window": 8}, "sliding_window is set, but this family has no windows"),
        ("llama", {"layer_types": SLIDING, "sliding_window": 8}, "layer_types[0] is 'sliding_attention'"),
        ("llama", {"partial_rotary_factor": 0.1}, "partial_rotary_factor leaves 3 channels"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is true"),
        ("llama", {"rope_scaling": {"rope_dim": 8}}, "rope_scaling.rope_dim"),
        ("llama", {"rope_scaling": {"use_fope": True}}, "rope_scaling.use_fope"),
        ("qwen2", {"use_sliding_window": False}, "layer_types has sliding_attention, but use_sliding_window"),
        ("qwen3", {"qk_norm": False}, "qk_norm is false"),
        ("qwen3", {"rope_scaling": {"full_attention": {"rope_type": "yarn"}}}, "for one kind of layer"),
        ("qwen3-moe", {"layer_types": ["full_attention"] * 2}, "layer_types must follow use_sliding_window"),
        ("qwen3-moe", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("qwen3-vl", {"use_sliding_window": True}, "use_sliding_window is true"),
        ("qwen3-vl-moe", {"norm_topk_prob": False}, "norm_topk_prob is false"),
        ("mistral3", {"model_type": "qwen3"}, "text_config.model_type is 'qwen3'"),
        ("minimax-m2", {"attn_type_list": [1, 0]}, "attn_type_list[1] must be 1"),
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax-m2", {"shared_intermediate_size": 32}, "shared_intermediate_size is 32"),
        ("granite-4-moe", {"position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
        ("granite-4-moe", {"normalization_function": "layernorm"}, "normalization_function"),
        (
            "phi",
            {"partial_rotary_factor": 1, "rope_parameters": tiny_models.LONGROPE | {"partial_rotary_factor": 1}},
            "long_factor must list 8 factors",
        ),
        ("phi", {"rope_parameters": tiny_models.LONGROPE | {"long_mscale": 1.2}}, "long_mscale is 1.2"),
        ("llama4", {"attention_chunk_size": None}, "but attention_chunk_size is null"),
        ("llama4", {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ("llama", {"rope_parameters": tiny_models.MISTRAL_ROPE}, "llama_4_scaling_beta is 0.3"),
        ("granite-4-moe", {"mamba_d_state": 256}, "mamba_d_state must be from 1 to 128"),
        ("granite-4-moe", {"mamba_d_head": 8}, "must be mamba_expand times hidden_size"),
        ("granite-4-moe", {"time_step_limit": [2, 1]}, "time_step_limit must list"),
        ("nemotron-h", {"n_groups": 3}, "n_groups must divide"),
        ("nemotron-h", {"num_hidden_layers": 5}, "layers_block_type lists too few layers"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "one of M, *, - and E"),
        ("glm5", {"indexer_types": ["shared", "full"]}, "leaves the first layer without an indexer"),
        ("glm5", {"index_topk": 2049, "max_position_embeddings": 4096}, "index_topk must be from 1 to 2048"),
        ("deepseek-v3.2", {"indexer_rope_interleave": True}, "indexer_rope_interleave is true"),
        ("muse-glimmer", {"layer_rope_theta": [5.0, 0]}, "layer_rope_theta[0] must be 0 or rope_theta"),
        ("gpt-oss", {"sliding_window": None}, "sliding_window is null"),
        ("deepseek", {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ("deepseek", {"swiglu_limit": 10}, "swiglu_limit is 10"),
        ("kimi", {"model_type": "qwen3"}, "text_config.model_type is 'qwen3'"),
        ("minimax", {"attention_output_gate": True}, "attention_output_gate"),
        ("minimax", {"qk_norm_type": "per_layer"}, "qk_norm_type"),
        ("minimax", {"use_routing_bias": False}, "use_routing_bias"),
        ("minimax", {"rope_parameters": None}, "rotary_dim is not head_dim"),
        ("minimax", {"sparse_attention_config": {"use_sparse_attention": False}}, "use_sparse_attention"),
        ("minimax", {"sparse_attention_config": {"sparse_disable_index_value": [0, 0]}}, "sparse_disable_index_value"),
    ],
)
def test_keys_that_one_family_cannot_obey(oracle, family, changes, words):
    assert words in oracle.error(config_with(family, changes))


def test_rope_beside_the_language_models_config_may_only_repeat_it(oracle):
    assert "rope_theta" in oracle.error(config_with("kimi") | {"rope_theta": 1.0})
    assert oracle.explain(config_with("kimi") | {"rope_theta": YARN["rope_theta"]})["layers"]


def respelled(config):
    """As transformers 4 saved it."""
    text = text_of(config := copy.deepcopy(config))
    rope = text.pop("rope_parameters")
    text |= {key: rope.pop(key) for key in ["rope_theta", "partial_rotary_factor"] if key in rope}
    text["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    return config


@pytest.mark.parametrize("family", ["gpt-oss", "kimi", "minimax"])
def test_an_override_of_rope_wins_under_every_spelling(oracle, family):
    newer = config_with(family)
    old = text_of(newer)["rope_parameters"]
    kept = {key: old[key] for key in ["rope_theta", "partial_rotary_factor"] if key in old}
    linear = {"rope_type": "linear", "factor": 3.0}
    for result, overrides in [
        (kept | linear, [{"rope_parameters": linear}, {"rope_scaling": {"type": "linear", "factor": 3}}]),
        (old | {"rope_theta": 99.0}, [{"rope_theta": 99}, {"rope_parameters": {"rope_theta": 99}}]),
        (kept | {"rope_type": "default"}, [{"rope_scaling": None}, {"rope_parameters": None}]),
    ]:
        expected = oracle.agree(family, config_with(family, {"rope_parameters": result}))
        for file in [newer, respelled(newer)]:
            for changes in [*overrides, {"text_config": overrides[0]}]:
                ours = oracle.logits(file, "--hf-overrides", json.dumps(changes))
                assert distances(ours, expected).max() < 1e-4, changes


@pytest.mark.parametrize(
    ("family", "in_file", "override", "result"),
    [
        ("gpt-oss", {}, {"experts_per_token": 1}, {"num_experts_per_tok": 1}),
        ("deepseek", {}, {"num_local_experts": 8}, {"n_routed_experts": 8}),
        ("qwen3", {}, {"max_window_layers": 0}, {"layer_types": SLIDING}),
        ("qwen3-moe", {}, {"sliding_window": None}, {"use_sliding_window": False}),
        ("minimax", {}, {"moe_layer_freq": [1, 0]}, {"mlp_layer_types": ["sparse", "dense"]}),
        ("minimax", {}, {"partial_rotary_factor": 0.25}, {"rope_parameters": {"partial_rotary_factor": 0.25}}),
        ("minimax", {"sparse_attention_config": {"sparse_block_size": 8}}, {"index_block_size": 4}, None),
        ("kimi", {}, {"text_config": {"tie_word_embeddings": True}}, {"tie_word_embeddings": True}),
        ("omni", {}, {"rms_norm_eps": 1e-4}, None),
    ],
)
def test_other_overrides_win_too(oracle, family, in_file, override, result):
    expected = oracle.agree(family, config_with(family, result or override))
    ours = oracle.logits(config_with(family, in_file), "--hf-overrides", json.dumps(override))
    assert distances(ours, expected).max() < 1e-4


def test_overrides_of_the_dtype_and_of_the_quantization(oracle):
    def plan(config, changes):
        return oracle.explain(config, "--hf-overrides", json.dumps(changes))["layers"]

    floats = config_with("kimi") | {"dtype": "bfloat16"}
    assert plan(floats, {"torch_dtype": "float32"}) == plan(floats | {"dtype": "float32"}, {}) != plan(floats, {})
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    inside = config_with("kimi", {"quantization_config": awq})
    other = config_with("kimi", {"quantization_config": awq | {"group_size": 16}})
    assert plan(inside, {"quantization_config": {"q_group_size": 16}}) == plan(other, {}) != plan(inside, {})
    assert plan(inside | {"quantization_config": awq}, {"quantization_config": None}) == plan(config_with("kimi"), {})


@pytest.mark.parametrize(
    ("changes", "layer_changes", "words"),
    [
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ({"num_aux_hidden_states": 5}, {}, "num_aux_hidden_states"),
        ({"eagle_aux_hidden_state_layer_ids": None, "target_layer_ids": [0, 1, 8]}, {}, "input of layer 9"),
        ({"logit_scale": 2}, {}, "logit_scale"),
        ({"fc_dtype": "fp4"}, {}, "fc_dtype"),
        ({}, {"layer_types": ["linear_attention"]}, "layer_types[0]"),
        ({}, {"is_causal": False}, "transformer_layer_config.is_causal"),
    ],
)
def test_a_drafters_config(nybble, tmp_path, changes, layer_changes, words):
    config = json.loads((ROOT / "tests/drafters/eagle3-llama/config.json").read_text()) | changes
    config["transformer_layer_config"] |= layer_changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert words in nybble.error("explain", ROOT / "tests/drafters/target", "--spec-model", tmp_path)

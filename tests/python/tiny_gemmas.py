"""Small random models of every form of Gemma, with configs in the makers' keys. transformers is their oracle."""

import copy

import tiny_models
import transformers as tf
from tiny_models import COMMON, HEADS, TOWER

LAYER_TYPES = ["sliding_attention", "full_attention"]
DENSE = COMMON | HEADS | {"intermediate_size": 96, "sliding_window": 21, "max_position_embeddings": 2048}
GEMMA3 = DENSE | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 24,
    "rope_theta": 5e4,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = DENSE | {
    "layer_types": LAYER_TYPES,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
WITHOUT_INPUTS = GEMMA4 | {"hidden_size_per_layer_input": 0}
EXPERTS = WITHOUT_INPUTS | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
# As E2B: the heads of full attention are as many as the others, since keys are not values.
EDGE = GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [LAYER_TYPES[kind] for kind in (0, 1, 0, 0, 0, 1)],
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 128,
}
VISION = TOWER | {"num_key_value_heads": 2, "head_dim": 12, "position_embedding_size": 4, "patch_size": 2}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}

GEMMAS = {
    "gemma3-text": ("Gemma3ForCausalLM", GEMMA3 | {"final_logit_softcapping": 3.0, "attention_bias": True}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA3, "vision_config": TOWER | {"image_size": 8, "patch_size": 2}, "mm_tokens_per_image": 4},
    ),
    "gemma4-text": ("Gemma4ForCausalLM", WITHOUT_INPUTS | {"attention_bias": True, "tie_word_embeddings": False}),
    "gemma4-experts": ("Gemma4ForConditionalGeneration", {"text_config": EXPERTS, "vision_config": VISION}),
    "gemma4-edge": ("Gemma4ForConditionalGeneration", {"text_config": EDGE, "audio_config": AUDIO}),
    "gemma4-unified": (
        "Gemma4UnifiedForConditionalGeneration",
        {"text_config": GEMMA4, "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2}},
    ),
}


def published_config(family):
    name, settings = GEMMAS[family]
    return copy.deepcopy(settings) | {"architectures": [name], "model_type": getattr(tf, name).config_class.model_type}


def build(config):
    kind = getattr(tf, config["architectures"][0])
    model = tiny_models.from_config(kind, kind.config_class.from_dict(copy.deepcopy(config)), embedding_size=0.15)
    for key, tensor in model.state_dict().items():
        if key.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5).mul_(8 if key.endswith("router.scale") else 1)
        elif "norm" in key and "Gemma3" in kind.__name__:
            tensor.sub_(1)
        elif key.endswith("q_norm.weight"):
            tensor.mul_(0.2)  # Gemma 4 does not scale its scores
        tensor.copy_(tensor.bfloat16())
    return model

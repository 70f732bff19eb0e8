"""Small random models of the large families, built and saved by transformers, which is also their oracle."""

import copy

import torch
import transformers as tf

COMMON = {
    "vocab_size": 128,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
}
YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 32.0, "original_max_position_embeddings": 64}
TOWER = {"hidden_size": 24, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
GPT_OSS = (
    COMMON
    | HEADS
    | {
        "intermediate_size": 64,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 21,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
        "max_position_embeddings": 2048,
    }
)
QWEN = (
    COMMON | HEADS | {"intermediate_size": 96, "moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": 2}
)
LATENT = COMMON | {
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
    "max_position_embeddings": 2048,
}
MINIMAX = (
    COMMON
    | HEADS
    | {
        "dense_intermediate_size": 96,
        "intermediate_size": 32,
        "shared_intermediate_size": 64,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "moe_layer_freq": [0, 1],
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
        "sparse_attention_config": {
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 32,
            "sparse_block_size": 8,
            "sparse_topk_blocks": 3,
            "sparse_local_block": 1,
            "sparse_attention_freq": [0, 1],
        },
    }
)
OMNI = {
    "text_config": COMMON
    | {
        "intermediate_size": 96,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]},
    },
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
    "audio_config": {
        "encoder_layers": 1,
        "d_model": 16,
        "encoder_ffn_dim": 16,
        "encoder_attention_heads": 2,
        "output_dim": 64,
    },
}
HYBRID = (
    COMMON
    | HEADS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    }
)
HYBRID_MOE = HYBRID | {
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "num_experts": 6,
    "num_experts_per_tok": 2,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
DENSE = COMMON | HEADS | {"intermediate_size": 96}
# These classes take the size of a head from the hidden size.
SMALL_HEADS = {key: value for key, value in DENSE.items() if key != "head_dim"}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}}
QWEN3_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4}
PIXTRAL = TOWER | {"model_type": "pixtral", "head_dim": 12, "patch_size": 2, "image_size": 8}
GLM = DENSE | {
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "attention_bias": True,
    "use_qk_norm": True,
}
GRANITE = SMALL_HEADS | {
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 3.0,
}
GRANITE_MOE = GRANITE | {"intermediate_size": 32, "num_local_experts": 5, "num_experts_per_tok": 2}
GRANITE_4 = GRANITE_MOE | {
    "shared_intermediate_size": 96,
    "layer_types": ["linear_attention", "full_attention"],
    "position_embedding_type": "rope",
    "mamba_n_heads": 8,
    "mamba_d_state": 24,
    "mamba_chunk_size": 16,
}
NEMOTRON = {key: value for key, value in DENSE.items() if key != "num_hidden_layers"} | {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 24,
    "chunk_size": 16,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
}
MISTRAL_ROPE = YARN | {"original_max_position_embeddings": 16, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
LLAMA_4 = DENSE | {
    "intermediate_size": 32,
    "intermediate_size_mlp": 96,
    "num_local_experts": 5,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 21,
    "floor_scale": 8,
    "rope_parameters": YARN,
    "max_position_embeddings": 2048,
}
LLAMA_4_TOWER = TOWER | {
    "image_size": 8,
    "patch_size": 2,
    "intermediate_size": 96,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
}
# With fewer index heads, scores of exactly 0 would tie, and transformers leaves open which token then wins.
SPARSE = LATENT | {"n_routed_experts": 16, "index_n_heads": 24, "index_head_dim": 24, "index_topk": 29}
GLM_FLASH = {key: value for key, value in SPARSE.items() if key not in ("rope_parameters", "first_k_dense_replace")} | {
    "num_hidden_layers": 3,
    "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "qk_rope_head_dim": 0,
    "index_topk": 28,
    "index_kpool": 4,
    "linear_num_heads": 4,
    "linear_head_dim": 32,
    "swiglu_limit": 1.5,
}
QWEN_FLASH = HYBRID_MOE | {
    "hc_lowrank": 24,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 28,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 96,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 12,
}
GLM_TOWER = QWEN_TOWER | {"patch_size": 2, "projection_intermediate_size": 16}
DEEPSEEK_V4 = COMMON | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    "num_attention_heads": 4,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "index_n_heads": 24,
    "index_head_dim": 24,
    "index_topk": 5,
    "sliding_window": 21,
    "swiglu_limit": 1.5,
    "rope_parameters": {key: value for key, value in YARN.items() if key != "rope_theta"},
    "max_position_embeddings": 2048,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}
PHI = SMALL_HEADS | {
    "rope_parameters": LONGROPE,
    "original_max_position_embeddings": 32,
    "max_position_embeddings": 2048,
    "sliding_window": 21,
}
MUSE = {
    "text_config": DENSE | {"sliding_window": 21, "final_logit_softcapping": 2.0, "output_multiplier": 0.7},
    "vision_config": TOWER | {"hidden_size": 16, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
    "out_hidden_size": 64,
    "projector_hidden_size": 16,
}

# Between them these have every kind of layer, and the tests run them in every way.
FAMILIES = {
    "gpt-oss": ("GptOssForCausalLM", GPT_OSS),
    "qwen3-moe": ("Qwen3MoeForCausalLM", QWEN | {"norm_topk_prob": True}),
    "qwen3-moe-partly-dense": ("Qwen3MoeForCausalLM", QWEN | {"mlp_only_layers": [1], "moe_intermediate_size": 40}),
    "qwen3-next": ("Qwen3NextForCausalLM", HYBRID_MOE | {"intermediate_size": 96, "mlp_only_layers": [1]}),
    "qwen3.5": ("Qwen3_5ForCausalLM", HYBRID | {"intermediate_size": 96}),
    "qwen3.5-moe": ("Qwen3_5MoeForConditionalGeneration", {"text_config": HYBRID_MOE, "vision_config": QWEN_TOWER}),
    "deepseek": ("DeepseekV3ForCausalLM", LATENT),
    "deepseek-unranked": (
        "DeepseekV3ForCausalLM",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "n_shared_experts": 2},
    ),
    "kimi": (
        "Kimi_K25ForConditionalGeneration",
        {
            "text_config": LATENT | {"n_group": 1, "topk_group": 1},
            "vision_config": TOWER | {"pos_emb_height": 2, "pos_emb_width": 2, "hidden_size": 16},
            "projection_hidden_size": 16,
        },
    ),
    "minimax": (
        "MiniMaxM3SparseForConditionalGeneration",
        {"text_config": MINIMAX, "vision_config": TOWER, "projector_hidden_size": 16},
    ),
    "omni": ("Qwen2_5OmniThinkerForConditionalGeneration", OMNI),
    "minimax-m2": (
        "MiniMaxM2ForCausalLM",
        DENSE | {"intermediate_size": 32, "num_local_experts": 5, "num_experts_per_tok": 2, "rotary_dim": 16},
    ),
    "granite-4-moe": ("GraniteMoeHybridForCausalLM", GRANITE_4),
    "muse-glimmer": ("MuseGlimmerForConditionalGeneration", MUSE),
    "llama4": ("Llama4ForConditionalGeneration", {"text_config": LLAMA_4, "vision_config": LLAMA_4_TOWER}),
    "nemotron-h": ("NemotronHForCausalLM", NEMOTRON | {"moe_latent_size": 32}),
    "glm5-flash": ("Glm5NextForConditionalGeneration", {"text_config": GLM_FLASH, "vision_config": GLM_TOWER}),
    "deepseek-v4": ("DeepseekV4ForCausalLM", DEEPSEEK_V4),
    "qwen3.8-flash-without-ngrams": ("Qwen4ExpForCausalLM", QWEN_FLASH),
    "glm5": ("GlmMoeDsaForCausalLM", SPARSE | {"indexer_types": ["full", "shared"]}),
}
# The same layers under other names and configs, which only test_families.py and test_config_fields.py run.
RELATIVES = {
    "mistral": ("MistralForCausalLM", DENSE | {"sliding_window": 21}),
    "ministral": (
        "MinistralForCausalLM",
        DENSE | {"sliding_window": 21, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {"text_config": DENSE | {"model_type": "mistral", "sliding_window": 21}, "vision_config": PIXTRAL},
    ),
    "ministral3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": DENSE
            | {"model_type": "ministral3", "rope_parameters": MISTRAL_ROPE, "max_position_embeddings": 512},
            "vision_config": PIXTRAL,
        },
    ),
    "mistral4": (
        "Mistral4ForCausalLM",
        LATENT | {"n_group": 1, "topk_group": 1, "rope_parameters": MISTRAL_ROPE, "max_position_embeddings": 512},
    ),
    "deepseek-v3.2": ("DeepseekV32ForCausalLM", SPARSE),
    "nemotron-nano": ("NemotronHForCausalLM", NEMOTRON),
    "qwen2.5-vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": OMNI["text_config"], "vision_config": QWEN_TOWER},
    ),
    "qwen3-vl": ("Qwen3VLForConditionalGeneration", {"text_config": DENSE | MROPE, "vision_config": QWEN3_TOWER}),
    "qwen3-vl-moe": ("Qwen3VLMoeForConditionalGeneration", {"text_config": QWEN | MROPE, "vision_config": QWEN3_TOWER}),
    "glm4-moe": ("Glm4MoeForCausalLM", GLM),
    "glm4-moe-lite": (
        "Glm4MoeLiteForCausalLM",
        {key: value for key, value in LATENT.items() if key != "first_k_dense_replace"} | {"n_routed_experts": 16},
    ),
    "granite": ("GraniteForCausalLM", GRANITE | {"attention_bias": True}),
    "granite-moe": ("GraniteMoeForCausalLM", GRANITE_MOE),
    "granite-4": (
        "GraniteMoeHybridForCausalLM",
        GRANITE_4 | {"num_local_experts": 0, "position_embedding_type": None, "mamba_n_groups": 2},
    ),
    "qwen3.8-flash": (
        "Qwen4ExpForConditionalGeneration",
        {"text_config": QWEN_FLASH | NGRAMS, "vision_config": QWEN_TOWER},
    ),
    "phi": ("Phi3ForCausalLM", PHI),
}
EVERY_FAMILY = FAMILIES | RELATIVES


def build(family):
    name, settings = EVERY_FAMILY[family]
    kind = getattr(tf, name)
    return from_config(kind, kind.config_class(**copy.deepcopy(settings), tie_word_embeddings=False))


def from_config(kind, config, embedding_size=1):
    """In fp32, with values that bf16 holds and that let every tensor show in the logits."""
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.random_(config.n_routed_experts)  # some tokens choose an expert twice
        elif not tensor.is_floating_point():
            continue
        elif key.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 2, len(tensor)))  # from heads that keep nearly all to those that forget
        elif "norm" in key:
            adds_one = (
                kind.__name__.startswith(("MiniMaxM3", "Qwen3_5", "Qwen3Next", "Qwen4")) and "linear_attn" not in key
            )
            tensor.normal_(0 if adds_one else 1, 0.2)
        elif tensor.ndim <= 1 or key.endswith("bias"):
            tensor.normal_(0, 1 if key.endswith("sinks") or "_hc." in key else 0.1)
        else:
            tensor.normal_(0, embedding_size if "embed" in key else tensor.shape[-1] ** -0.5)
        tensor.copy_(tensor.bfloat16())
    return model


def logits_of(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()


def save(model, folder, **options):
    copy.deepcopy(model).bfloat16().save_pretrained(folder, **options)
    return folder

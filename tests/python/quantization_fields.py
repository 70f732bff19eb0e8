"""The verdict on each field of each producer's quantization config. test_quantization_fields.py holds nybble to it.

A `Place` is one object of a config. A field of it is one of:
    applied    this value changes the plan or the logits
    refused    this value stops start-up, which names the field; its other values are applied or mean nothing
    cache      this value matters to an FP8 cache alone, and is refused under --kv-cache-dtype fp8
    harmless   no value of it matters, for the reason given
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Place:
    name: str  # the method, and which of its classes
    checkpoint: str
    path: tuple = ()  # from quantization_config to the object
    given: dict = field(default_factory=dict)  # merged into the object first
    config: dict | None = None  # in place of the checkpoint's quantization_config, with dummy weights
    edit: Callable | None = None  # changes the checkpoint's tensors first
    applied: dict = field(default_factory=dict)
    refused: dict = field(default_factory=dict)
    cache: dict = field(default_factory=dict)
    harmless: dict = field(default_factory=dict)  # reason: names

    def harmless_fields(self):
        return " ".join(self.harmless.values()).split()


def unsymmetric(tensors):
    """Sylvester's matrix is its own inverse, until its rows are moved."""
    for name, (dtype, shape, data) in tensors.items():
        if name.endswith("R4_input.weight"):
            tensors[name] = (dtype, shape, np.roll(np.frombuffer(data, np.uint8), len(data) // shape[0]).tobytes())


MADE = "it steered the search for the stored codes and scales"
RUN = "it is about the machine or the library that made or loads the checkpoint"
NOTE = "it only describes"
STORED = "the stored tensors show the same"
FOLDED = "it is folded into the stored weights"
OTHER = "it belongs to another class, or to a method or type that is refused"

UP = "model.layers.0.mlp.up_proj"
GPTQ, AWQ, COMPRESSED = "llama-gptq-4bit-desc-act", "qwen2-awq-gemm", "llama-ct-w4a16-asym"
TRANSFORMED, ROTATED, MODELOPT = "llama-ct-w4a16-hadamard", "qwen3-quark-mxfp4-hadamard32", "qwen3-modelopt-nvfp4"
QUARK, AUTO_ROUND = "qwen3-quark-mxfp4-w4a4", "llama-ar-int4-hadamard"
GROUP = ("config_groups", "group_0")
R4 = ("transform_config", "config_groups", "R4")
LAYER = ("global_quant_config",)
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP8_SPEC = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}
INT8_CACHE = {"*k_proj": {"output_tensors": FP8_SPEC | {"dtype": "int8"}}}

# transformers' AwqConfig is a GPTQConfig, and GPTQModel's two share a base.
INTEGERS_REFUSED = {
    "activation": "w4afp8",
    "adapter": {"name": "lora", "rank": 8},
    "rotation": "hadamard",
    "pack_dtype": "int16",
    "method": "qqq",
    "quant_method": "qqq",
    "backend": "llm-awq",
    "bnb_quant_type": "nf4",
    "act_bits": 8,
    "data_type": "mx_fp",
    "extra_config": {UP: {"bits": 8}},
}
INTEGERS_APPLIED = {"lm_head": True, "dynamic": {"-:.*up_proj": {}}, "modules_in_block_to_quantize": [["mlp.up_proj"]]}
INTEGERS_HARMLESS = {
    MADE: "act_group_aware batch_size damp_auto_increment damp_percent dataset fallback foem gptaq hessian moe mse "
    "mock_quantization model_seqlen pad_token_id preprocessors scale_search_chunked_activations tokenizer "
    "true_sequential",
    FOLDED: "smooth smoother",
    RUN: "auto_forward_data_parallel cache_block_outputs calibration_data_device compute_device_filter device gc_mode "
    "dense_vram_strategy dense_vram_strategy_devices moe_vram_strategy moe_vram_strategy_devices max_input_length "
    "module_name_preceding_first_block offload_to_disk offload_to_disk_path pack_impl telemetry "
    "wait_for_submodule_finalizers",
    NOTE: "provider",
    STORED: "block_name_to_quantize to_quant_block_names regex_config scale_dtype",
    OTHER: "bnb_block_size bnb_compress_statistics",
}
MODELOPT_REFUSED = {
    "quant_algo": "W4A8_AWQ",
    "group_size": 32,
    "has_zero_point": True,
    "lora_rank": 32,
    "packing": "ggml",
    "block_payload_bytes": 18,
    "weight_scale_encoding": "csf",
}
MODELOPT_HARMLESS = {NOTE: "effective_bits", STORED: "pre_quant_scale"}

PLACES = [
    Place(
        "gptq",
        GPTQ,
        applied=INTEGERS_APPLIED
        | {"bits": 8, "group_size": 32, "sym": False, "zero_point": True, "checkpoint_format": "gptq_v2"},
        refused=INTEGERS_REFUSED | {"is_marlin_format": True},
        harmless=INTEGERS_HARMLESS,
    ),
    Place(
        "gptq",
        GPTQ,
        config={"quant_method": "gptq", "wbits": 4},
        applied={"w_bit": 8, "q_group_size": 32},
        refused={"wbits": 3, "format": "bitblas", "version": "gptq_p"},
    ),
    # Without g_idx among the tensors, what matters is whether the config calls for it.
    Place(
        "gptq",
        "auto-round/unfused",
        given={"quant_method": "gptq", "rotation_config": None, "extra_config": None},
        applied={"desc_act": True},
    ),
    Place(
        "gptq",
        "auto-round/unfused",
        given={"quant_method": "gptq", "rotation_config": None, "extra_config": None, "desc_act": True},
        applied={"static_groups": True, "meta": {"static_groups": True}},
    ),
    Place(
        "awq",
        AWQ,
        applied=INTEGERS_APPLIED | {"group_size": 64, "zero_point": False, "modules_to_not_convert": ["up_proj"]},
        refused=INTEGERS_REFUSED
        | {"bits": 8, "version": "gemv_fast", "pack_method": "order", "export": {"weight_format": "fake_quantized"}},
        harmless=INTEGERS_HARMLESS | {MADE + ", and zero_point says the same": "sym desc_act meta"},
    ),
    Place(
        "awq",
        AWQ,
        config={"quant_method": "awq"},
        applied={"q_group_size": 64},
        refused={"w_bit": 8, "wbits": 8, "format": "marlin"},
    ),
    Place(
        "fp8",
        "llama-bf16",
        config=FP8,
        applied={
            "activation_scheme": "static",
            "weight_block_size": [64, 64],
            "scale_fmt": "ue8m0",
            "dequantize": True,
            "ignored_layers": [UP],
            "modules_to_not_convert": [UP],
        },
        refused={
            "quant_method": "ptpc_fp8",
            "fmt": "e5m2",
            "format": "float8_e5m2",
            "expert_dtype": "int4",  # test_published_spellings.py applies fp4, and NVFP4 below
            "store_dtype": "mxfp4",
            "moe_quant_algo": "INT4_AWQ",
            "act_per_tensor": True,
            "moe_quant_format": "nvfp4-pack-quantized",
            "quant_algo": "MIXED_PRECISION",
            "quantization": {"quant_algo": "NVFP4"},
            "quantized_layers": {UP: {}},
            "modules_to_convert": ["embed_tokens"],
            "weight_scale_method": "row",
            "weight_scale_semantics": "inverse",
            "act_bits": 4,
            "data_type": "fp8_e5m2",
        },
        cache={"kv_cache_scheme": "dynamic", "kv_cache_quant_algo": "NVFP4"},
        harmless={OTHER: "bits desc_act group_size method sym"},
    ),
    Place(
        "fbgemm_fp8",
        "llama-bf16",
        config={"quant_method": "fbgemm_fp8"},
        applied={"modules_to_not_convert": [UP]},
        harmless={"it bounds a rounding of inputs that is left out, as a notice says": "activation_scale_ub"},
    ),
    Place(
        "mxfp4",
        "gpt-oss-quark-router",
        config={"quant_method": "mxfp4"},
        applied={"modules_to_not_convert": ["model.layers.0.mlp.experts"]},
        harmless={RUN: "dequantize"},
    ),
    Place(
        "auto-round",
        AUTO_ROUND,
        applied={
            "bits": 8,
            "group_size": 64,
            "sym": False,
            "packing_format": "auto_round",
            "desc_act": True,
            "block_name_to_quantize": "model.layers.1",
            "quant_block_list": [["model.layers.1"]],
            "modules_in_block_to_quantize": [["mlp.up_proj"]],
            "modules_to_not_convert": ["up_pro[j]"],
            "dynamic": {"+:.*up_proj": {"bits": 8}},
            "extra_config": {UP: {"bits": 16}},
            "rotation_config": {"block_size": 32},
        },
        refused={
            "quant_method": "auto-rounds",
            "data_type": "int_asym_dq",
            "act_bits": 8,
            "fmt": "e5m2",
            "super_bits": 6,
            "super_group_size": 8,
            "regex_config": {"up_proj": {"bits": 8}},
            "rotation_configs": [{"algorithm": "hadamard"}],
        },
        cache={
            "static_kv_dtype": "int8",
            "static_attention_dtype": "int8",
            "static_kv_granularity": "head",
            "static_attention_granularity": "head",
        },
        harmless={
            MADE: "amp batch_size enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input iters lr minmax_lr "
            "gradient_accumulate_steps nsamples seqlen",
            RUN: "low_gpu_mem_usage vllm_backend",
            STORED: "scale_dtype supported_types",
            OTHER: "format",
            "floats have no zero point, and integer inputs are refused": "act_sym",
        },
    ),
    Place("auto-round", AUTO_ROUND, given={"rotation_config": None}, applied={"spinquant_config": {"r1": True}}),
    Place("auto-round", AUTO_ROUND, given={"desc_act": True}, applied={"static_groups": True}),
    Place(
        "auto-round",
        "llama-bf16",
        config={"quant_method": "auto-round", "bits": 4},
        applied={"to_quant_block_names": "model.layers.1"},
        refused={"backend": "mlx"},
    ),
    Place(
        "auto-round",
        "llama-bf16",
        config={"quant_method": "auto-round", "bits": 8, "data_type": "fp", "act_bits": 8},
        applied={"act_dynamic": False, "activation_scheme": "static", "act_group_size": 32, "act_data_type": "mx_fp"},
    ),
    Place(
        "auto-round.extra_config",
        "llama-bf16",
        ("extra_config", UP),
        config={"quant_method": "auto-round", "bits": 8, "data_type": "fp", "act_bits": 8},
        applied={"bits": 16, "group_size": 32, "data_type": "mx_fp", "act_bits": 16, "act_dynamic": False},
        refused={
            "act_data_type": "int",
            "act_group_size": 24,
            "super_bits": 6,
            "super_group_size": 8,
            "rotation_config": {"block_size": 32},
        },
        harmless={"floats have no zero point, and integer inputs are refused": "act_sym"},
    ),
    Place("auto-round.extra_config", AUTO_ROUND, ("extra_config", UP), applied={"sym": False}),
    Place(
        "auto-round.rotation_config",
        AUTO_ROUND,
        ("rotation_config",),
        applied={"block_size": 32, "fuse_online_to_weight": False},
        refused={"algorithm": "givens", "backend": "transform", "hadamard_type": "random_hadamard"},
        harmless={RUN: "layerwise", STORED: "random_seed"},
    ),
    Place(
        "auto-round.rotation_config",
        "auto-round/unfused",
        ("rotation_config",),
        refused={"allow_online_rotation": False},
    ),
    Place(
        "auto-round.spinquant_config",
        "auto-round/spinquant",
        ("spinquant_config",),
        given={"r3": False},
        applied={"r1": False, "r4": False, "online_r1_rotation": False, "rotation_size": 32},
        refused={"algorithm": "hadamard"},
        cache={"r3": True},
        harmless={
            MADE: "batch_size dtype iters kl_top_k loss_type lr smooth_lr",
            FOLDED: "r2 random_r2 fuse_rmsnorm trainable_smooth untie_embeddings",
            "it cancels between queries and keys": "random_r3",
            STORED: "trainable_rotation head_dim hidden_size intermediate_size",
            RUN: "device layerwise",
        },
    ),
    Place(
        "auto-round.spinquant_config",
        "auto-round/spinquant-random",
        ("spinquant_config",),
        applied={"random_r1": False, "random_r4": False},
    ),
    Place(
        "modelopt",
        MODELOPT,
        applied={
            "ignore": [UP],
            "exclude_modules": [UP],
            "config_groups": {"group_0": {"weights": {"num_bits": 4}}},
            "quantization": {"quant_algo": "W4A16_NVFP4"},
            "quantized_layers": {UP: {"quant_algo": "W4A16_NVFP4"}},
        },
        refused=MODELOPT_REFUSED | {"quant_method": "model-opt"},
        cache={
            "kv_cache_quant_algo": "NVFP4",
            "kv_cache_scheme": "NVFP4",
            "kv_cache_quantized_layers": {"model.layers.1.self_attn": {"quant_algo": "NVFP4"}},
        },
        harmless=MODELOPT_HARMLESS | {RUN: "producer kv_cache_schema_version kv_cache_deployment_supported"},
    ),
    Place(
        "modelopt.quantized_layers",
        MODELOPT,
        ("quantized_layers", UP),
        given={"quant_algo": "NVFP4"},
        refused=MODELOPT_REFUSED,
        harmless=MODELOPT_HARMLESS,
    ),
    Place(
        "modelopt",
        "llama-bf16",
        config={"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        applied={"group_size": 64},
    ),
    Place(
        "compressed-tensors",
        COMPRESSED,
        applied={"ignore": [UP]},
        refused={
            "quant_method": "sparseml",
            "format": "marlin-24",
            "moe_sparsity_config": {"method": "prune"},
            "sparsity_config": {"format": "sparse-bitmask"},
        },
        cache={"kv_cache_scheme": {"type": "int"}},
        harmless={
            NOTE: "global_compression_ratio version total_num_heads total_num_kv_heads",
            STORED: "quantization_status",
            RUN: "dequantize run_compressed use_optimized_inference",
        },
    ),
    Place("compressed-tensors", TRANSFORMED, applied={"config_groups": {}, "transform_config": {}}),
    Place(
        "compressed-tensors.sparsity",
        COMPRESSED,
        ("sparsity_config",),
        refused={"format": "sparse-24-bitmask"},
        harmless={
            "dense tensors hold their zeros": "global_sparsity ignore sparsity_structure targets",
            RUN: "registry_requires_subclass",
        },
    ),
    Place(
        "compressed-tensors.group",
        COMPRESSED,
        GROUP,
        applied={"targets": [UP], "weights": {"num_bits": 8}, "input_activations": {"dynamic": True}},
        refused={"format": "lut-b", "output_activations": {"num_bits": 8}},
    ),
    Place(
        "compressed-tensors.weights",
        COMPRESSED,
        (*GROUP, "weights"),
        applied={"num_bits": 8, "symmetric": True, "group_size": 64, "strategy": "channel", "actorder": "group"},
        refused={
            "type": "codebook",
            "dynamic": True,
            "scale_dtype": "torch.uint8",
            "zp_dtype": "torch.float16",
            "sub_block_structure": [1, 32],
        },
        harmless={MADE: "observer observer_kwargs"},
    ),
    Place(
        "compressed-tensors.weights",
        COMPRESSED,
        (*GROUP, "weights"),
        given={"strategy": "block", "block_structure": [128, 128]},
        applied={"block_structure": [64, 64]},
    ),
    Place(
        "compressed-tensors.inputs",
        COMPRESSED,
        (*GROUP, "input_activations"),
        given={"dynamic": True, "strategy": "group", "group_size": 32},
        applied={"num_bits": 4, "type": "float", "symmetric": False, "group_size": 64, "strategy": "token"},
        refused={"dynamic": "local", "scale_dtype": "torch.float8_e4m3fn", "sub_block_structure": [1, 32]},
        harmless={MADE: "observer observer_kwargs", OTHER: "actorder block_structure"},
    ),
    Place(
        "compressed-tensors.inputs",
        COMPRESSED,
        (*GROUP, "input_activations"),
        given={"dynamic": True, "symmetric": False},
        refused={"zp_dtype": "torch.uint8"},
    ),
    Place("compressed-tensors.transforms", TRANSFORMED, R4[:1], applied={"config_groups": {}}),
    Place(
        "compressed-tensors.transform",
        TRANSFORMED,
        R4,
        applied={"apply": [], "head_dim": 32, "randomize": True},
        refused={"type": "givens"},
        harmless={"it is computed in fp32, whatever it was stored in": "precision", STORED: "requires_grad"},
    ),
    Place(
        "compressed-tensors.transform.apply",
        TRANSFORMED,
        (*R4, "apply", 0),
        edit=unsymmetric,
        applied={"targets": [UP], "ignore": ["re:.*0.mlp"], "inverse": True},
        refused={"location": "q_attn"},
    ),
    Place(
        "quark",
        ROTATED,
        applied={
            "exclude": [UP],
            "algo_config": [],
            "global_quant_config": {"weight": FP8_SPEC},
            "layer_quant_config": {UP: {"weight": FP8_SPEC}},
            "layer_type_quant_config": {"Linear": {"weight": FP8_SPEC}},
        },
        refused={"quant_mode": "fx_graph_mode", "export": {"weight_format": "fake_quantized"}},
        cache={"kv_cache_quant_config": INT8_CACHE},
        harmless={
            MADE: "min_kv_scale shared_scale_groups sync_moe_expert_input_amax keep_prequantized_layers",
            RUN: "gpu_resident_blocks log_severity_level quant_flow version",
            "the cache is FP8 if the user asks, and then after RoPE as in vLLM": "kv_cache_post_rope kv_cache_group "
            "softmax_quant_spec",
            OTHER: "weight bias input_tensors output_tensors",
        },
    ),
    Place(
        "quark.export",
        QUARK,
        ("export",),
        refused={"weight_format": "fake_quantized", "pack_method": "shuffle"},
        harmless={
            MADE: "min_kv_scale weight_merge_groups",
            "it says which output specs are the cache's": "kv_cache_group",
        },
    ),
    Place(
        "quark.layer",
        QUARK,
        LAYER,
        applied={"weight": FP8_SPEC, "input_tensors": FP8_SPEC},
        refused={"bias": FP8_SPEC, "output_tensors": FP8_SPEC},
        harmless={RUN: "target_device"},
    ),
    Place(
        "quark.weight",
        QUARK,
        (*LAYER, "weight"),
        applied={"dtype": "fp6_e2m3", "group_size": 64, "qscheme": "per_tensor", "scale_format": "float32"},
        refused={
            "ch_axis": 0,
            "is_dynamic": True,
            "is_scale_quant": True,
            "scale_type": "float8_e5m3",
            "zero_point_type": "float32",
        },
        harmless={
            MADE: "observer_cls round_method scale_calculation_mode qat_spec",
            RUN: "enable_buffer_reuse max_input_numel",
            OTHER: "mx_element_dtype",
        },
    ),
    Place(
        "quark.weight",
        "qwen2-quark-int8-asymmetric",
        (*LAYER, "weight"),
        given={"qscheme": "per_block", "block_size": [64, 64], "symmetric": True},
        applied={"block_size": [32, 32], "symmetric": False},
    ),
    Place(
        "quark.inputs",
        QUARK,
        (*LAYER, "input_tensors"),
        applied={"dtype": "fp6_e2m3", "group_size": 64, "scale_calculation_mode": "floor", "scale_format": "float32"},
        refused={
            "ch_axis": 0,
            "qscheme": "per_block",
            "is_scale_quant": True,
            "observer_cls": "PerTensorPercentileObserver",
            "round_method": "floor",
            "scale_type": "pof2",
            "zero_point_type": "float32",
        },
        harmless={MADE: "qat_spec", RUN: "enable_buffer_reuse max_input_numel", OTHER: "block_size mx_element_dtype"},
    ),
    Place("quark.inputs", "qwen2-quark-int8-asymmetric", (*LAYER, "input_tensors"), applied={"is_dynamic": True}),
    Place(
        "quark.inputs",
        "qwen2-quark-int8-asymmetric",
        (*LAYER, "input_tensors"),
        given={"is_dynamic": None, "dynamic": True},
        applied={"symmetric": True, "dynamic": False},
    ),
    Place(
        "quark.rotation",
        ROTATED,
        ("algo_config", 0),
        given={"online_config": None},
        applied={
            "r1": False,
            "r4": False,
            "online_r1_rotation": False,
            "rotation_size": 64,
            "trainable": True,
            "scaling_layers": {"first_layer": []},
            "online_config": {"online_rotation_layers": [UP]},
        },
        refused={"name": "svdquant", "r3": True},
        harmless={
            FOLDED: "r2 random_r2 train_smooth smooth_positions",
            STORED: "random_r1",
            MADE: "backbone model_decoder_layers v_proj o_proj self_attn mlp",
        },
    ),
    Place(
        "quark.rotation.online",
        ROTATED,
        ("algo_config", 0, "online_config"),
        applied={"online_rotation_layers": [UP], "use_input_prescale": True},
        harmless={STORED: "shared_parallel shared_input_rotation"},
    ),
]

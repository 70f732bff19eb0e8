"""Tiny models with heads as wide as those of real ones, which CUDA's kernels for the newer layers ask for."""

from unittest import mock

import numpy as np
import pytest
import tiny_gemmas
import tiny_models
from program import LONG_IDS, distances

TRUE_WIDTHS = {
    "deepseek-v4": (
        {"head_dim": 512, "index_head_dim": 128, "partial_rotary_factor": 0.125},
        "sparse_mla sparse_mla+rotary indexer rms_norm+rotary gated_pool+rms_norm+rotary hyper_read hyper_write "
        "softplus_choice",
    ),
    "glm5": ({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}, "sparse_mla indexer"),
    "glm5-flash": (
        {"kv_lora_rank": 512, "index_head_dim": 128, "linear_head_dim": 128},
        "sparse_mla indexer causal_conv+kimi_delta_rule rms_norm+sigmoid_gate hyper_read hyper_write",
    ),
    "qwen3.8-flash": (
        {"head_dim": 256, "indexer_head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
        "sparse_gqa indexer causal_conv+gated_delta_rule+rms_norm+sigmoid_gate grouped_rms_norm gated_read gated_write",
    ),
    "nemotron-h": (
        {"mamba_head_dim": 64, "ssm_state_size": 128},
        "causal_conv+selective_scan grouped_rms_norm squared_relu",
    ),
}


def widened(family, widths):
    architecture, config = tiny_models.EVERY_FAMILY[family]
    wide = config | ({"text_config": config["text_config"] | widths} if "text_config" in config else widths)
    with mock.patch.dict(tiny_models.EVERY_FAMILY, wide=(architecture, wide)):
        return tiny_models.build("wide")


@pytest.mark.parametrize("family", TRUE_WIDTHS)
def test_heads_of_true_widths_get_tuned_kernels(nybble, tmp_path, family):
    ops = nybble.json(
        "explain", tiny_models.save(widened(family, TRUE_WIDTHS[family][0]), tmp_path), "--platform", "h100"
    )["ops"]
    tuned = {op["scheme"].split(",")[0] for op in ops if op["kernel"].startswith("cuda_")}
    assert tuned - {"rms_norm"} == set(TRUE_WIDTHS[family][1].split())


@pytest.mark.parametrize("family", TRUE_WIDTHS)
def test_tuned_kernels_agree_with_transformers(nybble, tmp_path, device, family):
    if device != "cuda":
        pytest.skip("other devices have no kernels for these widths alone")
    model = widened(family, TRUE_WIDTHS[family][0])
    folder, expected = tiny_models.save(model, tmp_path), tiny_models.logits_of(model, LONG_IDS)
    for rows in [1, 23, 512]:
        ours = nybble.logits(folder, LONG_IDS, "--device", device, "--max-num-batched-tokens", rows)
        assert np.median(distances(ours, expected)) < 0.05, rows


# The sizes of Qwen3.6-27B, gemma-3-27b and Gemma-4-31B, but for their depth and vocabulary.
QWEN_27B = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
GEMMA_27B = {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16}
WHOLE_LAYERS = {
    "qwen3.5": QWEN_27B,
    "gemma3-text": GEMMA_27B | {"head_dim": 128, "query_pre_attn_scalar": 168, "num_hidden_layers": 2},
    "gemma4-text": GEMMA_27B | {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 4},
}


@pytest.mark.parametrize("family", WHOLE_LAYERS)
def test_whole_layers_agree_with_transformers(nybble, tmp_path, device, family):
    if device != "cuda":
        pytest.skip("a billion weights are too many for the other devices' tests")
    if family in tiny_gemmas.GEMMAS:
        model = tiny_gemmas.build(tiny_gemmas.published_config(family) | WHOLE_LAYERS[family])
    else:
        model = widened(family, WHOLE_LAYERS[family])
    ids = [int(token) for token in np.random.default_rng(1).integers(4, 128, 300)]
    folder, expected = tiny_models.save(model, tmp_path), tiny_models.logits_of(model, ids)
    for rows, ranks in [(512, 1), (23, 1), (1, 1), (512, 2)]:
        ours = nybble.logits(folder, ids, "--device", device, "--max-num-batched-tokens", rows, "-tp", ranks)
        worst = distances(ours, expected).max()
        print(f"{rows} rows, {ranks} ranks: {worst:.4f}")
        assert worst < 0.05, (rows, ranks)

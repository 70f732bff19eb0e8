"""Tiny models with heads as wide as those of real ones, which CUDA's kernels for the newer layers ask for."""

from unittest import mock

import numpy as np
import pytest
import tiny_models
from program import LONG_IDS, distances

TRUE_WIDTHS = {
    "deepseek-v4": (
        {"head_dim": 512, "index_head_dim": 128, "partial_rotary_factor": 0.125},
        "sparse_mla sparse_mla+rotary indexer rms_norm+rotary gated_pool+rms_norm+rotary hyper_write softplus_choice",
    ),
    "glm5": ({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}, "sparse_mla indexer"),
    "glm5-flash": (
        {"kv_lora_rank": 512, "index_head_dim": 128, "linear_head_dim": 128},
        "sparse_mla indexer causal_conv+kimi_delta_rule rms_norm+sigmoid_gate hyper_write",
    ),
    "qwen3.8-flash": (
        {"head_dim": 256, "indexer_head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
        "sparse_gqa indexer causal_conv+gated_delta_rule+rms_norm+sigmoid_gate grouped_rms_norm",
    ),
    "nemotron-h": (
        {"mamba_head_dim": 64, "ssm_state_size": 128},
        "causal_conv+selective_scan grouped_rms_norm squared_relu",
    ),
}


def at_true_widths(family):
    architecture, config = tiny_models.EVERY_FAMILY[family]
    widths = TRUE_WIDTHS[family][0]
    wide = config | ({"text_config": config["text_config"] | widths} if "text_config" in config else widths)
    with mock.patch.dict(tiny_models.EVERY_FAMILY, wide=(architecture, wide)):
        return tiny_models.build("wide")


@pytest.mark.parametrize("family", TRUE_WIDTHS)
def test_heads_of_true_widths_get_tuned_kernels(nybble, tmp_path, family):
    ops = nybble.json("explain", tiny_models.save(at_true_widths(family), tmp_path), "--platform", "h100")["ops"]
    tuned = {op["scheme"].split(",")[0] for op in ops if op["kernel"].startswith("cuda_")}
    assert tuned - {"rms_norm"} == set(TRUE_WIDTHS[family][1].split())


@pytest.mark.parametrize("family", TRUE_WIDTHS)
def test_tuned_kernels_agree_with_transformers(nybble, tmp_path, device, family):
    if device != "cuda":
        pytest.skip("other devices have no kernels for these widths alone")
    model = at_true_widths(family)
    folder, expected = tiny_models.save(model, tmp_path), tiny_models.logits_of(model, LONG_IDS)
    for rows in [1, 23, 512]:
        ours = nybble.logits(folder, LONG_IDS, "--device", device, "--max-num-batched-tokens", rows)
        assert np.median(distances(ours, expected)) < 0.05, rows

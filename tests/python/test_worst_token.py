"""The worst token of every family on every device, beside transformers. A median would hide one wrong row.

A choice of experts or of blocks may flip under any right arithmetic, and then moves a token far. So here every token
chooses them all.
"""

import copy

import numpy as np
import pytest
import tiny_models
import transformers
from program import LONG_IDS, distances

EXPERT_COUNTS = ["num_local_experts", "num_experts", "n_routed_experts"]
# The sizes of DeepSeek-V3's heads, for which CUDA expands the keys of long chunks.
TRUE_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def without_choices(settings):
    settings = {key: without_choices(value) if isinstance(value, dict) else value for key, value in settings.items()}
    if "interleave_moe_layer_step" in settings:  # Llama 4 can choose only one
        settings["num_local_experts"] = 1
    every = {
        "num_experts_per_tok": max(settings.get(key, 0) for key in EXPERT_COUNTS),
        "topk_group": settings.get("n_group"),
        "sparse_topk_blocks": 16,
        "index_topk": 96,
    }
    return settings | {key: count for key, count in every.items() if key in settings and count}


def made(family, folder, ids, **changes):
    name, settings = tiny_models.FAMILIES[family]
    kind = getattr(transformers, name)
    settings = without_choices(copy.deepcopy(settings)) | changes
    # One output of this model's delta net is nearly zero, and its norm magnifies any rounding. At the usual epsilon,
    # bf16 around the linear layers moves that token by up to 0.11 in transformers itself, and at this one by 0.012.
    if family == "qwen3-next":
        settings["rms_norm_eps"] = 1e-4
    model = tiny_models.from_config(kind, kind.config_class(**settings, tie_word_embeddings=False))
    return tiny_models.save(model, folder), tiny_models.logits_of(model, ids)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_every_token(nybble, device, tmp_path, family):
    folder, expected = made(family, tmp_path, LONG_IDS)
    for rows in [512, 7, 1]:
        worst = distances(
            nybble.logits(folder, LONG_IDS, "--device", device, "--max-num-batched-tokens", rows), expected
        ).max()
        assert worst < 0.05, rows


@pytest.mark.parametrize("family", ["qwen3.5-moe", "nemotron-h", "deepseek-v4"])
def test_every_token_on_two_ranks(nybble, device, tmp_path, family):
    folder, expected = made(family, tmp_path, LONG_IDS)
    flags = ["--device", device, "--max-num-batched-tokens", 37, "-tp", 2]
    assert distances(nybble.logits(folder, LONG_IDS, *flags), expected).max() < 0.05


@pytest.mark.parametrize("interleaved", [True, False])
def test_mla_at_its_true_widths_in_long_chunks(nybble, device, tmp_path, interleaved):
    ids = [int(token) for token in np.random.default_rng(1).integers(4, 128, 700)]
    folder, expected = made("deepseek", tmp_path, ids, rope_interleave=interleaved, **TRUE_MLA)
    for rows in [700, 300]:
        flags = ["--device", device, "--max-num-batched-tokens", rows]
        worst = distances(nybble.logits(folder, ids, *flags), expected).max()
        assert worst < 0.05, rows

"""Sparse and chunked attention, pooled KV and the newer recurrent layers, in every way that the engine runs them."""

import numpy as np
import pytest
import tiny_models
from program import EXACT, LONG_IDS, distances
from serving import Server
from test_published_layouts import assert_agrees, with_text_config
from test_speculation import TARGET, drive


def test_sparse_attention_is_plain_within_index_topk(nybble, tmp_path):
    model = tiny_models.build("deepseek-v3.2")
    folder = tiny_models.save(model, tmp_path)
    for context, is_plain in [(29, True), (30, False)]:
        assert bool(nybble.json("explain", folder, "--max-model-len", context)["attention"]) == is_plain
        assert_agrees(nybble, folder, model, "--max-model-len", context, ids=LONG_IDS[:context])
    assert "has no FP8 cache" in nybble.error("explain", folder, "--kv-cache-dtype", "fp8")


def test_sparse_attention_over_several_tiles_of_keys(nybble, tmp_path, device):
    model = with_text_config("glm5", index_topk=300)
    ids = [int(token) for token in np.random.default_rng(1).integers(4, 128, 600)]
    flags = ["--device", device, *([] if device == "cuda" else ["--dtype", "float32"])]
    errors = distances(nybble.logits(tiny_models.save(model, tmp_path), ids, *flags), tiny_models.logits_of(model, ids))
    assert np.median(errors[520:]) < 0.05 if device == "cuda" else errors.max() < 1e-4


@pytest.mark.parametrize("family", ["glm5", "glm5-flash", "deepseek-v4", "nemotron-h", "llama4", "qwen3.8-flash"])
def test_rejected_drafts_leave_caches_and_state_as_they_were(programs, tmp_path, family):
    model = tiny_models.build(family)
    config = {"method": "draft_model", "model": str(TARGET), "num_speculative_tokens": 5}
    result, _, _ = drive(programs, tiny_models.save(model, tmp_path), LONG_IDS, 50, config, *EXACT)
    assert result["reply"] == tiny_models.logits_of(model, LONG_IDS + result["reply"][:-1])[-50:].argmax(-1).tolist()
    assert result["accepted"] < result["drafted"]


@pytest.mark.parametrize("family", ["glm5", "glm5-flash", "deepseek-v4", "nemotron-h", "llama4", "qwen3.8-flash"])
def test_neighbours_and_cache_hits_change_no_reply(nybble, tmp_path, family):
    """The prompts of one request share their first pages, and those of the second request find them in the cache."""
    model = tiny_models.build(family)
    prompts = [LONG_IDS[:length] + [5 + length] for length in (89, 70, 66, 3)]
    request = {"prompt": prompts, "max_tokens": 9, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    with Server(nybble, tiny_models.save(model, tmp_path), *EXACT) as server:
        first, second = ([own["token_ids"] for own in server.json("/v1/completions", request)["choices"]] for _ in "ab")
        assert server.metric("prefix_cache_hits_total") > 0
    assert first == second
    for prompt, reply in zip(prompts, first, strict=True):
        assert reply == tiny_models.logits_of(model, prompt + reply[:-1])[-9:].argmax(-1).tolist()

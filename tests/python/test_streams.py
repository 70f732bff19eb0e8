"""Qwen3.8-Flash-Next's n-gram tables, and the MTP layers that read four residual streams: its own and DeepSeek-V4's."""

import copy
import json

import numpy as np
import pytest
import tiny_models
import torch
from program import EXACT, LONG_IDS, distances
from safetensors.torch import load_file
from test_published_layouts import assert_agrees, rewrite, with_text_config
from test_speculation import KNOWN, drive

TABLES = "model.language_model.layers.0.ple.ple_embedding"
BUFFERS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")


def test_ngrams_stop_at_an_end_of_text_and_need_no_stored_hashes(nybble, tmp_path):
    model = tiny_models.build("qwen3.8-flash")
    folder = tiny_models.save(model, tmp_path)
    rewrite(folder, lambda old: {key: value for key, value in old.items() if not key.endswith(BUFFERS)})
    ids = [2, *LONG_IDS[:9], 2, 2, 7, 2, *LONG_IDS[9:30]]
    for rows in [1, 3, 512]:
        assert_agrees(nybble, folder, model, "--max-num-batched-tokens", rows, ids=ids)


def test_stored_hashes_win_and_bad_tables_are_named(nybble, tmp_path):
    model = tiny_models.build("qwen3.8-flash")
    model.state_dict()[f"{TABLES}.layer_multipliers"].mul_(-977)  # so that products overflow
    folder = tiny_models.save(model, tmp_path)
    assert_agrees(nybble, folder, model)
    ops = nybble.json("explain", folder, "--platform", "h100")["ops"]
    assert {op["kernel"] for op in ops if op["scheme"].startswith("ngram_")} == {"reference"}

    stored, part = load_file(folder / "model.safetensors"), f"{TABLES}.ngram_embedding.shard_10.weight"
    stored = {key: value.clone() for key, value in stored.items()}
    offsets = f"{TABLES}.ngram_heads_offsets"
    for tensors, words in [
        ({key: value for key, value in stored.items() if key != part}, f"missing tensor {part}"),
        (stored | {part: stored[part][1:]}, "rows, but the config calls for"),
        (stored | {part: stored[part].to(torch.float8_e4m3fn)}, "F8_E4M3"),
        (stored | {offsets: stored[offsets] + 1000}, "outside the table"),
    ]:
        assert words in nybble.error("explain", rewrite(folder, lambda _, new=tensors: new), "--device", "cpu")


def test_qwen_flash_with_its_makers_keys_and_quantized(nybble, tmp_path):
    def as_published(config):
        text = config["text_config"]
        text["layer_types"] = [kind.replace("indexed", "full") for kind in text["layer_types"]]
        text["mtp"] = {"hybrid": True, "layer_types": ["full_attention"], "num_hidden_layers": 1, "rope_theta": 1e4}
        return config

    model = tiny_models.build("qwen3.8-flash")
    folder = rewrite(tiny_models.save(model, tmp_path / "floats"), config=as_published)
    for context, is_plain in [(28, True), (33, False)]:
        assert (
            bool(nybble.json("explain", folder, "--device", "cpu", "--max-model-len", context)["attention"]) == is_plain
        )
        assert_agrees(nybble, folder, model, "--max-model-len", context, ids=LONG_IDS[:context])
    nybble("quantize", folder, tmp_path / "int8", "-q", "int8")
    assert np.array_equal(
        nybble.logits(tmp_path / "int8", LONG_IDS, *EXACT), nybble.logits(folder, LONG_IDS, *EXACT, "-q", "int8")
    )


def test_tables_in_fp8_with_one_scale(nybble, tmp_path):
    model = tiny_models.build("qwen3.8-flash")
    table = model.state_dict()[f"{TABLES}.ngram_embedding.weight"]
    table.copy_((table * 8).to(torch.float8_e4m3fn).float() / 8)
    folder, scale = tiny_models.save(model, tmp_path), f"{TABLES}.ngram_embedding.weight_scale"

    def in_fp8(tensors):
        parts = [key for key in tensors if key.startswith(f"{TABLES}.ngram_embedding.")]
        return tensors | {key: (tensors[key] * 8).to(torch.float8_e4m3fn) for key in parts}

    assert f"missing tensor {scale}" in nybble.error("explain", rewrite(folder, in_fp8), "--device", "cpu")
    rewrite(folder, lambda old: old | {scale: torch.tensor([0.125]).bfloat16()})
    assert_agrees(nybble, folder, model, "--hf-overrides", '{"ple_embedding_dtype": "float8_e4m3fn"}')


def test_tables_of_the_true_size_take_no_memory(nybble, tmp_path):
    folder = tiny_models.save(tiny_models.build("qwen3.8-flash"), tmp_path)
    large = json.dumps({"ngram_vocab_size_base": 20_000_000, "ple_embed_dim": 960})
    plan = nybble.json("explain", folder, "--device", "cpu", "--load-format", "dummy", "--hf-overrides", large)
    assert plan["memory"]["weights"] < 1e7
    flags = ["--load-format", "dummy", "--hf-overrides", large, *EXACT]
    assert np.isfinite(nybble.logits(folder, LONG_IDS[:5], *flags)).all()


class StreamsPredictor:
    """The normed streams and the normed embedding are each projected, and their sums go through a model of one layer.

    That model is transformers' own, with its first streams replaced. Its last streams are the next draft's state.
    """

    def __init__(self, model, inner, mixer, norm_size, offset):
        self.model, self.inner, self.mixer, self.offset = model, inner, mixer, offset
        self.text = getattr(model.model, "language_model", model.model)
        self.enorm, self.hnorm = ((1 - offset + 0.2 * torch.randn(size)).bfloat16() for size in (64, norm_size))
        self.e_proj, self.h_proj = ((0.1 * torch.randn(64, 64)).bfloat16() for _ in "eh")

    def normed(self, values, weight):
        return torch.rms_norm(values, [64], eps=1e-6) * (self.offset + weight.float()).view(-1, 64)

    def run(self, text, ids, first=None):
        """Returns the last streams, and the head's input."""
        seen = []
        hooks = [getattr(text, self.mixer).register_forward_pre_hook(lambda _, given: seen.append(given[0]))]
        if first is not None:
            hooks.append(text.layers[0].register_forward_pre_hook(lambda _, given: first.view(given[0].shape)))
        final = text(input_ids=ids, use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return seen[0].reshape(1, -1, 4, 64), final

    @torch.no_grad()
    def last_draft(self, ids, drafts):
        ids = torch.tensor([ids])
        streams, _ = self.run(self.text, ids[:, :-1])
        for _ in range(drafts):
            token = self.normed(self.text.embed_tokens(ids[:, 1:]), self.enorm) @ self.e_proj.float().T
            first = self.normed(streams, self.hnorm) @ self.h_proj.float().T + token.unsqueeze(2)
            last, final = self.run(self.inner, ids[:, 1:], first)
            logits = self.model.lm_head(final[:, -1:])
            ids, streams = torch.cat([ids, logits.argmax(-1)], 1), torch.cat([streams, last[:, -1:]], 1)
        return logits[0, 0].numpy()

    def tensors(self, *names):
        weights = [self.enorm, self.hnorm, self.e_proj, self.h_proj]
        return {f"{name}.weight": weight for name, weight in zip(names, weights, strict=True)}


def save_qwen(folder):
    model = tiny_models.build("qwen3.8-flash")
    config = copy.deepcopy(model.config.text_config)
    config.num_hidden_layers, config.layer_types, config.ple_layer_ids = 1, ["indexed_attention"], []
    inner = tiny_models.from_config(type(model.model.language_model), config)
    predictor = StreamsPredictor(model, inner, "hyper_connection_mixer", 256, 1)
    own = {key: value.bfloat16() for key, value in inner.state_dict().items() if "embed" not in key}
    own |= predictor.tensors("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc_embedding", "fc_hidden")
    rewrite(tiny_models.save(model, folder), lambda old: old | {f"mtp.{key}": value for key, value in own.items()})
    return predictor


def save_deepseek(folder):
    """transformers has no such layer. Its names and its equations are those that vLLM reads and runs."""

    def as_published(tensors):
        return {
            key.removeprefix("model.")
            .replace("hc_head.hc_", "hc_head_")
            .replace(".attn.norm.", ".attn.kv_norm."): value
            for key, value in tensors.items()
        }

    model = with_text_config("deepseek-v4", num_nextn_predict_layers=1)
    inner = with_text_config(
        "deepseek-v4", num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"]
    )
    predictor = StreamsPredictor(model, inner.model, "hc_head", 64, 0)
    own = as_published(load_file(tiny_models.save(inner, folder / "inner") / "model.safetensors"))
    own = {key.removeprefix("layers.0."): value for key, value in own.items() if "embed" not in key}
    own = {key: value for key, value in own.items() if not key.endswith("head.weight")}
    own |= predictor.tensors("enorm", "hnorm", "e_proj", "h_proj")
    own = {f"mtp.0.{key}": value for key, value in own.items()}
    rewrite(tiny_models.save(model, folder), lambda old: as_published(old) | own)
    return predictor


@pytest.mark.parametrize(("drafts", "flags"), [(1, ["--max-num-batched-tokens", 6]), (3, ["-tp", 2])])
@pytest.mark.parametrize("save", [save_qwen, save_deepseek])
def test_mtp_beside_pytorch(nybble, programs, tmp_path, save, drafts, flags):
    predictor, prompt = save(tmp_path), KNOWN["prompt"] + LONG_IDS[:30]
    config = {"method": "mtp", "num_speculative_tokens": drafts}
    result, lengths, ours = drive(programs, tmp_path, prompt, 7, config, *EXACT, *flags)
    greedy = tiny_models.logits_of(predictor.model, prompt + result["reply"]).argmax(-1)
    assert result["reply"] == list(greedy[len(prompt) - 1 : -1])
    expected = np.array([predictor.last_draft(prompt + result["reply"][:n], drafts) for n in lengths])
    assert distances(ours, expected).max() < 1e-4
    assert "skipping mtp, since nothing is drafted" in nybble("explain", tmp_path, "--device", "cpu").stderr

"""Each family's encoders, against transformers."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from media_files import chord, image_part, picture, sound_file, sound_part
from PIL import Image
from safetensors.torch import load_file, save_file
from serving import Server
from tiny_towers import FAMILIES, ID, Tiny, resize_as_pillow
from torchvision.transforms.v2 import functional

PARTS = ["Look: ", picture(29, 22), " and then this one", picture(9, 34, 1), "What differs?"]
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: Tiny(name, tmp_path_factory.mktemp(name)))


def ask(server, parts, **fields):
    def spelled(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return image_part(part) if isinstance(part, Image.Image) else sound_part(sound_file(part))

    body = {"messages": [{"role": "user", "content": [*map(spelled, parts)]}], "temperature": 0, "max_tokens": 5}
    # A reply that held a placeholder would confuse the oracle.
    body |= {"ignore_eos": True, "logit_bias": dict.fromkeys(ID.values(), -100), "return_token_ids": True}
    return server.json(CHAT, body | {"logprobs": True, "top_logprobs": 5, "return_tokens_as_token_ids": True} | fields)


def scores_of_reply(reply):
    steps = reply["choices"][0]["logprobs"]["content"]
    return [{int(one["token"][9:]): one["logprob"] for one in step["top_logprobs"]} for step in steps]


def errors(server, model, parts):
    """The greatest among the likeliest tokens, at each position of the prompt and of the reply."""
    reply = ask(server, parts, prompt_logprobs=5)
    ids, inputs = model.inputs(parts)
    assert reply["prompt_token_ids"] == ids
    expected = model.logprobs(ids + reply["choices"][0]["token_ids"][:-1], inputs)
    ours = [{int(token): one["logprob"] for token, one in row.items()} for row in reply["prompt_logprobs"][1:]]
    rows = zip(ours + scores_of_reply(reply), expected, strict=True)
    return np.array([max(abs(score - wanted[token]) for token, score in row.items()) for row, wanted in rows])


def flags_for(model, device):
    flags = ["--device", device, "--max-num-batched-tokens", model.family.step_tokens, "--max-num-seqs", 4]
    return flags + ([] if device == "cuda" else ["--dtype", "float32"])


def check(found, device):
    # In bf16 a close choice of experts may flip.
    share, bound = (0.9, 0.15) if device == "cuda" else (1, 2e-3)
    assert np.quantile(found, share) < bound


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_with_two_pictures_in_chunks(nybble, tiny, name, device):
    if device == "opencl" and name not in ("omni", "qwen3-vl", "gemma3"):
        pytest.skip("three families have all of the ops, and PoCL compiles them slowly")
    model = tiny(name)
    # This sound fills two inputs, and ends within a chunk and on a row that has no partner.
    parts = [*PARTS, chord(1.935), "?"] if name == "omni" else PARTS
    with Server(nybble, model.folder, *flags_for(model, device)) as server:
        assert "cannot be used" not in server.log()
        check(errors(server, model, parts), device)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("omni", "weights"), ("gemma4-edge", "weights"), ("qwen3-vl", "weights"), ("qwen3-vl", "data"), ("omni", "data")],
)
def test_encoders_among_ranks(nybble, tiny, name, mode, device):
    if device == "opencl" and (name, mode) != ("omni", "weights"):
        pytest.skip("PoCL compiles slowly")
    model = tiny(name)
    parts = [*PARTS, picture(24, 24, 2), *([chord(1.935), "?"] if name == "omni" else [])]
    flags = [*flags_for(model, device), "-tp", 2, "--mm-encoder-tp-mode", mode, "--threads", 2]
    with Server(nybble, model.folder, *flags) as server:
        # These pictures are encoded while another request decodes.
        with server.begin("/v1/completions", {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}):
            check(errors(server, model, parts), device)
        assert server.metric("encoder_inputs_total") == (5 if name == "omni" else 3)


def test_a_rank_holds_its_share_of_the_weights_or_all(nybble, tiny):
    def memory(*flags):
        return nybble.json("explain", tiny("omni").folder, "--device", "cpu", *flags)["memory"]["encoders"]

    assert memory("-tp", 2) < memory("-tp", 2, "--mm-encoder-tp-mode", "data") == memory()
    assert memory("-q", "int8") == memory()


@pytest.mark.parametrize("name", ["qwen3.5", "qwen2.5-vl", "gemma4"])
def test_the_same_bits_from_caches_and_with_drafts(nybble, tiny, name):
    """A picture of the same size has the same tokens, and must not be taken for the first."""
    other = [PARTS[0], picture(29, 22, 7), *PARTS[2:]]
    longer = [*PARTS[:-1], "And now a question that goes on for longer?"]
    chats, folder = [PARTS, other, longer, PARTS], tiny(name).folder
    uncached = ["--no-enable-prefix-caching", "--encoder-cache-size", 0]
    with Server(nybble, folder, "--device", "cpu", *uncached) as server:
        expected = [scores_of_reply(ask(server, parts)) for parts in chats]
    assert expected[0] != expected[1]
    drafts = ["--spec-method", "ngram", "--spec-tokens", 3, "--max-num-batched-tokens", 80]
    with Server(nybble, folder, "--device", "cpu", *drafts) as server:
        replies = [ask(server, parts, n=2) for parts in chats]
    assert [scores_of_reply(reply) for reply in replies] == expected
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached[:2] == [0, 0] and cached[3] >= 64


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_the_same_bits_in_a_crowd_that_is_short_of_pages(nybble, tiny, name):
    random = np.random.default_rng(0)
    chats = [
        ["a" * random.integers(40), picture(*random.integers(8, 40, 2), seed % 5), picture(20, 20, seed % 3), "?"]
        for seed in range(12)
    ] + [["Text alone"]] * 2
    flags = ["--device", "cpu", "--max-num-batched-tokens", 32, "--max-model-len", 256, "--encoder-cache-size", 40]
    with Server(nybble, tiny(name).folder, *flags, "--num-gpu-blocks-override", 16) as server:

        def scores(parts):
            return scores_of_reply(ask(server, parts, max_tokens=60))

        with ThreadPoolExecutor(len(chats)) as pool:
            together = [*pool.map(scores, chats)]
        assert together == [*map(scores, chats)] and server.is_idle()


def test_encoders_give_way_where_memory_is_short(nybble, tmp_path):
    """The first encoder's activations would pass the GPU's 80 GB, and so would the second one's weights."""
    text = FAMILIES["qwen3-vl"].config["text_config"]
    (tmp_path / "preprocessor_config.json").write_text('{"max_pixels": 67108864, "patch_size": 16}')
    for depth, notice in [(1, "scaled down to 1024 tokens"), (100, "memory is short, so only text")]:
        tower = {"depth": depth, "deepstack_visual_indexes": [], "intermediate_size": 200_000}
        config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": tower}
        (tmp_path / "config.json").write_text(json.dumps(config))
        done = nybble("explain", tmp_path, "--platform", "h100", "--json")
        memory = json.loads(done.stdout)["memory"]
        assert memory["fits"] and notice in done.stderr and (memory["encoders"] > 0) == (depth == 1)


@pytest.mark.parametrize(
    ("name", "tower", "ranks"),
    [
        ("omni", "audio_tower.layers.*.fc1", 2),
        ("gemma4-edge", "vision_tower.encoder.layers.*.mlp.up_proj.linear", 1),
        ("gemma4-unified", "patch_dense", 1),
    ],
)
def test_explain_and_verify_cover_the_encoders(nybble, tiny, name, tower, ranks, device):
    if device == "opencl":
        pytest.skip("PoCL compiles slowly, and the logits are tested there")
    folder = tiny(name).folder
    plan = nybble.json("explain", folder, "--device", device)
    (layer,) = (layer for layer in plan["layers"] if layer["name"].endswith(tower))
    assert layer["count"] == 1 + tower.count("*") and not layer["emulated"] and plan["memory"]["encoders"] > 0
    report = nybble.json("verify", folder, "--device", device, "--tokens", 16, "-tp", ranks)
    assert report["passed"] and any(tower.replace("*", "1") in check["name"] for check in report["layers"])


def test_a_quantized_tower(nybble, tmp_path, device):
    """As FP8 with a scale for each row, whose values the oracle gets as floats."""
    if device == "opencl":
        pytest.skip("PoCL compiles slowly, and its GEMMs are tested in every format")
    model = Tiny("qwen3-vl", tmp_path)
    tensors, quantized = load_file(tmp_path / "model.safetensors"), []
    for key, weight in model.model.state_dict().items():
        if ".visual.blocks." in key and weight.ndim == 2:
            scale = weight.abs().amax(1, keepdim=True) / 448
            tensors[key], tensors[key + "_scale"] = (weight / scale).to(torch.float8_e4m3fn), scale
            weight.copy_(tensors[key].float() * scale)
            quantized.append(key.removesuffix(".weight"))
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": quantized, "weights": weights}},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Server(nybble, tmp_path, *flags_for(model, device)) as server:
        check(errors(server, model, PARTS), device)


def test_torchvisions_filter_is_close_to_pillows():
    pixels = torch.from_numpy(np.array(picture(290, 220))).permute(2, 0, 1)
    for size in [(96, 128), (336, 448)]:
        theirs = functional.resize(pixels, size, functional.InterpolationMode.BICUBIC, antialias=True)
        assert (theirs.int() - resize_as_pillow(pixels, size)).abs().max() <= 2


def test_kimis_own_spelling_of_its_processor(nybble, tiny, tmp_path):
    folder = shutil.copytree(tiny("kimi").folder, tmp_path / "model")
    settings = {"in_patch_limit": 100, "patch_size": 2, "patch_limit_on_one_side": 16}
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": settings}))
    with Server(nybble, folder, "--device", "cpu") as server:
        assert ask(server, PARTS)["prompt_token_ids"] == tiny("kimi").inputs(PARTS)[0]


def test_text_still_runs_where_the_towers_cannot(nybble, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3-vl").folder, tmp_path / "model")

    def notices(*flags):
        done = nybble("explain", folder, "--device", "cpu", "--json", *flags)
        assert json.loads(done.stdout)["memory"]["encoders"] == 0
        return done.stderr

    assert "since --language-model-only is set" in notices("--language-model-only")
    assert "--limit-mm-per-prompt is 0" in notices("--limit-mm-per-prompt", '{"image": 0}')
    assert "an encoder cannot be used: tensor model.visual.blocks.0.mlp" in notices(
        "--hf-overrides", '{"vision_config": {"intermediate_size": 8}}'
    )
    assert "max_pixels must be from 1" in nybble.error("explain", folder, "--mm-processor-kwargs", '{"max_pixels": 0}')
    (folder / "preprocessor_config.json").unlink()
    assert "since there is no preprocessor_config.json" in notices()

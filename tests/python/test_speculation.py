"""Drafters beside their definitions, and speculation as users turn it on."""

import copy
import json
import subprocess

import numpy as np
import pytest
import tiny_models
import torch
from program import EXACT, LONG_IDS, ROOT, Copy, distances
from safetensors.torch import load_file, save_file
from serving import Server

DRAFTERS = ROOT / "tests/drafters"
TARGET = DRAFTERS / "target"
KNOWN = json.loads((TARGET / "ids.json").read_text())
NGRAM = '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 4}'
TEXT = (
    "The harbour froze in January, and the ferry stayed at the pier until the ice broke up in the first week of March."
)


def drive(programs, model, prompt, length, config, *flags):
    command = [programs / "draft_driver", json.dumps(prompt), length, model, "-sc", json.dumps(config), *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    logits = np.array(list(result["rounds"].values()))
    known = logits[0] > -1e29  # the drafter's own tokens
    return result, [int(length) for length in result["rounds"]], logits[:, known]


def eagle_errors(programs, folder, drafts, *flags):
    config = {"method": "eagle3", "model": str(folder), "num_speculative_tokens": drafts}
    result, lengths, ours = drive(programs, TARGET, KNOWN["prompt"], len(KNOWN["reply"]), config, *flags)
    same = next((i for i, (a, b) in enumerate(zip(result["reply"], KNOWN["reply"], strict=True)) if a != b), 1000)
    kept = [length - 1 for length in lengths if length <= same]
    return result, distances(ours[: len(kept)], np.load(folder / "logits.npy")[kept, drafts - 1])


@pytest.mark.parametrize("name", ["eagle3-llama", "eagle3-qwen3", "eagle3-input-norm"])
def test_eagle3_beside_speculators(programs, name):
    for drafts, flags in [(1, []), (2, ["--max-num-batched-tokens", 5]), (3, []), (3, ["-tp", 4])]:
        result, errors = eagle_errors(programs, DRAFTERS / name, drafts, *EXACT, *flags)
        assert result["reply"] == KNOWN["reply"]
        assert 0 < result["accepted"] < result["drafted"]
        assert errors.max() < 1e-4


@pytest.mark.parametrize("name", ["eagle3-llama", "eagle3-qwen3", "eagle3-input-norm"])
def test_eagle3_in_default_arithmetic(programs, device, name):
    for flags in [[], ["-tp", 2]]:
        assert np.median(eagle_errors(programs, DRAFTERS / name, 2, "--device", device, *flags)[1]) < 0.03


def test_eagle3_with_a_window(programs):
    """For later drafts ours slides on, where speculators' training holds it still."""
    assert eagle_errors(programs, DRAFTERS / "eagle3-sliding", 1, *EXACT)[1].max() < 1e-4


def test_eagle3_as_its_authors_save_it(programs, tmp_path):
    model = Copy(DRAFTERS / "eagle3-llama", tmp_path)
    layer = model.config["transformer_layer_config"]
    model.config = layer | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": 96,
        "norm_before_residual": True,
    }
    model.tensors = {
        key.replace("layers.0", "midlayer"): value for key, value in model.tensors.items() if "embed" not in key
    }
    assert eagle_errors(programs, model.save(), 3, *EXACT)[1].max() < 1e-4


class Predictor(torch.nn.Module):
    """Equations 21 to 23 of the DeepSeek-V3 report. Its block and its norm are a model of one layer."""

    def __init__(self, model):
        super().__init__()
        config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.first_k_dense_replace, config.mlp_layer_types = 1, 0, ["sparse"]
        if hasattr(config, "indexer_types"):
            config.layer_types, config.indexer_types = config.layer_types[:1], ["full"]
        self.model, self.inner = model, type(model)._from_config(config, attn_implementation="eager")
        self.enorm, self.hnorm = (torch.nn.RMSNorm(64, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = torch.nn.Linear(128, 64, bias=False)
        for key, tensor in self.state_dict().items():
            if not key.startswith("model."):
                tensor.normal_(int("norm" in key), 0.1 if tensor.ndim == 1 else 0.4 * tensor.shape[-1] ** -0.5)
        # So that some drafts are right.
        self.eh_proj.weight.data += torch.eye(64, 128)
        self.inner.lm_head.weight.data += model.lm_head.weight
        for tensor in self.state_dict().values():
            tensor.copy_(tensor.bfloat16())

    def save(self, folder):
        self.model.config.num_nextn_predict_layers = 1
        tiny_models.save(self.model, folder)
        inner = load_file(tiny_models.save(self.inner, folder / "inner") / "model.safetensors")
        renamed = {"model.norm.weight": "shared_head.norm.weight", "lm_head.weight": "shared_head.head.weight"}
        own = {
            renamed.get(key, key.removeprefix("model.").removeprefix("layers.0.")): value
            for key, value in inner.items()
        }
        own |= {f"{name}.weight": getattr(self, name).weight.bfloat16() for name in ["enorm", "hnorm", "eh_proj"]}
        tensors = load_file(folder / "model.safetensors") | {
            f"model.layers.2.{key}": value for key, value in own.items()
        }
        save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def last_draft(self, ids, drafts):
        ids = torch.tensor([ids])
        states = self.model.model(ids[:, :-1], use_cache=False).last_hidden_state
        for _ in range(drafts):
            joined = torch.cat([self.enorm(self.model.model.embed_tokens(ids[:, 1:])), self.hnorm(states)], -1)
            state = self.inner.model(inputs_embeds=self.eh_proj(joined), use_cache=False).last_hidden_state[:, -1:]
            logits = self.inner.lm_head(state)
            ids, states = torch.cat([ids, logits.argmax(-1)], 1), torch.cat([states, state], 1)
        return logits[0, 0].numpy()


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    predictor, folder = Predictor(tiny_models.build("deepseek")).eval(), tmp_path_factory.mktemp("mtp")
    predictor.save(folder)
    return predictor, folder


def mtp_errors(programs, deepseek, drafts, *flags):
    predictor, folder = deepseek
    prompt = KNOWN["prompt"]
    result, lengths, ours = drive(
        programs, folder, prompt, 40, {"method": "mtp", "num_speculative_tokens": drafts}, *flags
    )
    assert 0 < result["accepted"] < result["drafted"]
    return distances(ours, np.array([predictor.last_draft(prompt + result["reply"][:n], drafts) for n in lengths]))


@pytest.mark.parametrize(("drafts", "flags"), [(1, []), (3, ["--max-num-batched-tokens", 6]), (2, ["-tp", 3])])
def test_mtp_beside_pytorch(programs, deepseek, drafts, flags):
    assert mtp_errors(programs, deepseek, drafts, *EXACT, *flags).max() < 1e-4


@pytest.mark.parametrize("family", ["glm4-moe", "glm4-moe-lite", "glm5"])
def test_the_mtp_layer_of_glm(programs, tmp_path, family):
    predictor = Predictor(tiny_models.build(family)).eval()
    predictor.save(tmp_path)
    assert mtp_errors(programs, (predictor, tmp_path), 2, *EXACT, "-tp", 2).max() < 1e-4


def test_mtp_in_default_arithmetic(programs, deepseek, device):
    assert np.median(mtp_errors(programs, deepseek, 2, "--device", device)) < 0.03


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_minimax_on_four_ranks_with_a_drafter(programs, tmp_path, method):
    """Rejected drafts must also leave the index that picks the sparse attention's blocks."""
    model = tiny_models.build("minimax")
    folder = tiny_models.save(model, tmp_path / "model")
    eagle = Copy(DRAFTERS / "eagle3-llama", tmp_path / "eagle")
    eagle.config["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    drafter = {"model": str(eagle.save())} if method == "eagle3" else {"model": str(folder), "quantization": "mxfp4"}
    config = drafter | {"method": method, "num_speculative_tokens": 3}
    result, _, _ = drive(programs, folder, LONG_IDS, 40, config, *EXACT, "-tp", 4)
    expected = tiny_models.logits_of(model, LONG_IDS + result["reply"][:-1])[-40:].argmax(-1)
    assert result["reply"] == expected.tolist()
    assert result["accepted"] < result["drafted"]
    assert result["accepted"] > 0 or method == "eagle3"  # which was made for another model


def test_a_server_answers_as_without_drafts(nybble, smollm, device):
    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    repeat = {"messages": [{"role": "user", "content": f"Repeat this exactly: {TEXT}"}], "max_tokens": 30}
    requests = [
        repeat | {"temperature": 0, "logprobs": True},
        repeat | {"temperature": 0, "stop": [" pier"]},
        repeat | {"temperature": 0.7, "top_p": 0.9, "seed": 1, "n": 3},
        repeat
        | {"seed": 2, "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
    ]
    flags = [smollm, "-q", "int8", "--device", device, "--batch-invariant"]
    with Server(nybble, *flags) as server:
        expected = [server.json("/v1/chat/completions", request)["choices"] for request in requests]
        assert "spec_decode" not in server.request("/metrics").text
    drafter = {"model": str(smollm), "quantization": "int4", "num_speculative_tokens": 4}
    for config in [NGRAM, json.dumps(drafter)]:
        with Server(nybble, *flags, "--speculative-config", config) as server:
            assert [server.json("/v1/chat/completions", request)["choices"] for request in requests] == expected
            checks, drafted, accepted = (
                server.metric(f"spec_decode_num_{name}_total") for name in ["drafts", "draft_tokens", "accepted_tokens"]
            )
            by_place = [
                server.metric("spec_decode_num_accepted_tokens_per_pos_total", position=str(i)) for i in range(4)
            ]
            assert 0 < accepted == sum(by_place) < drafted <= 4 * checks
            assert by_place == sorted(by_place, reverse=True)
            assert server.metric("prefix_cache_hits_total") > 0


def test_run_and_bench(nybble, smollm):
    flags = ["-q", "int8", "--device", "cpu"]
    asked = [f"Repeat this exactly: {TEXT}", "--temperature", 0, "--stop", "stayed"]
    assert nybble("run", smollm, *asked, *flags, "-sc", NGRAM).stdout == nybble("run", smollm, *asked, *flags).stdout
    report = nybble.json("bench", smollm, "--prompt", asked[0], "--output-len", 24, *flags, "-sc", NGRAM)
    assert 0 < report["acceptance_rate"] <= 1 < report["acceptance_length"] <= 5
    report = nybble.json("bench", TARGET, "--output-len", 9, "--spec-method", "dummy", "--spec-tokens", 1)
    assert report["draft_tokens"] >= 5


def test_explain_lists_the_drafter(nybble):
    report = nybble.json("explain", TARGET, "--spec-model", DRAFTERS / "eagle3-llama")
    assert {"lm_head", "draft.fc", "draft.lm_head"} <= {layer["name"] for layer in report["layers"]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "must be a JSON object"),
        ({"method": "medusa"}, "method is 'medusa'; ngram, draft_model, eagle3 and mtp are supported"),
        ({"method": "ngram"}, "num_speculative_tokens is missing"),
        ({"method": "ngram", "num_speculative_tokens": 33}, "must be from 1 to 32, not 33"),
        ({"model": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "prompt_lookup_min must be from 1 to 4"),
        ({"method": "draft_model", "num_speculative_tokens": 2}, "model must name the drafter"),
        ({"method": "eagle3", "model": str(TARGET)}, "is no EAGLE-3 drafter"),
        ({"method": "mtp"}, "needs a model with a layer for multi-token"),
    ],
)
def test_wrong_configs(nybble, config, message):
    assert message in nybble.error("explain", TARGET, "--speculative-config", json.dumps(config))


def test_drafters_of_another_model(nybble, smollm):
    drafter = ["--spec-model", DRAFTERS / "eagle3-llama"]
    assert "vocabulary of 128 tokens is not the model's of 49152" in nybble.error("explain", smollm, *drafter)
    dummy = ["explain", TARGET, *drafter, "--load-format", "dummy", "--hf-overrides"]
    assert "made for a hidden size of 64, and the model's is 128" in nybble.error(*dummy, '{"hidden_size": 128}')
    assert "input of layer 4, but the model has 3 layers" in nybble.error(*dummy, '{"num_hidden_layers": 3}')

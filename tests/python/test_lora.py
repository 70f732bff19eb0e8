"""LoRA adapters, against PEFT."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import tiny_gemmas
import tiny_models as tiny
import torch
from mock_hub import MODEL
from nybble import LLM, AsyncLLM, SamplingParams
from nybble.lora.request import LoRARequest
from peft import LoraConfig, get_peft_model
from producers import by_compressed_tensors
from program import CHECKPOINTS, LONG_IDS
from safetensors.torch import load_file, save_file
from serving import Server

IDS = LONG_IDS[:70]
QUANTIZED = CHECKPOINTS / "llama-ct-w4a16-hadamard"
NOT_DENSE = ("lm_head", "kv_b_proj", "router", "shared_expert_gate")


class Adapted:
    """A model with three adapters that PEFT saved, and their oracle. `base` stands for none."""

    def __init__(self, model, folder, adapters, alpha=8):
        layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        dense = [
            name for name in layers if ".layers." in name and "vision" not in name and not name.endswith(NOT_DENSE)
        ]
        patterns = {"rank_pattern": {"o_proj": 20}, "alpha_pattern": {r"layers\.1\..*_proj": 5}}
        configs = {
            "wide": LoraConfig(r=16, lora_alpha=alpha, target_modules=dense, init_lora_weights=False),
            "odd": LoraConfig(r=3, use_rslora=True, target_modules=dense, init_lora_weights=False, **patterns),
            "few": LoraConfig(r=8, lora_alpha=16, target_modules=dense[::3], init_lora_weights=False),
        }
        torch.manual_seed(1)
        # In a model with experts PEFT would take any MLP's layers for those of the routed experts.
        with mock.patch("peft.utils.transformers_weight_conversion._convert_peft_config_moe"):
            self.model = get_peft_model(model, configs["wide"], "wide")
            for name in ("odd", "few"):
                self.model.add_adapter(name, configs[name])
        self.model.eval().save_pretrained(adapters, save_embedding_layers=False)
        self.folder, self.adapters, self.names = folder, adapters, [*configs, "base"]
        self.flags = ["--served-model-name", "base", "--skip-tokenizer-init", "--enable-lora", "--max-lora-rank", 32]
        self.flags += ["--lora-modules", *(f"{name}={adapters / name}" for name in configs)]

    def logprobs(self, name, ids):
        if name == "base":
            with self.model.disable_adapter():
                return torch.tensor(tiny.logits_of(self.model, ids)).log_softmax(-1).numpy()
        self.model.set_adapter(name)
        return torch.tensor(tiny.logits_of(self.model, ids)).log_softmax(-1).numpy()


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    config = json.loads((QUANTIZED / "config.json").read_text())["quantization_config"]
    return Adapted(by_compressed_tensors(QUANTIZED, config), QUANTIZED, tmp_path_factory.mktemp("adapters"))


def complete(server, name, ids=IDS, **fields):
    body = {"model": name, "prompt": ids, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 5}
    return server.json(
        "/v1/completions", body | {"return_token_ids": True, "return_tokens_as_token_ids": True} | fields
    )


def scores_of(reply):
    return reply["choices"][0]["logprobs"]["top_logprobs"]


def check_together(nybble, adapted, device, *flags):
    """Each adapter and the base model have two requests, which share steps."""
    exact = [] if device == "cuda" else ["--dtype", "float32"]
    flags = [*adapted.flags, "--max-loras", 3, "--max-num-batched-tokens", 50, "--device", device, *exact, *flags]
    jobs = [(name, IDS[: 70 - 33 * short]) for short in (0, 1) for name in adapted.names]
    with Server(nybble, adapted.folder, *flags) as server, ThreadPoolExecutor(len(jobs)) as pool:
        replies = [*pool.map(lambda job: complete(server, *job, prompt_logprobs=5), jobs)]
    for (name, ids), reply in zip(jobs, replies, strict=True):
        (choice,) = reply["choices"]
        rows = [{int(token): one["logprob"] for token, one in row.items()} for row in choice["prompt_logprobs"][1:]]
        rows += [{int(token[9:]): score for token, score in row.items()} for row in scores_of(reply)]

        def errors(expected, rows=rows):
            pairs = zip(rows, expected, strict=True)
            return [max(abs(score - wanted[token]) for token, score in row.items()) for row, wanted in pairs]

        tokens = ids + choice["token_ids"][:-1]
        expected = adapted.logprobs(name, tokens)
        # In bf16 a close choice of experts may flip. Granite divides its logits, and their errors with them.
        share, bound = (0.9, 0.15 * min(1, expected.std())) if device == "cuda" else (1, 2e-3)
        assert reply["model"] == name and np.quantile(errors(expected), share) < bound
        if name == "wide":
            assert np.quantile(errors(adapted.logprobs("base", tokens)), share) > 2 * bound


@pytest.mark.parametrize("ranks", [1, 2])
def test_adapters_over_a_quantized_and_rotated_base(nybble, quantized, device, ranks):
    check_together(nybble, quantized, device, "-tp", ranks)


# Their layers are cut, reordered or scaled on their way to a GEMM, or are stored under other names than PEFT's.
@pytest.mark.parametrize("family", ["qwen3-next", "phi", "granite", "deepseek", "llama4", "gemma3"])
def test_families_among_ranks(nybble, tmp_path, family, device):
    if device == "opencl":
        pytest.skip("PoCL compiles slowly, and these add no kernel")
    model = tiny_gemmas.build(tiny_gemmas.published_config(family)) if family == "gemma3" else tiny.build(family)
    # Granite scales down what its blocks add.
    adapted = Adapted(model, tiny.save(model, tmp_path / "model"), tmp_path, alpha=24 if family == "granite" else 8)
    check_together(nybble, adapted, device, "-tp", 2)


def test_the_same_bits_with_few_slots_caches_and_drafts(nybble, quantized):
    random = np.random.default_rng(0)
    jobs = [(quantized.names[random.integers(4)], IDS[: random.integers(33, 70)]) for _ in range(24)]
    flags = [quantized.folder, *quantized.flags, "--device", "cpu"]
    with Server(nybble, *flags, "--no-enable-prefix-caching") as server:
        expected = [scores_of(complete(server, *job)) for job in jobs]
    crowded = ["--max-loras", 2, "--num-gpu-blocks-override", 24, "--max-model-len", 128]
    with Server(nybble, *flags, *crowded, "--spec-method", "ngram", "--spec-tokens", 3) as server:
        first = [complete(server, name) for name in ["wide", "wide", "base", "few"]]
        assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in first] == [0, 64, 0, 0]
        with ThreadPoolExecutor(len(jobs)) as pool:
            assert [*pool.map(lambda job: scores_of(complete(server, *job)), jobs)] == expected
        assert server.is_idle()
        parents = {model.id: model.parent for model in server.client.models.list()}
        assert parents == {"base": None, "wide": "base", "odd": "base", "few": "base"}
        assert "does not exist" in server.error("/v1/completions", {"model": "other", "prompt": IDS}, status=404)


def test_python(quantized):
    options = {"device": "cpu", "dtype": "float32", "enable_lora": True, "max_lora_rank": 32}
    names = quantized.names
    requests = [LoRARequest(name, 1 + i, quantized.adapters / name) for i, name in enumerate(names[:3])] + [None]
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    results = LLM(quantized.folder, **options).generate([IDS] * 4, params, lora_request=requests)
    found = [result.outputs[0].cumulative_logprob for result in results]
    np.testing.assert_allclose(found, [quantized.logprobs(name, IDS)[-1].max() for name in names], atol=2e-3)

    async def stream():
        return [one async for one in AsyncLLM(quantized.folder, **options).generate(IDS, params, "a", requests[1])]

    assert asyncio.run(stream())[-1].outputs == results[1].outputs
    with pytest.raises(ValueError, match="down_proj is no layer"):
        LLM(quantized.folder, **options, lora_target_modules=["q_proj", "v_proj"]).generate(
            IDS, lora_request=requests[0]
        )
    with pytest.raises(ValueError, match="enable_lora"):
        LLM(quantized.folder, device="cpu").generate(IDS, lora_request=requests[0])


def test_an_adapted_embedding(quantized):
    llm = LLM(quantized.folder, device="cpu", dtype="float32", runner="pooling", enable_lora=True)
    (result,) = llm.embed(IDS, lora_request=LoRARequest("a", 1, quantized.adapters / "wide"))
    quantized.model.set_adapter("wide")
    with torch.no_grad():
        state = quantized.model(torch.tensor([IDS]), output_hidden_states=True).hidden_states[-1][0, -1]
    np.testing.assert_allclose(result.outputs.embedding, state / state.norm(), atol=1e-4)


def test_an_adapter_from_the_hub(nybble, quantized, user, hub):
    hub.files = {file.name: file.read_bytes() for file in (quantized.adapters / "few").iterdir()}
    module = json.dumps({"name": "remote", "path": MODEL, "base_model_name": "base"})
    flags = [quantized.folder, *quantized.flags, module, "--device", "cpu"]
    environment = user.environment | {"HF_HUB_CACHE": str(user.cache), "HF_TOKEN": "", "no_proxy": "*"}
    for downloads in (2, 0):
        hub.requests.clear()
        with Server(nybble, *flags, env=environment) as server:
            assert scores_of(complete(server, "remote")) == scores_of(complete(server, "few"))
        assert len({request.name for request in hub.requests}) == downloads


def test_what_cannot_be_applied_is_refused(nybble, quantized, tmp_path):
    source = quantized.adapters / "wide"
    config, tensors = (
        json.loads((source / "adapter_config.json").read_text()),
        load_file(source / "adapter_model.safetensors"),
    )
    a, b = (f"base_model.model.model.layers.0.mlp.up_proj.lora_{side}.weight" for side in "AB")
    of_head = {"base_model.model.lm_head" + key[-14:]: tensors[key] for key in (a, b)}
    llm = LLM(quantized.folder, device="cpu", enable_lora=True)
    cases = [
        ({"use_dora": True}, {}, "use_dora"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"init_lora_weights": "pissa"}, {}, "changes the base model's weights"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({}, {a: None}, f"missing tensor {a}"),
        ({}, {b: tensors[b][1:]}, f"tensor {b} is F32"),
        ({}, {a: tensors[a] * torch.nan}, "not finite"),
        ({}, {a: tensors[a].repeat(2, 1)}, "rank 32, and --max-lora-rank is 16"),
        ({}, {"base_model.model.model.norm.weight": torch.ones(1)}, "norm.weight is no lora_A"),
        ({}, of_head, "lm_head is no layer that takes adapters"),
    ]
    for number, (settings, changes, cause) in enumerate(cases):
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | settings))
        kept = {key: tensor.clone() for key, tensor in (tensors | changes).items() if tensor is not None}
        save_file(kept, tmp_path / "adapter_model.safetensors")
        with pytest.raises(ValueError, match=cause):
            llm.generate(IDS, lora_request=LoRARequest("a", number, tmp_path))

    def error(*flags, status=1):
        return nybble("serve", quantized.folder, "--device", "cpu", "--port", 0, *flags, status=status).stderr

    assert "needs --enable-lora" in error("--lora-modules", f"a={source}", status=2)
    assert "takes NAME=PATH" in error("--enable-lora", "--lora-modules", source, status=2)
    assert "the name a is taken" in error("--enable-lora", "--lora-modules", f"a={source}", f"a={source}", status=2)
    assert "is called proj" in error("--enable-lora", "--lora-target-modules", "q_proj", "proj")
    assert "down_proj is no layer" in error(
        "--enable-lora", "--lora-modules", f"a={source}", "--lora-target-modules", "q_proj"
    )


def test_the_plan_and_the_benchmark(nybble):
    plain = nybble.json("explain", QUANTIZED, "--device", "cpu")
    assert plain["memory"]["adapters"] == 0 and not any("lora" in op["scheme"] for op in plain["ops"])
    plan = nybble.json("explain", QUANTIZED, "--device", "cpu", "--enable-lora", "--max-loras", 3)
    layers = by_compressed_tensors(QUANTIZED, {}).model.layers.modules()
    sides = sum(layer.in_features + layer.out_features for layer in layers if isinstance(layer, torch.nn.Linear))
    assert plan["memory"]["adapters"] == 3 * 16 * sides * 4
    flags = ["--enable-lora", "--max-loras", 2, "--random-loras", 3, "--concurrency", 4, "--output-len", 4]
    assert nybble.json("bench", QUANTIZED, "--device", "cpu", "--input-len", 8, *flags)["output_tokens_per_s"] > 0

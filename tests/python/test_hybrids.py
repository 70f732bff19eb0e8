"""Qwen3.5, Qwen3-Next and Nemotron as they are published: quantized, with their drafter, and in their makers' keys.

test_families.py and test_config_fields.py run them as transformers saves them.
"""

import copy
import json
import re

import numpy as np
import pytest
import tiny_models
import torch
import transformers as tf
from producers import logits_by_producer
from program import EXACT, LONG_IDS, SHORT_IDS, distances
from safetensors.torch import load_file, save_file
from test_speculation import KNOWN, drive

# Wide enough for blocks of 128, with the published sizes of heads.
WIDE = tiny_models.HYBRID_MOE | {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_experts": 3,
}
WIDE_MODELS = {
    "qwen3-next": (tf.Qwen3NextForCausalLM, WIDE),
    "qwen3.5-moe": (
        tf.Qwen3_5MoeForConditionalGeneration,
        {"text_config": WIDE, "vision_config": tiny_models.QWEN_TOWER},
    ),
}
QUANTIZED = re.compile(r"(?!.*visual).*(_proj|in_proj_qkv|in_proj_z|in_proj_qkvz)\.weight")
FLOATS = ["lm_head", "in_proj_a", "in_proj_b", "in_proj_ba", "mlp.gate", "shared_expert_gate"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def scales_of(rows, columns, size):
    return (size * (1 + torch.rand(rows, columns))).bfloat16().float()


def in_words(codes):
    """Eight codes along the last axis to a word, the first lowest."""
    return (codes.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


# Each makes a random matrix, and returns its stored tensors and the weights that they mean.
def fp8_blocks(name, rows, columns):
    codes, scales = torch.randn(rows, columns).to(torch.float8_e4m3fn), scales_of(rows // 128, columns // 128, 0.05)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * torch.kron(scales, torch.ones(128, 128))


def modelopt_mixed(name, rows, columns):
    if ".mlp." not in name:
        codes, scale = torch.randn(rows, columns).to(torch.float8_e4m3fn), scales_of(1, 1, 0.05)[0, 0]
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.02)}, codes.float() * scale
    codes, scales = torch.randint(16, (rows, columns)), scales_of(rows, columns // 16, 1).to(torch.float8_e4m3fn)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    stored = {"weight": packed, "weight_scale": scales, "weight_scale_2": torch.tensor(0.02)}
    return stored, E2M1[codes] * scales.float().repeat_interleave(16, 1) * 0.02


def int4(rows, columns, zeros):
    codes, scales = torch.randint(16, (columns, rows)), scales_of(columns // 128, rows, 0.01)
    return codes, scales.half(), ((codes - zeros.repeat_interleave(128, 0)) * scales.repeat_interleave(128, 0)).T


def awq(name, rows, columns):
    def pack(codes):
        return in_words(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    zeros = torch.randint(6, 10, (columns // 128, rows))
    codes, scales, weights = int4(rows, columns, zeros)
    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}, weights


def gptq(name, rows, columns):
    zeros = torch.full((columns // 128, rows), 8)
    codes, scales, weights = int4(rows, columns, zeros)
    stored = {"qweight": in_words(codes.T).T.contiguous(), "qzeros": in_words(zeros - 1), "scales": scales}
    return stored | {"g_idx": torch.arange(columns, dtype=torch.int32) // 128}, weights


def modelopt_config(modules):
    layers = {
        re.sub(r"(?<=experts)\..*", "", name): {"quant_algo": "W4A16_NVFP4" if ".mlp." in name else "FP8"}
        for name in modules
    }
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


CONFIGS = {
    fp8_blocks: lambda _: {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": FLOATS},
    modelopt_mixed: modelopt_config,
    awq: lambda _: {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": FLOATS},
    gptq: lambda _: {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
}


def one_by_one(tensors):
    """Quantized releases do not stack their experts."""
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        names = ["gate_proj", "up_proj"] if "gate_up" in key else ["down_proj"]
        for expert, matrix in enumerate(tensors.pop(key)):
            for name, part in zip(names, matrix.chunk(len(names)), strict=True):
                tensors[f"{key.rpartition('.')[0]}.{expert}.{name}.weight"] = part
    return tensors


@pytest.mark.parametrize("form", CONFIGS)
@pytest.mark.parametrize("family", WIDE_MODELS)
def test_quantized_forms(nybble, tmp_path, family, form):
    kind, settings = WIDE_MODELS[family]
    model = tiny_models.from_config(kind, kind.config_class(**copy.deepcopy(settings)))
    tiny_models.save(model, tmp_path)
    stored, modules = {}, []
    for key, tensor in one_by_one(model.state_dict()).items():
        if not QUANTIZED.fullmatch(key):
            stored[key] = tensor.bfloat16()
            continue
        modules.append(key.removesuffix(".weight"))
        parts, weights = form(key, *tensor.shape)
        tensor.copy_(weights)
        stored |= {f"{modules[-1]}.{name}": part for name, part in parts.items()}
    save_file(stored, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": CONFIGS[form](modules)}
    (tmp_path / "config.json").write_text(json.dumps(config))

    expected = tiny_models.logits_of(model, SHORT_IDS)
    for flags in [[], ["-tp", 2, "--max-num-batched-tokens", 7]]:
        ours = nybble.logits(tmp_path, SHORT_IDS, *EXACT, "--activations", "none", *flags)
        assert distances(ours, expected).max() < 1e-4
    assert np.median(distances(nybble.logits(tmp_path, SHORT_IDS, "--device", "cpu"), expected)) < 0.2
    # Taking rows apart by head must leave the scheme as it is, or the layer would fall into several GEMMs.
    rows = nybble.json("explain", tmp_path, "--platform", "h100")["layers"]
    rows = [row for row in rows if re.search("([qkv]_proj|in_proj_qkvz?)$", row["name"])]
    assert len({row["scheme"] for row in rows}) == 1 and [row["count"] for row in rows] == [1] * 4


@pytest.mark.parametrize("recipe", ["-q nvfp4", "-q fp8 --activations fp8 --rotation 16"])
@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next"])
def test_compressed_tensors_reads_what_quantize_writes(nybble, tmp_path, family, recipe):
    name, settings = tiny_models.FAMILIES[family]
    kind = getattr(tf, name)
    dense = {"mlp_only_layers": [0, 1, 2]} if family == "qwen3-next" else {}
    tiny_models.save(tiny_models.from_config(kind, kind.config_class(**settings | dense)), tmp_path / "floats")
    folder = tmp_path / "written"
    nybble("quantize", tmp_path / "floats", folder, *recipe.split())
    ignored = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    assert any("in_proj_b" in name for name in ignored)
    ids = SHORT_IDS[:8]
    assert np.median(distances(nybble.logits(folder, ids, *EXACT), logits_by_producer(folder, ids))) < 1e-4


def test_the_config_keys_of_the_makers(nybble, tmp_path):
    """Qwen3-Next has no layer_types, and RoPE's keys at the top. Qwen3.5 has keys that transformers does not read."""
    model = tiny_models.build("qwen3-next")
    config = json.loads((tiny_models.save(model, tmp_path) / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {"full_attention_interval": 2, "rope_theta": 1e4, "rope_scaling": None, "use_sliding_window": False}
    config |= {"attn_output_gate": True, "output_gate_type": "Swish", "mamba_ssm_dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert distances(nybble.logits(tmp_path, LONG_IDS, *EXACT), tiny_models.logits_of(model, LONG_IDS)).max() < 1e-4
    for key, value in {
        "attn_output_gate": False,
        "output_gate_type": "sigmoid",
        "layer_scale": True,
        "linear_num_key_heads": 4,
        "linear_key_head_dim": 256,
        "linear_conv_kernel_dim": 1,
    }.items():
        assert key in nybble.error("explain", tmp_path, "--hf-overrides", json.dumps({key: value}))
    assert "mtp.fc is not stored" in nybble.error("explain", tmp_path, "--spec-method", "mtp")


class Predictor:
    """The module `mtp` as vLLM runs it. Its layer and its last norm are a model of one layer."""

    def __init__(self, family):
        self.model = tiny_models.build(family)
        self.text = getattr(self.model.model, "language_model", self.model.model)
        config = copy.deepcopy(self.text.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.inner = tiny_models.from_config(type(self.text), config)
        self.norms = {name: copy.deepcopy(self.text.norm) for name in ["embedding", "hidden"]}
        for norm in self.norms.values():
            norm.weight.data = (0.2 * torch.randn(64)).bfloat16().float()
        self.fc = (0.05 * torch.randn(64, 128) + 2 * torch.eye(64, 128)).bfloat16().float()

    def save(self, folder):
        tiny_models.save(self.model, folder, save_original_format=False)
        own = {key: value for key, value in self.inner.state_dict().items() if "embed" not in key}
        own |= {f"pre_fc_norm_{name}.weight": norm.weight.data for name, norm in self.norms.items()}
        own = {f"mtp.{key}": value.bfloat16() for key, value in (own | {"fc.weight": self.fc}).items()}
        save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
        return folder

    @torch.no_grad()
    def last_draft(self, ids, drafts):
        ids = torch.tensor([ids])
        states = self.text(input_ids=ids[:, :-1], use_cache=False).last_hidden_state
        for _ in range(drafts):
            embedded = self.norms["embedding"](self.text.get_input_embeddings()(ids[:, 1:]))
            joined = torch.cat([embedded, self.norms["hidden"](states)], -1)
            state = self.inner(inputs_embeds=joined @ self.fc.T, use_cache=False).last_hidden_state[:, -1:]
            logits = self.model.lm_head(state)
            ids, states = torch.cat([ids, logits.argmax(-1)], 1), torch.cat([states, state], 1)
        return logits[0, 0].numpy()


class NemotronPredictor(Predictor):
    """The same equations under Nemotron's names, around a layer of attention and one of experts."""

    def __init__(self, family):
        self.model = tiny_models.build(family)
        self.model.config.num_nextn_predict_layers = 1
        self.text = self.model.model
        config = copy.deepcopy(self.text.config)
        config.layers_block_type = ["full_attention", "moe"]
        self.inner = tiny_models.from_config(type(self.text), config)
        self.norms = {name: copy.deepcopy(self.text.norm_f) for name in ["embedding", "hidden"]}
        for norm in self.norms.values():
            norm.weight.data = (1 + 0.2 * torch.randn(64)).bfloat16().float()
        self.fc = (0.05 * torch.randn(64, 128) + 2 * torch.eye(64, 128)).bfloat16().float()

    def save(self, folder):
        tiny_models.save(self.model, folder)
        own = {key: value for key, value in self.inner.state_dict().items() if "embed" not in key}
        own["layers.1.final_layernorm.weight"] = own.pop("norm_f.weight")
        own |= {f"layers.0.{name[0]}norm.weight": norm.weight.data for name, norm in self.norms.items()}
        own = {f"mtp.{key}": value.bfloat16() for key, value in (own | {"layers.0.eh_proj.weight": self.fc}).items()}
        save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
        return folder


@pytest.mark.parametrize(
    ("family", "drafts", "flags"),
    [
        ("qwen3.5", 1, []),
        ("qwen3-next", 3, ["--max-num-batched-tokens", 6]),
        ("qwen3.5-moe", 2, ["-tp", 2]),
        ("nemotron-h", 2, ["-tp", 2]),
    ],
)
def test_mtp_beside_pytorch(programs, tmp_path, family, drafts, flags):
    predictor, prompt = (NemotronPredictor if family == "nemotron-h" else Predictor)(family), KNOWN["prompt"]
    config = {"method": "mtp", "num_speculative_tokens": drafts}
    result, lengths, ours = drive(programs, predictor.save(tmp_path), prompt, 12, config, *EXACT, *flags)
    greedy = tiny_models.logits_of(predictor.model, prompt + result["reply"]).argmax(-1)
    assert result["reply"] == list(greedy[len(prompt) - 1 : -1])
    expected = np.array([predictor.last_draft(prompt + result["reply"][:n], drafts) for n in lengths])
    assert distances(ours, expected).max() < 1e-4


def test_the_mtp_layer_of_glm_flash_has_a_plain_residual(programs, tmp_path):
    """transformers has no such layer, so the oracle is made of the blocks of one of its own."""
    model, ids = tiny_models.build("glm5-flash"), KNOWN["prompt"]
    text = model.model.language_model
    text.config.num_nextn_predict_layers = 1
    layer, merger = text.layers[2], (0.1 * torch.randn(64, 128)).bfloat16().float()
    stored = load_file(tiny_models.save(model, tmp_path) / "model.safetensors")
    own = {key.replace("layers.2.", "layers.3."): stored[key].clone() for key in stored if "layers.2." in key}
    own = {key: value for key, value in own.items() if ".hc_" not in key}
    added = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], text.norm.weight.data) | {"eh_proj": merger}
    own |= {f"model.language_model.layers.3.{name}.weight": value.bfloat16() for name, value in added.items()}
    save_file(stored | own, tmp_path / "model.safetensors")
    result, lengths, ours = drive(programs, tmp_path, ids, 6, {"method": "mtp"}, *EXACT)

    masks = []
    layer.self_attn.register_forward_pre_hook(
        lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
    )
    with torch.no_grad():
        tokens = torch.tensor([ids + result["reply"][: lengths[-1]]])
        states = text(input_ids=tokens[:, :-1], use_cache=False).last_hidden_state
        state = torch.cat([text.norm(text.embed_tokens(tokens[:, 1:])), text.norm(states)], -1) @ merger.T
        state += layer.self_attn(hidden_states=layer.input_layernorm(state), attention_mask=masks[0])[0]
        state += layer.mlp(layer.post_attention_layernorm(state))
        assert distances(ours[-1:], model.lm_head(text.norm(state))[0, -1:].numpy()).max() < 1e-4


def test_explain_shows_the_fused_delta_net_or_why_not(nybble, tmp_path):
    def rows(*flags, env=None):
        plan = nybble.json("explain", tmp_path, "--load-format", "dummy", *flags, env=env)
        return [row for row in plan["ops"] if row["name"].endswith("linear_attn")]

    tf.Qwen3_5TextConfig(num_hidden_layers=4).save_pretrained(tmp_path)
    for flags, kernel in [(["--platform", "h100"], "cuda_delta_net"), (["--device", "cpu"], "cpu_delta_net")]:
        (row,) = rows(*flags)
        assert (row["kernel"], row["fused"]) == (kernel, ["causal_conv", "gated_delta_rule", "rms_norm"])
    apart = rows("--device", "cpu", env={"NYBBLE_DISABLED_KERNELS": "cpu_delta_net"})
    assert [row["kernel"] for row in apart] == ["cpu_causal_conv", "reference", "reference"]
    narrow = rows("--platform", "h100", "--hf-overrides", '{"linear_key_head_dim": 64}')
    assert [row["kernel"] for row in narrow] == ["portable"] * 3
    assert "takes heads of 128 channels" in narrow[0]["refused"][0]["reason"]


def test_quantize_keeps_the_drafter(nybble, tmp_path):
    folder = Predictor("qwen3.5-moe").save(tmp_path / "floats")
    assert "skipping mtp, since nothing is drafted" in nybble("explain", folder).stderr
    nybble("quantize", folder, tmp_path / "written", "-q", "int8")
    done = nybble("explain", tmp_path / "written", "--spec-method", "mtp")
    assert "mtp.layers.*.mlp.experts.*.down_proj" in done.stdout and "skip list" not in done.stderr


def test_state_counts_in_the_memory_plan(nybble, tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "linear_num_value_heads": 48}
    tf.Qwen3_5TextConfig(**sizes).save_pretrained(tmp_path)
    flags = ["explain", tmp_path, "--load-format", "dummy", "--platform"]
    plan = nybble.json(*flags, "h100")
    memory = plan["memory"]
    assert memory["fits"] and memory["state"] == sum(row["bytes"] for row in plan["ops"])
    # In each of 48 layers, a matrix for each head and three inputs of the convolution.
    assert memory["state"] / memory["state_slots"] == pytest.approx(48 * 4 * (48 * 128 * 128 + 3 * 10240), rel=0.04)
    assert sum(memory[part] for part in ["weights", "activations", "kv", "state"]) <= memory["available"]
    assert nybble.json(*flags, "h100", "--spec-method", "mtp")["memory"]["state_slots"] == memory["state_slots"] + 1
    shortage = re.search(
        r"for weights, \d+ MB for recurrent state .* it fits with (.*)", nybble(*flags, "rtx3090").stdout
    )
    assert nybble.json(*flags, "rtx3090", *shortage[1].split())["memory"]["fits"]

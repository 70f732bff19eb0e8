#!/usr/bin/env python3
"""Measures what it costs to round AWQ's fp16 scales to bf16, beside the noise of bf16 activations.

It quantizes a trained Llama as AWQ does, and runs a text through it on the CPU in fp32, adding one of the CUDA back
end's roundings at a time. docs/cuda.md has the figures.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

# Layers that read the same input, and so share AWQ's factors for its channels.
PROJECTIONS = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "o": ["self_attn.o_proj"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
Project = Callable[[int, str, Tensor], Tensor]
Rounding = Callable[[Tensor], Tensor]


def exact(values: Tensor) -> Tensor:
    return values


def bf16(values: Tensor) -> Tensor:
    return values.bfloat16().float()


@dataclass
class AwqLayer:
    codes: Tensor  # less their zero points: [outputs, groups, group]
    scales: Tensor  # fp16 values: [outputs, groups, 1]
    factors: Tensor  # that the inputs are divided by; a checkpoint folds them into the layer before

    def __call__(
        self, x: Tensor, inputs: Rounding = exact, scales: Rounding = exact, weights: Rounding = exact
    ) -> Tensor:
        return inputs(x / self.factors) @ weights(self.codes * scales(self.scales)).flatten(1).T


def quantize(weights: Tensor, factors: Tensor, group: int) -> AwqLayer:
    groups = torch.unflatten(weights * factors, 1, (-1, group))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low).clamp(min=1e-5) / 15).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    return AwqLayer(((groups / scales).round() + zeros).clamp(0, 15) - zeros, scales, factors)


def search(weights: Tensor, x: Tensor, group: int) -> AwqLayer:
    """AWQ's search for the power of the inputs' magnitudes that gives the least error in the outputs."""
    candidates = [x.abs().mean(0).clamp(min=1e-4) ** (tenths / 10) for tenths in range(10)]
    layers = (quantize(weights, factors / (factors.max() * factors.min()).sqrt(), group) for factors in candidates)
    wanted = x @ weights.T
    return min(layers, key=lambda layer: float((layer(x) - wanted).norm()))


def log_probabilities(model: Any, ids: Tensor, project: Project, stored: Rounding = exact) -> Tensor:
    """`stored` is applied where CUDA keeps bf16 between kernels. The residual stream and the logits are fp32."""
    config = model.config
    hidden = model.model.embed_tokens(ids)
    cos, sin = model.model.rotary_emb(hidden, torch.arange(len(ids))[None])
    heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
    for index, block in enumerate(model.model.layers):
        qkv = stored(project(index, "qkv", block.input_layernorm(hidden)))
        q, k, v = torch.split(torch.unflatten(qkv, 1, (sum(heads), -1)).transpose(0, 1), heads)
        q, k = (stored(x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin) for x in (q, k))
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        hidden = hidden + project(index, "o", mixed.transpose(0, 1).flatten(1))
        gate, up = project(index, "gate_up", block.post_attention_layernorm(hidden)).chunk(2, -1)
        hidden = hidden + project(index, "down", torch.nn.functional.silu(gate) * up)
    return torch.log_softmax(model.lm_head(stored(model.model.norm(hidden))).double(), -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "LICENSE")
    parser.add_argument("--group", type=int, default=64)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    ids = torch.tensor(
        AutoTokenizer.from_pretrained(options.model)(" ".join(options.text.read_text().split())).input_ids
    )
    calibration, text = ids[:128], ids[128:640]
    layers: dict[tuple[int, str], AwqLayer] = {}
    errors: dict[str, list[list[float]]] = {name: [] for name in PROJECTIONS}

    def calibrate(index: int, name: str, x: Tensor) -> Tensor:
        weights = torch.cat([model.model.layers[index].get_submodule(part).weight for part in PROJECTIONS[name]])
        layers[index, name] = search(weights, x, options.group)
        return x @ weights.T

    def compare(index: int, name: str, x: Tensor) -> Tensor:
        layer = layers[index, name]
        wanted, of_inputs = layer(x), layer(x, inputs=bf16)
        results = [layer(x, scales=bf16), of_inputs, bf16(of_inputs)]
        # Token by token, or the huge activations of the first one would be all that counts.
        errors[name].append([float(((y - wanted).norm(dim=1) / wanted.norm(dim=1)).mean()) for y in results])
        return wanted

    unquantized = log_probabilities(model, calibration, calibrate)
    torch.testing.assert_close(
        unquantized, model(calibration[None]).logits[0].double().log_softmax(-1), rtol=0, atol=1e-2
    )
    wanted = log_probabilities(model, text, compare)
    print(
        "Relative error of a layer's output: bf16 scales, bf16 input, bf16 input and output; the most of first / last"
    )
    for name, rows in errors.items():
        table = torch.tensor(rows)
        print(f"  {name:8}", *(f"{mean:.2e}" for mean in table.mean(0)), f"{(table[:, 0] / table[:, 2]).max():.2f}")

    def report(label: str, ours: Tensor) -> None:
        print(f"  {label:48}{(wanted.exp() * (wanted - ours)).sum(-1).mean():.2e}")

    def run(**roundings: Rounding) -> Tensor:
        project = lambda index, name, x: layers[index, name](x, **roundings)  # noqa: E731
        return log_probabilities(model, text, project, roundings.get("inputs", exact))

    print("KL divergence from the AWQ model in fp32, in nats a token")
    report("bf16 scales", run(scales=bf16))
    report("bf16 activations", run(inputs=bf16))
    report("bf16 activations and decoded weights", run(inputs=bf16, weights=bf16))
    report("bf16 activations, decoded weights and scales", run(inputs=bf16, weights=bf16, scales=bf16))
    report("the model before AWQ", model(text[None]).logits[0].double().log_softmax(-1))


if __name__ == "__main__":
    main()

"""Writes a gpt-oss checkpoint of random weights, with the published tensor names, types and shapes.

Usage: python random_gpt_oss.py CONFIG_FOLDER OUT
"""

import argparse
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHARD_BYTES = 5 * 10**9
# Tensors are cut from rings of this many random values. It is prime, so no row of a tensor repeats another.
RING = 4_194_301
BLOCK = 32
E2M1_DEVIATION = math.sqrt(sum(value**2 for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)) / 8)
SMALL = 0.02


@dataclass(frozen=True)
class Values:
    """A distribution: of BF16 numbers, of pairs of E2M1 codes, or of the scales that give those codes a deviation."""

    kind: str
    deviation: float = 0
    mean: float = 0

    def draw(self, rng: np.random.Generator) -> NDArray[Any]:
        if self.kind == "codes":
            return rng.integers(256, size=RING, dtype=np.uint8)
        if self.kind == "scales":
            # Two neighbouring powers of two, mixed so that the variance is right.
            wanted = self.deviation / E2M1_DEVIATION
            exponent = math.floor(math.log2(wanted))
            share_of_larger = ((wanted / 2**exponent) ** 2 - 1) / 3
            return np.asarray(127 + exponent + (rng.random(RING) < share_of_larger), dtype=np.uint8)
        numbers = (rng.standard_normal(RING) * self.deviation + self.mean).astype(np.float32)
        return ((numbers.view(np.uint32) + 0x8000) >> 16).astype("<u2")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    values: Values

    @property
    def dtype(self) -> str:
        return "BF16" if self.values.kind == "numbers" else "U8"

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype == "BF16" else 1)


def numbers(name: str, *shape: int, deviation: float = SMALL, mean: float = 0) -> Tensor:
    return Tensor(name, shape, Values("numbers", deviation, mean))


def linear(name: str, outputs: int, inputs: int) -> list[Tensor]:
    return [numbers(f"{name}.weight", outputs, inputs, deviation=inputs**-0.5), numbers(f"{name}.bias", outputs)]


def experts(name: str, count: int, outputs: int, inputs: int) -> list[Tensor]:
    if inputs % BLOCK:
        raise ValueError(f"{name} has {inputs} inputs, which is not a multiple of {BLOCK}")
    return [
        Tensor(f"{name}_blocks", (count, outputs, inputs // BLOCK, BLOCK // 2), Values("codes")),
        Tensor(f"{name}_scales", (count, outputs, inputs // BLOCK), Values("scales", inputs**-0.5)),
        numbers(f"{name}_bias", count, outputs),
    ]


def tensors(config: dict[str, Any]) -> Iterator[Tensor]:
    hidden, inner, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    heads = config["num_attention_heads"]
    queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    # A lookup sums one term. Smaller rows would drown in the first block, and tokens would choose the same experts.
    yield numbers("model.embed_tokens.weight", config["vocab_size"], hidden, deviation=1)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield numbers(f"{layer}.input_layernorm.weight", hidden, mean=1)
        for name, outputs in [("q", queries), ("k", keys), ("v", keys)]:
            yield from linear(f"{layer}.self_attn.{name}_proj", outputs, hidden)
        yield from linear(f"{layer}.self_attn.o_proj", hidden, queries)
        yield numbers(f"{layer}.self_attn.sinks", heads, deviation=1)
        yield numbers(f"{layer}.post_attention_layernorm.weight", hidden, mean=1)
        yield from linear(f"{layer}.mlp.router", count, hidden)
        yield from experts(f"{layer}.mlp.experts.gate_up_proj", count, 2 * inner, hidden)
        yield from experts(f"{layer}.mlp.experts.down_proj", count, hidden, inner)
    yield numbers("model.norm.weight", hidden, mean=1)
    yield numbers("lm_head.weight", config["vocab_size"], hidden, deviation=hidden**-0.5)


def plan(config: dict[str, Any], shard_bytes: int = SHARD_BYTES) -> dict[str, list[Tensor]]:
    """The tensors of each file."""
    shards: list[list[Tensor]] = []
    room = 0
    for tensor in tensors(config):
        if tensor.size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(tensor)
        room -= tensor.size
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": shard for i, shard in enumerate(shards, 1)}


def header(shard: list[Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in shard:
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.size]}
        end += tensor.size
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


class Rings:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.rings: dict[Values, NDArray[Any]] = {}

    def pieces(self, tensor: Tensor) -> Iterator[memoryview]:
        if tensor.values not in self.rings:
            self.rings[tensor.values] = tensor.values.draw(self.rng)
        start, left = int(self.rng.integers(RING)), math.prod(tensor.shape)
        while left:
            piece = self.rings[tensor.values][start : start + left]
            yield piece.data
            start, left = 0, left - len(piece)


def write(config: dict[str, Any], out: Path, shard_bytes: int = SHARD_BYTES) -> None:
    shards = plan(config, shard_bytes)
    out.mkdir(parents=True, exist_ok=True)
    rings = Rings()
    for name, shard in shards.items():
        with (out / name).open("wb") as file:
            file.write(header(shard))
            for tensor in shard:
                file.writelines(rings.pieces(tensor))
    index = {
        "metadata": {"total_size": sum(tensor.size for shard in shards.values() for tensor in shard)},
        "weight_map": {tensor.name: name for name, shard in shards.items() for tensor in shard},
    }
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (out / "config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a gpt-oss checkpoint of random weights.")
    parser.add_argument("config_folder", type=Path, help="holds a config.json of gpt-oss")
    parser.add_argument("out", type=Path, help="the folder to write")
    arguments = parser.parse_args()
    try:
        write(json.loads((arguments.config_folder / "config.json").read_bytes()), arguments.out)
    except KeyError as key:
        raise SystemExit(f"error: config.json has no {key}") from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()

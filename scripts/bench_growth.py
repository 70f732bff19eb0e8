"""Prints how time and memory grow with ten times the input. Usage: bench_growth.py CHAT_MODEL_FOLDER"""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).resolve().parents[1] / "build/bin/nybble"
SENTENCE = "The quick brown fox jumps over 13 lazy dogs. "


def chat(count: int, content: str) -> dict[str, Any]:
    return {"messages": [{"role": ["user", "assistant"][i % 2], "content": content} for i in range(count)]}


def schema(count: int) -> dict[str, Any]:
    fields = {f"field_{i}": {"type": ["string", "integer", "boolean"][i % 3]} for i in range(count)}
    whole = {"type": "object", "properties": fields, "required": list(fields)}
    return {"prompt": "a", "max_tokens": 1, "structured_outputs": {"json": whole}}


REQUESTS: list[tuple[str, int, str, Callable[[int], dict[str, Any]]]] = [
    ("sentences of a prompt, tokenized", 1000, "/tokenize", lambda count: chat(1, SENTENCE * count)),
    ("bytes of one word, tokenized", 40_000, "/tokenize", lambda count: chat(1, "ab" * (count // 2))),
    ("messages, rendered and tokenized", 1000, "/tokenize", lambda count: chat(count, SENTENCE)),
    ("tokens of a prompt, computed", 800, "/v1/completions", lambda count: {"prompt": [9] * count, "max_tokens": 1}),
    ("properties of a schema, compiled", 1000, "/v1/completions", schema),
]


def measure_request(model: str, route: str, warm_up: dict[str, Any], body: dict[str, Any]) -> tuple[float, int]:
    """The least seconds of three, and the bytes that the peak of resident memory rose by."""
    command = [
        str(PROGRAM),
        "serve",
        model,
        "-q",
        "int8",
        "--device",
        "cpu",
        "--port",
        "0",
        "--no-enable-prefix-caching",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        url = next(line.split()[-1] for line in server.stderr if "listening on" in line) + route

        def seconds(fields: dict[str, Any]) -> float:
            data, start = json.dumps(fields).encode(), time.perf_counter()
            urllib.request.urlopen(url, data).read()
            return time.perf_counter() - start

        def peak() -> int:
            return 1024 * int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0])

        seconds(warm_up)
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # the peak starts anew
        before = peak()
        result = min(seconds(body) for _ in range(3)), peak() - before
        server.terminate()
        return result


def measure_tensors(count: int) -> tuple[float, int]:
    """Of `explain` on a mixture of experts with about so many small tensors."""
    experts, width = 128, 32
    layers = count // (3 * experts)
    shapes: dict[str, list[int]] = {"model.embed_tokens": [width, width], "model.norm": [width]}
    for layer in range(layers):
        own = {f"self_attn.{part}_proj": [width, width] for part in "qkvo"} | {"mlp.gate": [experts, width]}
        for name in ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]:
            own[name] = [width]
        own |= {
            f"mlp.experts.{i}.{part}_proj": [width, width] for i in range(experts) for part in ["gate", "up", "down"]
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape[0] * (shape[1:] or [1])[0]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    config = dict.fromkeys(["hidden_size", "head_dim", "vocab_size", "moe_intermediate_size"], width)
    config |= {"num_hidden_layers": layers, "num_attention_heads": 1, "num_experts": experts, "num_experts_per_tok": 2}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(
            json.dumps(config | {"model_type": "qwen3_moe", "tie_word_embeddings": True})
        )
        text, weights = json.dumps(header).encode(), Path(folder, "model.safetensors")
        weights.write_bytes(struct.pack("<Q", len(text)) + text)
        os.truncate(weights, 8 + len(text) + end)
        began = time.perf_counter()
        command = ["/usr/bin/time", "--format=%M", str(PROGRAM), "explain", folder, "--device", "cpu"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return time.perf_counter() - began, 1024 * int(done.stderr.split()[-1])


def report(name: str, count: int, results: list[tuple[float, int]]) -> None:
    (seconds, size), (more_seconds, more_size) = results
    times, sizes = f"{1e3 * seconds:,.0f}; {1e3 * more_seconds:,.0f}", f"{size / 1e6:,.1f}; {more_size / 1e6:,.1f}"
    print(f"| {count:,} {name} | {times} | {sizes} |", flush=True)


if __name__ == "__main__":
    for name, count, route, body in REQUESTS:
        report(name, count, [measure_request(sys.argv[1], route, body(2), body(n)) for n in [count, 10 * count]])
    report("tensors, read and planned", 20_000, [min(map(measure_tensors, [n] * 3)) for n in [20_000, 200_000]])

"""Prints the longest gap that a hard request causes in another client's stream, beside an ordinary request's.

Usage: bench_isolation.py CHAT_MODEL_FOLDER
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = Path(os.environ.get("NYBBLE_BUILD", ROOT / "build")) / "bin/nybble"
RUNS = 5
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

Body = dict[str, Any]


@contextmanager
def serve(*arguments: str) -> Iterator[str]:
    command = [str(PROGRAM), "serve", *arguments, "--device", "cpu", "--threads", "1", "--port", "0"]
    with subprocess.Popen([*command, "--no-enable-prefix-caching"], stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            yield next(line.split()[-1] for line in server.stderr if "listening on" in line)
        finally:
            server.kill()


def post(url: str, data: bytes) -> None:
    """Reads the reply, or the refusal, and drops it."""
    try:
        with urllib.request.urlopen(url, data) as response:
            while response.read(1 << 20):
                pass
    except urllib.error.HTTPError as error:
        error.close()


def longest_gap(url: str, route: str, body: Body, copies: int) -> float:
    """In a stream that runs as long as the requests do. Other processes send them, to keep clear of the GIL."""
    stream = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    senders = [
        multiprocessing.Process(target=post, args=(url + route, json.dumps(body).encode())) for _ in range(copies)
    ]
    with urllib.request.urlopen(url + COMPLETIONS, json.dumps(stream).encode()) as events:
        events.readline()
        for sender in senders:
            sender.start()
        longest, last = 0.0, time.perf_counter()
        while any(sender.is_alive() for sender in senders) and events.readline():
            now = time.perf_counter()
            longest, last = max(longest, now - last), now
    for sender in senders:
        sender.join()
    return longest


def compare(name: str, url: str, route: str, ordinary: Body, hard: Body, copies: int = 1) -> None:
    plain, worst = (
        statistics.median(longest_gap(url, route, body, copies) for _ in range(RUNS))
        for body in (ordinary, ordinary | hard)
    )
    print(f"{name:48} {1e3 * plain:8.1f} ms {1e3 * worst:8.1f} ms {worst / plain:6.2f} times", flush=True)


def slow_schema() -> Body:
    strings = [{"type": "string", "pattern": "^.*e.{7}$", "maxLength": 99 + j} for j in range(12)]
    return {
        "anyOf": [{"type": "array", "minItems": 1, "maxItems": 9 + i, "items": {"anyOf": strings}} for i in range(100)]
    }


def main() -> None:
    print(f"{'The longest gap, as the median of ' + str(RUNS):48} {'ordinary':>11} {'hard':>11}")
    with serve(sys.argv[1]) as url:
        prompt = {"prompt": "Name some colours.", "max_tokens": 6, "temperature": 0}
        compare(
            "A schema with 1,200 patterns", url, COMPLETIONS, prompt, {"structured_outputs": {"json": slow_schema()}}
        )
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        tool = {"type": "function", "function": {"name": "f", **{f"p{i}": 0 for i in range(80_000)}}}
        compare("A function with 80,000 keys, twice", url, CHAT, chat, {"tools": [tool], "tool_choice": "none"}, 2)
    small = str(ROOT / "tests/checkpoints/qwen2-awq-gemm")
    with serve(small, "--hf-overrides", '{"max_position_embeddings": 32768}') as url:
        prompt = {"prompt": [9] * 400, "max_tokens": 1}
        compare(
            "prompt_logprobs of 400 tokens, for 100 choices",
            url,
            COMPLETIONS,
            prompt,
            {"n": 100, "prompt_logprobs": 20},
        )
        prompt = {"prompt": [9] * 14_000, "max_tokens": 4, "ignore_eos": True, "stream": True}
        compare("prompt_logprobs of 14,000 tokens, streamed", url, COMPLETIONS, prompt, {"prompt_logprobs": 20})


if __name__ == "__main__":
    main()

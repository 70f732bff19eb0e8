"""Serves the same chats of several turns from one CPU replica and from several, each with one thread.

Usage: scripts/bench_replicas.py PROGRAM MODEL [--replicas 2] [SERVE_FLAG...]

It prints the output tokens a second and the share of prompt tokens that came from the prefix cache. The processor
seconds of each process show whether the replicas were evenly busy, and what the front cost. Those of all others, this
client among them, show whether the run was disturbed.
"""

import argparse
import json
import os
import random
import re
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WORDS = "tide harbour moon sail rope anchor storm gull chart wave north lamp keel deck salt wind".split()  # noqa: SIM905


def words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(WORDS, k=count))


def chat(url: str, seed: int, options: argparse.Namespace) -> list[tuple[int, int, int]]:
    """The prompt, cached and output tokens of each turn. All chats have one system prompt."""
    draw, counts = random.Random(seed), []
    messages = [{"role": "system", "content": words(random.Random(-1), 200)}]
    for _ in range(options.turns):
        messages.append({"role": "user", "content": words(draw, draw.randrange(10, 60))})
        body = {"messages": messages, "max_tokens": draw.randrange(32, 96), "temperature": 0, "ignore_eos": True}
        with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
            reply = json.load(response)
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        usage = reply["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts.append((usage["prompt_tokens"], cached, usage["completion_tokens"]))
    return counts


def processor_seconds(pid: int) -> list[float]:
    """Of a server's process, and then of its replicas."""
    pids = [str(pid), *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    fields = [Path(f"/proc/{own}/stat").read_text().rpartition(")")[2].split() for own in pids]
    return [(int(own[11]) + int(own[12])) / os.sysconf("SC_CLK_TCK") for own in fields]


def busy_seconds() -> float:
    """Of the whole machine, with those that its host has taken."""
    user, nice, system, _, _, interrupts, soft, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + interrupts + soft + stolen) / os.sysconf("SC_CLK_TCK")


def measure(replicas: int, options: argparse.Namespace, flags: list[str]) -> dict[str, object]:
    command = [options.program, "serve", options.model, *flags, "--device", "cpu", "--port", "0"]
    command += ["-dp", str(replicas), "--threads", str(replicas), "--disable-uvicorn-access-log"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"listening on (\S+)", log)):
                if not server.stderr or not (line := server.stderr.readline()):
                    raise SystemExit(log)
                log += line
            before, busy, start = processor_seconds(server.pid), busy_seconds(), time.perf_counter()
            with ThreadPoolExecutor(options.concurrency) as pool:
                chats = list(pool.map(lambda seed: chat(found[1], seed, options), range(options.chats)))
            seconds, after = time.perf_counter() - start, processor_seconds(server.pid)
            others = busy_seconds() - busy - sum(after) + sum(before)
        finally:
            server.terminate()
    prompt, cached, output = (sum(turn[kind] for turns in chats for turn in turns) for kind in range(3))
    return {
        "replicas": replicas,
        "output_tokens_per_s": round(output / seconds, 1),
        "cached_share": round(cached / prompt, 4),
        "seconds": round(seconds, 2),
        "processor_seconds": [round(now - then, 2) for now, then in zip(after, before, strict=True)],
        "others_processor_seconds": round(others, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("program")
    parser.add_argument("model")
    for flag, default in [("replicas", 2), ("chats", 64), ("turns", 4), ("concurrency", 32)]:
        parser.add_argument(f"--{flag}", type=int, default=default)
    options, flags = parser.parse_known_args()
    for replicas in [1, options.replicas]:
        print(json.dumps(measure(replicas, options, flags)), flush=True)


if __name__ == "__main__":
    main()

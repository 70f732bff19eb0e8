"""Times a server as `nybble bench` times the engine: a warm-up, then random token-id prompts that start together."""

import argparse
import asyncio
import json
import random
import time


async def stream(port: int, body: bytes) -> int:
    """The tokens of one streamed completion, by the server's own count."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    events = (await reader.read()).split(b"\n\n")
    writer.close()
    if events[-2:] != [b"data: [DONE]", b""] or b'"usage"' not in events[-3]:
        raise SystemExit(f"a request failed: {b' '.join(events[-3:])!r}")
    return int(json.loads(events[-3].removeprefix(b"data: "))["usage"]["completion_tokens"])


async def tokens_a_second(options: argparse.Namespace) -> float:
    request = {"max_tokens": options.output_len, "temperature": 1, "ignore_eos": True, "stream": True}
    request |= {"stream_options": {"include_usage": True}}
    prompts = [random.choices(range(options.ids), k=options.input_len) for _ in range(options.concurrency)]
    bodies = [json.dumps(request | {"prompt": prompt}).encode() for prompt in prompts]
    start = time.perf_counter()
    counts = await asyncio.gather(*(stream(options.port, body) for body in bodies))
    return sum(counts) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in [("port", 8000), ("input-len", 128), ("output-len", 128), ("concurrency", 256)]:
        parser.add_argument(f"--{flag}", type=int, default=default)
    # `nybble bench` draws from the whole vocabulary, and a model with experts runs slower on fewer ids.
    parser.add_argument("--ids", type=int, default=128, help="prompts draw from so many; give the vocabulary's size")
    options = parser.parse_args()
    asyncio.run(tokens_a_second(options))
    print(json.dumps({"output_tokens_per_s": asyncio.run(tokens_a_second(options))}))


if __name__ == "__main__":
    main()

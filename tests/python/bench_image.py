"""Time to the first token after one picture of 1,024 x 1,024, in nybble and in transformers.

    build/venv/bin/python tests/python/bench_image.py HuggingFaceTB/SmolVLM-256M-Instruct --threads 1
    build/venv/bin/python tests/python/bench_image.py QWEN_CONFIG_FOLDER --dummy --device cuda

Both start from a JPEG file, which is new in each round, and the best round counts. transformers runs in fp32 on a CPU
and in bf16 on a GPU. With --dummy, the folder needs only the config.json of a Qwen3.5 or a Qwen3-VL.
"""

import argparse
import io
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from media_files import image_part, picture, saved
from PIL import Image
from program import ROOT, Nybble
from serving import Server
from tiny_towers import QWEN, TEMPLATE, tokenizer

QUESTION = "What is this?"
QWEN_PROCESSOR = {
    "patch_size": 16,
    "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def report(name: str, files: list[bytes], answer: Callable[[bytes], int], cpu_seconds: Callable[[], float]) -> None:
    rounds = []
    for file in files:
        start, cpu_start = time.perf_counter(), cpu_seconds()
        tokens = answer(file)
        rounds.append((time.perf_counter() - start, cpu_seconds() - cpu_start))
    wall, cpu = map(min, zip(*rounds, strict=True))
    print(f"{name:14}{tokens} prompt tokens, {wall:.3f} s, {cpu:.2f} s of CPU time", flush=True)


def time_nybble(options: argparse.Namespace, model: str, files: list[bytes]) -> None:
    flags = ["--device", options.device, "--threads", options.threads, "--max-model-len", 4096, "--max-num-seqs", 8]
    flags += ["--load-format", "dummy"] * options.dummy + options.flags.split()
    with Server(Nybble(options.program), model, *flags) as server:

        def answer(file: bytes) -> int:
            messages = [{"role": "user", "content": [image_part(file), {"type": "text", "text": QUESTION}]}]
            reply = server.json("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
            return int(reply["usage"]["prompt_tokens"])

        def cpu_seconds() -> float:
            fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
            return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

        report("nybble", files, answer, cpu_seconds)


def qwen_inputs(config: Any, image: Image.Image) -> dict[str, Any]:
    """With the library's fastest processor, and as many tokens of text as nybble's prompt has."""
    inputs = dict(transformers.Qwen2VLImageProcessor(**QWEN_PROCESSOR)(image, return_tensors="pt"))
    count = int(inputs["image_grid_thw"].prod()) // 4
    ids = torch.tensor([[5] * 7 + [config.image_token_id] * count + [5] * (len(QUESTION) + 13)])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).int()}


def time_transformers(options: argparse.Namespace, files: list[bytes]) -> None:
    torch.set_num_threads(options.threads)
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    kind = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.from_pretrained(options.model)
    with torch.device(options.device):
        model = (
            kind.from_config(config, dtype=dtype) if options.dummy else kind.from_pretrained(options.model, dtype=dtype)
        )
    processor = None if options.dummy else transformers.AutoProcessor.from_pretrained(options.model)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]

    def answer(file: bytes) -> int:
        image = Image.open(io.BytesIO(file))
        if processor is None:
            inputs = qwen_inputs(config, image)
        else:
            text = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(text=text, images=[image], return_tensors="pt")
        with torch.inference_mode():
            output = model.eval()(**{key: value.to(options.device) for key, value in inputs.items()}, logits_to_keep=1)
        output.logits.argmax().item()
        return int(inputs["input_ids"].shape[1])

    report("transformers", files, answer, time.process_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--dummy", action="store_true", help="random weights")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--program", default=ROOT / "build/bin/nybble")
    parser.add_argument("--flags", default="", help="more flags for nybble serve")
    options = parser.parse_args()
    files = [saved(picture(1024, 1024, seed), "JPEG") for seed in range(options.rounds)]
    with tempfile.TemporaryDirectory() as name:
        if options.dummy:
            shutil.copy(Path(options.model) / "config.json", name)
            tokenizer().save(f"{name}/tokenizer.json")
            Path(name, "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", QWEN["written"], 1))
            Path(name, "preprocessor_config.json").write_text(json.dumps(QWEN_PROCESSOR))
        time_nybble(options, name if options.dummy else options.model, files)
    time_transformers(options, files)


if __name__ == "__main__":
    main()

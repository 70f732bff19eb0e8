"""What vLLM's scripts use around `LLM`: its flags for argparse, and the progress bar."""

import argparse
import functools
import io
import os
import pty
import re
import sys

import pytest
from nybble import LLM, EngineArgs, SamplingParams
from nybble.utils.argparse_utils import FlexibleArgumentParser
from program import CHECKPOINTS
from tqdm import tqdm

SMALL = str(CHECKPOINTS / "qwen2-awq-gemm")


@pytest.fixture
def parser():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=SMALL)
    parser.add_argument("--max-tokens", type=int)
    return parser


def reply_of(llm):
    return llm.generate([1, 2], SamplingParams(max_tokens=None, ignore_eos=True))[0].outputs[0].token_ids


def test_all_that_is_parsed_goes_to_the_engine(parser):
    line = "--max_tokens 3 --device=cpu -tp 1 --enforce-eager --trust_remote_code --no-enable-prefix-caching --hf-token"
    args = parser.parse_args([*line.split(), "--hf_overrides.max_position_embeddings", "20"])
    expected = reply_of(LLM(SMALL, device="cpu", max_model_len=20))
    assert reply_of(LLM.from_engine_args(EngineArgs.from_cli_args(args))) == expected
    assert vars(args).pop("max_tokens") == 3
    assert reply_of(LLM(**vars(args))) == expected


@pytest.mark.parametrize("line, words", [("--grpc", "cannot honour --grpc"), ("--max-model-len lots", "takes a size")])
def test_the_engine_checks_the_values(parser, line, words):
    with pytest.raises(ValueError, match=words):
        LLM.from_engine_args(EngineArgs.from_cli_args(parser.parse_args(line.split())))


def test_a_script_keeps_its_own_flags(parser):
    parser.add_argument("--port", type=int)
    parser.add_argument("--chat-template", type=len)
    parser.add_argument("--my_flag")
    parser.add_argument("rest", nargs="*")
    args = parser.parse_args(["--port", "1", "--chat_template", "abc", "--my_flag=a_b", "--", "--c_d"])
    assert (args.port, args.chat_template, args.my_flag, args.rest) == (1, 3, "a_b", ["--c_d"])
    assert "port" not in vars(EngineArgs.from_cli_args(args))

    plain = argparse.ArgumentParser()
    plain.add_argument("-n", "--seed", type=float)
    assert EngineArgs.add_cli_args(plain).parse_args(["--seed", "0.5"]).seed == 0.5
    assert "--max-model-len" in plain.format_help() and "--enforce-eager" not in plain.format_help()


def test_the_bar_counts_replies_as_they_end(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    llm = LLM(SMALL, device="cpu", threads=1, max_model_len=1 << 20, kv_cache_memory_bytes=1 << 30)

    class Impatient(tqdm):
        def update(self, n):
            super().update(n)
            if self.n == 2:
                raise KeyboardInterrupt

    lengths = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (None, 2, 2)]
    shown = io.StringIO()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1]] * 3, lengths, use_tqdm=functools.partial(Impatient, file=shown))
    assert re.search(r"2/3 .* tokens/s\]\n", shown.getvalue())

    screen, line = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as reader, os.fdopen(line, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        llm.generate([[1]] * 3, lengths[1], use_tqdm=False)
        llm.generate([[1]] * 2, lengths[1])
        drawn = reader.readline().decode()
    assert re.search(r"\rPrompts \[#{20}\] 2/2, \d+ s, [\d.]+ tokens/s", drawn) and "/3" not in drawn

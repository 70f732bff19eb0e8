"""The streaming API, beside the whole replies of `LLM`."""

import asyncio
import math
import subprocess
import sys
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest
from nybble import LLM, AsyncEngineArgs, AsyncLLM, RequestOutputKind, SamplingParams
from program import ROOT
from reciters import reciter
from safetensors.numpy import load_file, save_file

ENDLESS = SamplingParams(temperature=0, max_tokens=None)
SHORT = SamplingParams(temperature=0, max_tokens=3)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """After <go> it never stops, after "!" its logits are NaN, and after anything else it draws random bytes."""
    folder = reciter(
        tmp_path_factory.mktemp("m"), ["<go>", "On ", "and\u2028on ", "On "], "{{ messages[0].content }}<go>", ["<go>"]
    )
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = np.float32(math.nan)
    save_file(tensors, folder / "model.safetensors")
    return {"model": folder, "device": "cpu", "threads": 1, "hf_overrides": {"max_position_embeddings": 1 << 20}}


@pytest.fixture
def engine(options):
    """With room for one sequence, so that a request that is left running would hold up the next."""
    return AsyncLLM.from_engine_args(AsyncEngineArgs(**options, max_num_seqs=1))


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def outputs_of(stream):
    return [output async for output in stream]


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_streams_add_up_to_the_whole_replies(options, kind):
    common = SamplingParams(n=2, logprobs=1, prompt_logprobs=0, logit_bias={0: -100}, stop="z", output_kind=kind)
    requests = [("abc"[: 1 + seed % 3], replace(common, seed=seed, max_tokens=1 + 3 * seed)) for seed in range(40)]
    requests.append(("<go>", replace(common, seed=0, max_tokens=20)))
    engine = AsyncLLM(**options, max_model_len=256)

    async def all_at_once():
        return await asyncio.gather(*(outputs_of(engine.generate(*request, "id")) for request in requests))

    for stream, whole in zip(
        run(all_at_once()), LLM(**options, max_model_len=256).generate(*zip(*requests, strict=True)), strict=True
    ):
        assert [output.finished for output in stream] == [False] * (len(stream) - 1) + [True]
        assert replace(stream[-1], outputs=[]) == replace(whole, request_id="id", outputs=[])
        assert kind != RequestOutputKind.FINAL_ONLY or len(stream) == 1
        for expected in whole.outputs:
            parts = [own for output in stream for own in output.outputs if own.index == expected.index]
            parts = parts if kind == RequestOutputKind.DELTA else parts[-1:]
            joined = {name: sum((getattr(own, name) for own in parts), []) for name in ("token_ids", "logprobs")}
            joined |= {"text": "".join(own.text for own in parts)}
            assert replace(parts[-1], **joined) == replace(
                expected, cumulative_logprob=pytest.approx(expected.cumulative_logprob)
            )


def test_every_way_to_leave_frees_the_engine(engine):
    async def scenario():
        async with aclosing(engine.generate("<go>", ENDLESS)) as stream:
            first, second = await anext(stream), await anext(stream)
        assert 0 < len(first.outputs[0].token_ids) < len(second.outputs[0].token_ids) and not second.finished

        for pause in (0, 0.05):  # while its prompt is read, and while it runs
            task = asyncio.create_task(outputs_of(engine.generate("<go>", ENDLESS)))
            await asyncio.sleep(pause)
            task.cancel()

        async for output in engine.generate("<go>", ENDLESS, "mine"):
            await engine.abort("mine")
            last = output
        assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")

    run(scenario())
    # Another event loop may follow.
    assert run(outputs_of(engine.generate("<go>", SHORT)))[-1].outputs[0].text == "On and\u2028on On "


def test_errors_and_shutdown(engine):
    async def scenario():
        with pytest.raises(ValueError, match="top_p must be"):
            await outputs_of(engine.generate("<go>", SamplingParams(top_p=2)))
        with pytest.raises(RuntimeError, match="not finite"):
            await outputs_of(engine.generate("!", SHORT))
        async for output in engine.generate("<go>", ENDLESS):
            engine.shutdown()
            last = output
        assert last.outputs[0].finish_reason == "abort"
        with pytest.raises(RuntimeError, match="shut down"):
            await outputs_of(engine.generate("<go>", SHORT))

    run(scenario())


def test_the_example(options):
    command = [sys.executable, ROOT / "examples/stream.py", "Why?", "--model", options["model"], "--max_model_len", "8"]
    assert subprocess.check_output([*command, "--device", "cpu"], text=True, timeout=60) == "On and\u2028on On \n"

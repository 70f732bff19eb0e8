"""vLLM's offline API."""

import itertools
import json
import os
import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from numbers import Integral
from typing import Any, Self

from nybble import _native
from nybble._media import with_inline_images
from nybble._progress import UseTqdm, open_bar
from nybble._requests import Conversation, Prompt, open_engine, prompt_fields, to_json
from nybble.engine_args import EngineArgs
from nybble.outputs import CompletionOutput, RequestOutput, read_output
from nybble.sampling_params import SamplingParams
from nybble.tokenizer import Tokenizer

Sampling = SamplingParams | Sequence[SamplingParams] | None

_SCAN_SECONDS = 0.1


def _as_they_end(replies: list[_native.Reply]) -> Iterator[list[int]]:
    """Yields the places of those that have ended since the last time, and often none."""
    pending = deque(range(len(replies)))
    next_scan = time.monotonic() + _SCAN_SECONDS
    while pending:
        ended = [pending.popleft()] if replies[pending[0]].wait_briefly() else []
        # Later ones overtake a long reply. Looking at them all each time would take quadratic time.
        if time.monotonic() >= next_scan:
            overtaken = {index for index in pending if replies[index].has_ended()}
            pending = deque(index for index in pending if index not in overtaken)
            ended += sorted(overtaken)
            next_scan = time.monotonic() + _SCAN_SECONDS
        yield ended


class LLM:
    """A loaded model. Any thread may use it, and their requests then share its steps.

    The keyword arguments are the flags of `nybble serve`, such as `quantization="int8"` or `max_model_len=4096`.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **options: Any) -> None:
        self._engine = open_engine(model, options | {"seed": seed})
        self._request_ids = itertools.count()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Sampling = None, *, use_tqdm: UseTqdm = True
    ) -> list[RequestOutput]:
        """Continues the prompts, all in one batch. `use_tqdm` shows a bar on a terminal, or is a class like tqdm."""
        batch: Any = prompts
        if isinstance(batch, str | Mapping) or (len(batch) > 0 and isinstance(batch[0], Integral)):
            batch = [batch]
        return self._run([prompt_fields(prompt) for prompt in batch], sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        use_tqdm: UseTqdm = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several. As in vLLM, reasoning and tool calls stay in the text."""
        shared = {
            "template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        batch = [messages] if messages and isinstance(messages[0], Mapping) else messages
        chats = [[with_inline_images(one) for one in own] if isinstance(own, list | tuple) else own for own in batch]
        return self._run([shared | {"messages": own} for own in chats], sampling_params, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json, which apply where a call gives none."""
        return SamplingParams(**json.loads(self._engine.default_sampling()))

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._engine)

    def reset_prefix_cache(self) -> bool:
        self._engine.reset_prefix_cache()
        return True

    def _run(self, requests: list[dict[str, Any]], sampling: Sampling, use_tqdm: UseTqdm) -> list[RequestOutput]:
        if sampling is None:
            sampling = self.get_default_sampling_params()
        if isinstance(sampling, SamplingParams):
            sampling = [sampling] * len(requests)
        if len(sampling) != len(requests):
            raise ValueError(f"there are {len(requests)} prompts, but {len(sampling)} sampling parameters")
        request_ids = [str(next(self._request_ids)) for _ in requests]
        replies: list[_native.Reply] = []
        results: dict[int, RequestOutput] = {}
        bar, start, tokens = open_bar(use_tqdm, len(requests)), time.monotonic(), 0
        try:
            for request, params in zip(requests, sampling, strict=True):
                replies.append(self._engine.start(to_json(asdict(params) | request), 0))
            for ended in _as_they_end(replies):
                for index in ended:
                    results[index] = self._finish(request_ids[index], requests[index], sampling[index], replies[index])
                    tokens += sum(len(output.token_ids) for output in results[index].outputs)
                if bar is not None:
                    bar.set_postfix_str(f"{tokens / (time.monotonic() - start):.1f} tokens/s", refresh=False)
                    bar.update(len(ended))
        finally:
            for index, reply in enumerate(replies):
                if index not in results:
                    reply.cancel()
            if bar is not None:
                bar.close()
        return [results[index] for index in range(len(requests))]

    @staticmethod
    def _finish(
        request_id: str, request: dict[str, Any], params: SamplingParams, reply: _native.Reply
    ) -> RequestOutput:
        try:
            return read_output(request_id, json.loads(reply.wait()), params.detokenize)
        except _native.RequestFailed as error:  # the rest of the batch is not lost with it
            warnings.warn(f"request {request_id} failed: {error}", RuntimeWarning, stacklevel=4)
            ending: dict[str, Any] = {"finish_reason": "error", "stop_reason": str(error)}
            outputs = [CompletionOutput(index, "", [], **ending) for index in range(params.n)]
            prompt = request.get("prompt")
            return RequestOutput(request_id, prompt if isinstance(prompt, str) else None, None, None, outputs)

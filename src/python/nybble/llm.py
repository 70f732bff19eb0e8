"""vLLM's offline API."""

import itertools
import json
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from numbers import Integral
from typing import Any, Self, TypeVar

from nybble import _native
from nybble._adapters import adapters_of
from nybble._media import with_inline_images
from nybble._progress import UseTqdm, open_bar
from nybble._requests import Conversation, Prompt, open_engine, prompt_fields, to_json
from nybble.engine_args import EngineArgs
from nybble.lora.request import LoRARequest
from nybble.outputs import CompletionOutput, RequestOutput, read_output
from nybble.pooling import EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput, read_pooled
from nybble.sampling_params import SamplingParams
from nybble.tokenizer import Tokenizer

Sampling = SamplingParams | Sequence[SamplingParams] | None
Pooling = PoolingParams | Sequence[PoolingParams] | None
Lora = LoRARequest | Sequence[LoRARequest | None] | None
Item = TypeVar("Item")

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


def _batch_of(prompts: Any) -> Sequence[Prompt]:
    is_one = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
    return [prompts] if is_one else list(prompts)


def _for_each(count: int, given: Item | Sequence[Item], what: str) -> Sequence[Item]:
    """One for all prompts, or one for each."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"there are {count} prompts, but {len(given)} {what}")
    return given


def _run_batch(
    count: int,
    start: Callable[[int], _native.Reply],
    finish: Callable[[int, _native.Reply], tuple[Item, int]],
    use_tqdm: UseTqdm,
) -> list[Item]:
    """`finish` gives a result and the tokens that the bar counts for it. Any failure ends the whole batch."""
    replies: list[_native.Reply] = []
    results: dict[int, Item] = {}
    bar, began, tokens = open_bar(use_tqdm, count), time.monotonic(), 0
    try:
        for index in range(count):
            replies.append(start(index))
        for ended in _as_they_end(replies):
            for index in ended:
                results[index], more = finish(index, replies[index])
                tokens += more
            if bar is not None:
                bar.set_postfix_str(f"{tokens / (time.monotonic() - began):.1f} tokens/s", refresh=False)
                bar.update(len(ended))
    finally:
        for index, reply in enumerate(replies):
            if index not in results:
                reply.cancel()
        if bar is not None:
            bar.close()
    return [results[index] for index in range(count)]


class LLM:
    """A loaded model. Any thread may use it, and their requests then share its steps.

    The keyword arguments are the flags of `nybble serve`, such as `quantization="int8"` or `max_model_len=4096`.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **options: Any) -> None:
        self._engine = open_engine(model, options | {"seed": seed})
        self._adapters = adapters_of(self._engine)
        self._request_ids = itertools.count()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Sampling = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Lora = None,
    ) -> list[RequestOutput]:
        """Continues the prompts, all in one batch. `use_tqdm` shows a bar on a terminal, or is a class like tqdm."""
        return self._run(
            [prompt_fields(prompt) for prompt in _batch_of(prompts)], sampling_params, lora_request, use_tqdm
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        use_tqdm: UseTqdm = True,
        lora_request: Lora = None,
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
        return self._run([shared | {"messages": own} for own in chats], sampling_params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: Pooling = None,
        lora_request: Lora = None,
    ) -> list[EmbeddingRequestOutput]:
        """An embedding for each prompt, from a model that pools."""
        requests = [prompt_fields(prompt) for prompt in _batch_of(prompts)]
        for request in requests:
            if request.get("multi_modal_data"):
                raise ValueError("embed takes text or token ids, and no multi_modal_data")
            request |= {"input": [request.pop("prompt")], "truncate_prompt_tokens": truncate_prompt_tokens}
        return self._pool(self._engine.start_embedding, requests, pooling_params, lora_request, use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: Pooling = None,
        lora_request: Lora = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each document for one query, or for its own. An embedding model gives their cosine."""
        left, right = ([texts] if isinstance(texts, str) else list(texts) for texts in (queries, documents))
        if len(left) not in (1, len(right)):
            raise ValueError(f"there are {len(right)} documents, so there must be one query or as many")
        pairs = zip(itertools.cycle(left), right, strict=False)
        shared = {"truncate_prompt_tokens": truncate_prompt_tokens}
        requests = [shared | {"queries": [query], "documents": [document]} for query, document in pairs]
        return self._pool(self._engine.start_score, requests, pooling_params, lora_request, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json, which apply where a call gives none."""
        return SamplingParams(**json.loads(self._engine.default_sampling()))

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._engine)

    def reset_prefix_cache(self) -> bool:
        self._engine.reset_prefix_cache()
        return True

    def _adapters_for(self, count: int, lora: Lora) -> list[_native.Adapter | None]:
        wanted: Sequence[LoRARequest | None] = _for_each(count, lora, "LoRA requests")
        read = {request: self._adapters(request) for request in dict.fromkeys(wanted)}
        return [read[request] for request in wanted]

    def _run(
        self, requests: list[dict[str, Any]], sampling: Sampling, lora: Lora, use_tqdm: UseTqdm
    ) -> list[RequestOutput]:
        given = self.get_default_sampling_params() if sampling is None else sampling
        params: Sequence[SamplingParams] = _for_each(len(requests), given, "sampling parameters")
        adapters = self._adapters_for(len(requests), lora)
        request_ids = [str(next(self._request_ids)) for _ in requests]

        def start(index: int) -> _native.Reply:
            return self._engine.start(to_json(asdict(params[index]) | requests[index]), 0, adapters[index])

        def finish(index: int, reply: _native.Reply) -> tuple[RequestOutput, int]:
            result = self._finish(request_ids[index], requests[index], params[index], reply)
            return result, sum(len(output.token_ids) for output in result.outputs)

        return _run_batch(len(requests), start, finish, use_tqdm)

    def _pool(
        self,
        begin: Callable[[str, int, _native.Adapter | None], _native.Reply],
        requests: list[Any],
        pooling: Pooling,
        lora: Lora,
        use_tqdm: UseTqdm,
    ) -> list[Any]:
        given = PoolingParams() if pooling is None else pooling
        params: Sequence[PoolingParams] = _for_each(len(requests), given, "pooling parameters")
        adapters = self._adapters_for(len(requests), lora)
        request_ids = [str(next(self._request_ids)) for _ in requests]

        def start(index: int) -> _native.Reply:
            return begin(
                to_json(asdict(params[index]) | requests[index] | {"return_token_ids": True}), 0, adapters[index]
            )

        def finish(index: int, reply: _native.Reply) -> tuple[Any, int]:
            result = read_pooled(request_ids[index], json.loads(reply.wait()))
            return result, len(result.prompt_token_ids)

        return _run_batch(len(requests), start, finish, use_tqdm)

    @staticmethod
    def _finish(
        request_id: str, request: dict[str, Any], params: SamplingParams, reply: _native.Reply
    ) -> RequestOutput:
        try:
            return read_output(request_id, json.loads(reply.wait()), params.detokenize)
        except _native.RequestFailed as error:  # the rest of the batch is not lost with it
            warnings.warn(f"request {request_id} failed: {error}", RuntimeWarning, stacklevel=6)
            ending: dict[str, Any] = {"finish_reason": "error", "stop_reason": str(error)}
            outputs = [CompletionOutput(index, "", [], **ending) for index in range(params.n)]
            prompt = request.get("prompt")
            return RequestOutput(request_id, prompt if isinstance(prompt, str) else None, None, None, outputs)

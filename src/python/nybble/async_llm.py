"""vLLM's streaming API, for asyncio."""

import asyncio
import itertools
import json
import os
from collections.abc import AsyncGenerator, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from nybble import _native
from nybble._adapters import Adapters, adapters_of
from nybble._requests import Prompt, open_engine, prompt_fields, to_json
from nybble.engine_args import EngineArgs
from nybble.lora.request import LoRARequest
from nybble.outputs import CompletionOutput, RequestOutput, read_output
from nybble.sampling_params import RequestOutputKind, SamplingParams
from nybble.tokenizer import Tokenizer

_POLL_SECONDS = 0.1


@dataclass
class _Stream:
    """A request whose caller is still reading."""

    request_id: str
    started: asyncio.Future[_native.Reply]
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    is_aborted: bool = False

    def cancel(self) -> None:
        """Takes it out of the engine, even if a thread is still reading its prompt."""
        if not self.started.done():
            self.started.add_done_callback(lambda _: self.cancel())
        elif not self.started.cancelled() and self.started.exception() is None:
            self.started.result().cancel()


class _Transcript:
    """Joins a request's events, and gives the outputs that its `output_kind` asks for."""

    def __init__(self, request_id: str, params: SamplingParams) -> None:
        self._params = params
        self._whole = RequestOutput(request_id, None, None, None, [], finished=False)
        self._choices = [CompletionOutput(index, "", []) for index in range(params.n)]
        self._shown = [(0, 0)] * params.n  # the lengths of each choice's text and tokens
        self._changed: set[int] = set()

    def add(self, event: dict[str, Any]) -> None:
        part = read_output(self._whole.request_id, event, self._params.detokenize)
        if part.prompt_token_ids is not None:
            self._whole = part
        (more,) = part.outputs
        choice = self._choices[more.index]
        choice.text += more.text
        choice.token_ids += more.token_ids
        choice.finish_reason, choice.stop_reason = more.finish_reason, more.stop_reason
        if more.logprobs is not None:
            choice.logprobs = choice.logprobs or []
            choice.logprobs += more.logprobs
            choice.cumulative_logprob = (choice.cumulative_logprob or 0) + (more.cumulative_logprob or 0)
        self._changed.add(more.index)

    def abort(self) -> None:
        for choice in self._choices:
            if not choice.finished():
                choice.finish_reason = "abort"
                self._changed.add(choice.index)

    def take(self) -> RequestOutput | None:
        kind = self._params.output_kind
        finished = all(choice.finished() for choice in self._choices)
        if not self._changed or (kind == RequestOutputKind.FINAL_ONLY and not finished):
            return None
        outputs = []
        for index in sorted(self._changed) if kind == RequestOutputKind.DELTA else range(len(self._choices)):
            choice = self._choices[index]
            letters, tokens = self._shown[index] if kind == RequestOutputKind.DELTA else (0, 0)
            scores = None if choice.logprobs is None else choice.logprobs[tokens:]
            outputs.append(
                replace(choice, text=choice.text[letters:], token_ids=choice.token_ids[tokens:], logprobs=scores)
            )
            self._shown[index] = len(choice.text), len(choice.token_ids)
        self._changed.clear()
        return replace(self._whole, outputs=outputs, finished=finished)


class AsyncLLM:
    """A loaded model that streams. It takes the arguments of `LLM`, and serves one event loop at a time."""

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **options: Any) -> None:
        self._engine: _native.Engine | None = open_engine(model, options | {"seed": seed})
        self._adapters: Adapters = adapters_of(self._engine)
        self._numbers = itertools.count()
        self._streams: dict[int, _Stream] = {}
        self._watcher: asyncio.Task[None] | None = None

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as tokens come, several at once if the caller is slow. Closing it ends the request."""
        engine, number = self._require_engine(), next(self._numbers)
        body = to_json(asdict(sampling_params) | prompt_fields(prompt) | {"stream": True})
        adapters, loop = self._adapters, asyncio.get_running_loop()
        started = loop.run_in_executor(None, lambda: engine.start(body, number, adapters(lora_request)))
        stream = self._streams[number] = _Stream(str(number) if request_id is None else request_id, started)
        try:
            if self._watcher is None or self._watcher.done():
                self._watcher = asyncio.create_task(self._watch(engine))
            reply = await asyncio.shield(started)
            transcript = _Transcript(stream.request_id, sampling_params.clone())
            while True:
                await stream.has_news.wait()
                stream.has_news.clear()
                has_ended = reply.has_ended()
                # Not splitlines(), which also splits at characters that JSON leaves unescaped.
                for line in reply.read_events().split("\n")[:-1]:
                    transcript.add(json.loads(line))
                if stream.is_aborted:
                    transcript.abort()
                if output := transcript.take():
                    yield output
                    if output.finished:
                        return
                if has_ended:
                    reply.wait()  # raises the cause
        finally:
            del self._streams[number]
            stream.cancel()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends these requests, whose last output then has the `finish_reason` abort."""
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        self._abort([stream for stream in self._streams.values() if stream.request_id in ids])

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._require_engine())

    def shutdown(self) -> None:
        """Aborts all requests, and lets go of the model."""
        self._abort(self._streams.values())
        self._engine, self._adapters = None, lambda _: None

    def _require_engine(self) -> _native.Engine:
        if self._engine is None:
            raise RuntimeError("the engine has been shut down")
        return self._engine

    @staticmethod
    def _abort(streams: Iterable[_Stream]) -> None:
        for stream in streams:
            stream.is_aborted = True
            stream.cancel()
            stream.has_news.set()

    async def _watch(self, engine: _native.Engine) -> None:
        """One thread waits for all requests, however many there are."""
        while self._streams:
            for number in await asyncio.to_thread(engine.wait_for_news, _POLL_SECONDS):
                if stream := self._streams.get(number):
                    stream.has_news.set()

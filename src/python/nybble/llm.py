"""vLLM's offline API."""

import itertools
import json
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from numbers import Integral
from typing import Any, NotRequired, TypedDict

from nybble import _native
from nybble.outputs import CompletionOutput, RequestOutput, read_output
from nybble.sampling_params import SamplingParams


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


Prompt = str | list[int] | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]
Sampling = SamplingParams | Sequence[SamplingParams] | None


def _to_json(value: object) -> str:
    def plain(other: object) -> object:
        if hasattr(other, "tolist"):  # NumPy's and PyTorch's numbers and arrays
            return other.tolist()
        raise TypeError(f"a {type(other).__name__} cannot be part of a request")

    return json.dumps(value, default=plain, allow_nan=False)


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={_to_json(value) if isinstance(value, dict | list) else value}"


def _prompt_fields(prompt: Prompt) -> dict[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt}
    fields: dict[str, Any] = dict(prompt)
    if fields.get("multi_modal_data") or fields.get("prompt_embeds") is not None:
        raise ValueError("a prompt must be text or token ids: images, sounds and embeddings are not supported")
    ids = fields.get("prompt_token_ids")
    return {"prompt": fields.get("prompt") if ids is None else ids, "cache_salt": fields.get("cache_salt")}


class LLM:
    """A loaded model. Any thread may use it, and their requests then share its steps.

    The keyword arguments are the flags of `nybble serve`, such as `quantization="int8"` or `max_model_len=4096`.
    """

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **options: Any) -> None:
        if isinstance(options.get("hf_token"), bool):  # vLLM's way to ask for the stored one
            del options["hf_token"]
        flags = [_flag(name, value) for name, value in (options | {"seed": seed}).items() if value is not None]
        self._engine = _native.Engine([f"--model={os.fspath(model)}", *flags])
        self._request_ids = itertools.count()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Sampling = None, *, use_tqdm: object = True
    ) -> list[RequestOutput]:
        """Continues the prompts, all in one batch. `use_tqdm` shows a count where standard error is a terminal."""
        batch: Any = prompts
        if isinstance(batch, str | Mapping) or (len(batch) > 0 and isinstance(batch[0], Integral)):
            batch = [batch]
        return self._run([_prompt_fields(prompt) for prompt in batch], sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        use_tqdm: object = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several. As in vLLM, reasoning and tool calls stay in the text."""
        shared = {
            "template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        batch = [messages] if messages and isinstance(messages[0], Mapping) else messages
        return self._run([shared | {"messages": own} for own in batch], sampling_params, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json, which apply where a call gives none."""
        return SamplingParams(**json.loads(self._engine.default_sampling()))

    def reset_prefix_cache(self) -> bool:
        self._engine.reset_prefix_cache()
        return True

    def _run(self, requests: list[dict[str, Any]], sampling: Sampling, shows_count: object) -> list[RequestOutput]:
        if sampling is None:
            sampling = self.get_default_sampling_params()
        if isinstance(sampling, SamplingParams):
            sampling = [sampling] * len(requests)
        if len(sampling) != len(requests):
            raise ValueError(f"there are {len(requests)} prompts, but {len(sampling)} sampling parameters")
        replies: list[_native.Reply] = []
        results: list[RequestOutput] = []
        try:
            for request, params in zip(requests, sampling, strict=True):
                replies.append(self._engine.start(_to_json(asdict(params) | request)))
            for request, params, reply in zip(requests, sampling, replies, strict=True):
                results.append(self._finish(request, params, reply))
                if shows_count and sys.stderr.isatty():
                    end = "\n" if len(results) == len(requests) else ""
                    print(f"\rAnswered {len(results)} of {len(requests)}", end=end, file=sys.stderr, flush=True)
        finally:
            for reply in replies[len(results) :]:
                reply.cancel()
        return results

    def _finish(self, request: dict[str, Any], params: SamplingParams, reply: _native.Reply) -> RequestOutput:
        request_id = str(next(self._request_ids))
        try:
            return read_output(request_id, json.loads(reply.wait()), params.detokenize)
        except _native.RequestFailed as error:  # the rest of the batch is not lost with it
            warnings.warn(f"request {request_id} failed: {error}", RuntimeWarning, stacklevel=4)
            ending: dict[str, Any] = {"finish_reason": "error", "stop_reason": str(error)}
            outputs = [CompletionOutput(index, "", [], **ending) for index in range(params.n)]
            prompt = request.get("prompt")
            return RequestOutput(request_id, prompt if isinstance(prompt, str) else None, None, None, outputs)

"""What `LLM` and `AsyncLLM` return, under vLLM's names."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Logprob:
    logprob: float
    rank: int | None
    """None for a token that is there because `logprob_token_ids` lists it."""
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    """One of stop, length, repetition, error and abort."""
    stop_reason: int | str | None = None
    """The stop string or token that the request named, or the cause of the error."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


def _logprobs(by_id: dict[str, Any]) -> dict[int, Logprob]:
    return {int(token): Logprob(**fields) for token, fields in by_id.items()}


def read_output(request_id: str, reply: dict[str, Any], detokenize: bool) -> RequestOutput:
    """From the engine's JSON. A stream's later events have no prompt."""
    reply = dict.fromkeys(["prompt", "prompt_token_ids", "prompt_logprobs"]) | reply
    outputs = []
    for choice in reply["outputs"]:
        output = CompletionOutput(**choice)
        if not detokenize:
            output.text = ""
        if choice["logprobs"] is not None:
            output.logprobs = [_logprobs(by_id) for by_id in choice["logprobs"]]
            drawn = zip(output.logprobs, output.token_ids, strict=True)
            output.cumulative_logprob = sum(by_id[token].logprob for by_id, token in drawn)
        outputs.append(output)
    scored = reply["prompt_logprobs"] and [None, *map(_logprobs, reply["prompt_logprobs"][1:])]
    fields: dict[str, Any] = reply | {"outputs": outputs, "prompt_logprobs": scored}
    return RequestOutput(request_id, **fields)

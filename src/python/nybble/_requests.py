"""From Python's values to the flags and the JSON that the engine reads, for `LLM` and `AsyncLLM`."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from nybble import _native
from nybble._media import media_files


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


Prompt = str | list[int] | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]


def to_json(value: object) -> str:
    def plain(other: object) -> object:
        if hasattr(other, "tolist"):  # NumPy's and PyTorch's numbers and arrays
            return other.tolist()
        raise TypeError(f"a {type(other).__name__} cannot be part of a request")

    return json.dumps(value, default=plain, allow_nan=False)


@functools.cache
def _flags_of_several_values() -> set[str]:
    return {names[0] for names, arity, _ in _native.engine_flags() if arity == "several"}


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list | tuple) and f"--{name.replace('_', '-')}" in _flags_of_several_values():
        return [f"--{name}", *map(str, value)] if value else []
    return [f"--{name}={to_json(value) if isinstance(value, dict | list) else value}"]


def open_engine(model: str | os.PathLike[str] | None, options: dict[str, Any]) -> _native.Engine:
    if model is None:
        raise ValueError("a model is required: a directory or a Hugging Face id")
    # True is vLLM's way to ask for the stored token.
    given = {name: value for name, value in options.items() if name != "hf_token" or not isinstance(value, bool)}
    flags = [word for name, value in given.items() if value is not None for word in _words(name, value)]
    return _native.Engine([f"--model={os.fspath(model)}", *flags])


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt}
    fields: dict[str, Any] = dict(prompt)
    if fields.get("prompt_embeds") is not None:
        raise ValueError("a prompt must be text or token ids: embeddings are not supported")
    ids = fields.get("prompt_token_ids")
    return {
        "prompt": fields.get("prompt") if ids is None else ids,
        "cache_salt": fields.get("cache_salt"),
        "multi_modal_data": media_files(fields.get("multi_modal_data") or {}) or None,
        "mm_processor_kwargs": fields.get("mm_processor_kwargs"),
    }

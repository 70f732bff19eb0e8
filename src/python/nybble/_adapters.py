"""Reads the adapters that calls of `LLM` and `AsyncLLM` name, and keeps the latest."""

import functools
import os
from collections.abc import Callable

from nybble import _native
from nybble.lora.request import LoRARequest

Adapters = Callable[[LoRARequest | None], _native.Adapter | None]

_LEAST_KEPT = 8


def adapters_of(engine: _native.Engine) -> Adapters:
    @functools.lru_cache(max(_LEAST_KEPT, engine.max_loras()))
    def read(_number: int, path: str) -> _native.Adapter:
        return engine.open_adapter(path)

    return lambda request: None if request is None else read(request.lora_int_id, os.fspath(request.lora_path))

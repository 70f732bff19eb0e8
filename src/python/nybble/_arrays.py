"""The little that differs between NumPy and PyTorch. Neither is imported before the caller has done so."""

import sys
from typing import Any


def is_torch(array: Any) -> bool:
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return True
    if "numpy" in sys.modules and isinstance(array, sys.modules["numpy"].ndarray):
        return False
    raise TypeError(f"expected a NumPy array or a PyTorch tensor, not a {type(array).__name__}")


def device_of(array: Any) -> str:
    return str(array.device.type) if is_torch(array) else "cpu"


def stream_of(array: Any) -> int:
    return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream) if device_of(array) == "cuda" else 0


def lend(array: Any) -> Any:
    """For DLPack. A tensor's own __dlpack__ would wait for a stream, which a CUDA graph forbids."""
    if array is None or not is_torch(array):
        return array
    return sys.modules["torch"].utils.dlpack.to_dlpack(array.detach() if array.requires_grad else array)


def on_host(array: Any) -> Any:
    return array.cpu() if array is not None and is_torch(array) else array


def floats_of(array: Any) -> list[float]:
    return [] if array is None else list(array.reshape(-1).tolist())


def empty(like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
    if not is_torch(like):
        return sys.modules["numpy"].empty(shape, dtype or like.dtype)
    return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype) if dtype else None)


def empty_rows(like: Any, columns: int) -> Any:
    """With the rows of `like`. On a GPU each starts on a multiple of 16 bytes."""
    if columns % 8 == 0 or device_of(like) == "cpu":
        return empty(like, (*like.shape[:-1], columns))
    return empty(like, (*like.shape[:-1], columns + -columns % 8))[..., :columns]

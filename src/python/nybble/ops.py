"""The engine's kernels on NumPy arrays and PyTorch tensors.

Activations are read and written in place: float32 on a CPU, bfloat16 on a GPU, where the work joins PyTorch's current
stream and may be captured in a CUDA graph. Weights are repacked once, when a layer is made.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from nybble import _arrays, _native

__all__ = ["Context", "Experts", "Linear", "QuantizedWeight", "quantize", "round_activations"]

Array = TypeVar("Array")


class Context:
    """The threads and scratch memory that layers share, and so take turns with. Each device has a default one.

    A call of more than `max_tokens` rows runs in pieces. Making a layer may move the scratch, so make all layers of a
    context before capturing any in a graph.
    """

    def __init__(
        self, device: str = "cpu", *, threads: int = 0, max_tokens: int = 8192, batch_invariant: bool = False
    ) -> None:
        if str(device) not in ("cpu", "cuda", "cuda:0"):
            raise ValueError(f"the device must be cpu or cuda, not {device}")
        self._native = _native.Context(str(device).removesuffix(":0"), threads, max_tokens, batch_invariant)


_default_context = functools.cache(Context)


def _context_for(array: Any, context: Context | None) -> _native.Context:
    return (context or _default_context(_arrays.device_of(array)))._native


@dataclass(frozen=True)
class QuantizedWeight:
    """weight = (element - zero) * scale * outer_scale. All arrays but the last have the leading axes of `shape`."""

    format: str
    """mxfp4, mxfp6, mxfp8, nvfp4, fp8, int8 or int4."""
    shape: tuple[int, ...]
    """[..., outputs, inputs]"""
    group: int
    """Inputs that share a scale; 0 for all."""
    codes: Any
    """uint8. Each row is a little-endian string of fields. Integers are unsigned."""
    scales: Any
    """uint8 for MX (E8M0) and nvfp4 (E4M3), and otherwise float32."""
    zeros: Any = None
    """uint8, one a scale. Without them an integer's zero is 8 or 128."""
    outer_scale: Any = None
    """One float32, for nvfp4."""

    def _lend(self, *, to_host: bool) -> "_native._Packed":
        arrays = (self.codes, self.scales, self.zeros, self.outer_scale)
        codes, scales, zeros, outer = (_arrays.lend(_arrays.on_host(own) if to_host else own) for own in arrays)
        return self.format.lower(), math.prod(self.shape[:-1]), self.shape[-1], self.group, codes, scales, zeros, outer


def quantize(weight: Any, format: str, *, context: Context | None = None) -> QuantizedWeight:
    """Gives the codes of `nybble quantize`, in arrays of the weight's kind and on its device."""
    native = _context_for(weight, context)
    if weight.ndim < 2:
        raise ValueError("the weight must be [..., outputs, inputs]")
    *rows, inputs = weight.shape
    bits, group, has_byte_scales, has_zeros, has_outer_scale = _native.layout(format.lower(), inputs)
    groups = (*rows, -(-inputs // group) if group else 1)
    packed = QuantizedWeight(
        format.lower(),
        (*rows, inputs),
        group,
        _arrays.empty(weight, (*rows, -(-inputs * bits // 8)), "uint8"),
        _arrays.empty(weight, groups, "uint8" if has_byte_scales else "float32"),
        _arrays.empty(weight, groups, "uint8") if has_zeros else None,
        _arrays.empty(weight, (1,), "float32") if has_outer_scale else None,
    )
    native.quantize(_arrays.lend(weight), packed._lend(to_host=False), _arrays.stream_of(weight))
    return packed


def round_activations(x: Array, format: str, *, out: Array | None = None, context: Context | None = None) -> Array:
    """Quantizes and dequantizes each row, as a layer with `activations=format` does."""
    native = _context_for(x, context)
    result: Array = _arrays.empty(x, x.shape) if out is None else out  # type: ignore[attr-defined]
    native.round(format.lower(), _arrays.lend(x), _arrays.lend(result), _arrays.stream_of(x))
    return result


class _Layer:
    kernel: str
    arithmetic: str
    refused: dict[str, str]
    """The reason against each faster kernel."""

    def _note(self, selection: "_native._Selection") -> None:
        self.kernel, self.arithmetic, self.refused = selection[0], selection[1], dict(selection[2])


class Linear(_Layer):
    """x W^T + bias, on the device of the context or else of the weight.

    `activations` and `kernel` take what --activations and --linear-backend do. With `rotation`, x is first multiplied
    by a block Hadamard matrix of that size, as the weight must have been before it was quantized.
    """

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Any = None,
        *,
        activations: str = "auto",
        rotation: int = 0,
        kernel: str = "auto",
        context: Context | None = None,
    ) -> None:
        if len(weight.shape) != 2:
            raise ValueError(f"the weight must be [outputs, inputs], not {list(weight.shape)}")
        self._outputs = weight.shape[0]
        self._native = _native.Linear(
            _context_for(weight.codes, context),
            weight._lend(to_host=True),
            _arrays.floats_of(bias),
            (activations.lower(), rotation, kernel),
        )
        self._note(self._native.selection())

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """On a GPU, `out` may also be float32."""
        stream = _arrays.stream_of(x)
        result: Array = _arrays.empty_rows(x, self._outputs) if out is None else out
        self._native.apply(_arrays.lend(x), _arrays.lend(result), stream)
        return result


class Experts(_Layer):
    """The weighted sum of down(gating(gate(x), up(x))) over the `top_k` experts that each token's logits choose.

    `gate_up` is [experts, 2 * width, hidden], gate first, and `down` is [experts, hidden, width]. The gating is
    gate * sigmoid(alpha * gate) * (up + offset), with gate at most `limit` and up within it. The routing arguments are
    those of vLLM's FusedMoE, and the last four those of `Linear`.
    """

    def __init__(
        self,
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        top_k: int,
        *,
        gate_up_bias: Any = None,
        down_bias: Any = None,
        alpha: float = 1.0,
        limit: float = math.inf,
        offset: float = 0.0,
        scoring_func: Literal["softmax", "sigmoid"] = "softmax",
        renormalize: bool = True,
        routed_scaling_factor: float = 1.0,
        num_expert_group: int = 1,
        topk_group: int = 1,
        e_score_correction_bias: Any = None,
        activations: str = "auto",
        rotation: int = 0,
        kernel: str = "auto",
        context: Context | None = None,
    ) -> None:
        if len(gate_up.shape) != 3 or len(down.shape) != 3 or gate_up.shape[0] != down.shape[0]:
            raise ValueError("gate_up must be [experts, 2 * width, hidden], and down [experts, hidden, width]")
        if scoring_func not in ("softmax", "sigmoid"):
            raise ValueError(f"scoring_func must be softmax or sigmoid, not {scoring_func}")
        if scoring_func == "softmax" and (num_expert_group > 1 or e_score_correction_bias is not None):
            raise ValueError("groups of experts and e_score_correction_bias need scoring_func='sigmoid'")
        experts, self._hidden, _ = down.shape
        rule = (experts, top_k, scoring_func == "sigmoid", renormalize, routed_scaling_factor)
        self._native = _native.Experts(
            _context_for(gate_up.codes, context),
            gate_up._lend(to_host=True),
            _arrays.floats_of(gate_up_bias),
            down._lend(to_host=True),
            _arrays.floats_of(down_bias),
            (*rule, num_expert_group, topk_group, _arrays.floats_of(e_score_correction_bias)),
            (alpha, limit, offset),
            (activations.lower(), rotation, kernel),
        )
        self._note(self._native.selection())

    def __call__(self, x: Array, router_logits: Array, *, out: Array | None = None) -> Array:
        """`router_logits` is float32."""
        stream = _arrays.stream_of(x)
        result: Array = _arrays.empty_rows(x, self._hidden) if out is None else out
        self._native.apply(_arrays.lend(x), _arrays.lend(router_logits), _arrays.lend(result), stream)
        return result

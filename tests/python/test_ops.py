"""nybble.ops, beside PyTorch's arithmetic on weights that ml_dtypes decodes."""

import ctypes
import dataclasses
import mmap

import ml_dtypes
import numpy as np
import pytest
import torch
from nybble import ops
from program import CHECKPOINTS, distances
from safetensors.torch import load_file

ELEMENTS = {
    "mxfp4": (4, ml_dtypes.float4_e2m1fn),
    "mxfp6": (6, ml_dtypes.float6_e2m3fn),
    "mxfp8": (8, ml_dtypes.float8_e4m3fn),
    "nvfp4": (4, ml_dtypes.float4_e2m1fn),
    "fp8": (8, ml_dtypes.float8_e4m3fn),
    "int8": (8, None),
    "int4": (4, None),
}


def numpy_of(tensor):
    return np.asarray(tensor.cpu() if torch.is_tensor(tensor) else tensor)


def decoded(weight):
    """By the layout that the docs give."""
    bits, element = ELEMENTS[weight.format]
    inputs = weight.shape[-1]
    fields = np.unpackbits(numpy_of(weight.codes), axis=-1, bitorder="little")[..., : inputs * bits]
    codes = np.packbits(fields.reshape(*weight.shape, bits), axis=-1, bitorder="little")[..., 0]

    def spread(values):
        return np.repeat(values.astype(np.float64), weight.group or inputs, axis=-1)[..., :inputs]

    scales = numpy_of(weight.scales)
    if scales.dtype == np.uint8:
        scales = scales.view(ml_dtypes.float8_e4m3fn if weight.format == "nvfp4" else ml_dtypes.float8_e8m0fnu)
    zeros = 0.0 if element else 2.0 ** (bits - 1) if weight.zeros is None else spread(numpy_of(weight.zeros))
    values = (codes.view(element) if element else codes).astype(np.float64)
    outer = 1 if weight.outer_scale is None else numpy_of(weight.outer_scale)
    return torch.from_numpy((values - zeros) * spread(scales) * outer)


def random(*shape, device="cpu", scale=1.0):
    """Of the device's type for activations, with values that bf16 holds."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * scale
    return values.bfloat16().to(device, torch.float32 if device == "cpu" else torch.bfloat16)


@pytest.fixture
def device(device):
    if device == "opencl":
        pytest.skip("the arrays of NumPy and PyTorch are not OpenCL's")
    return device


def exact(tensor):
    return tensor.double().cpu()


def assert_close(ours, expected, device):
    errors = distances(exact(ours).flatten(0, -2).numpy(), expected.flatten(0, -2).numpy())
    assert errors.max() < (1e-5 if device == "cpu" else 0.015)


@pytest.mark.parametrize("format", ELEMENTS)
def test_the_quantizer_is_that_of_the_command(nybble, tmp_path, device, format):
    source = CHECKPOINTS / "qwen3-fp16-yarn"
    nybble("quantize", source, tmp_path / "out", "-q", format)
    name = "model.layers.0.mlp.down_proj.weight"
    floats = load_file(source / "model.safetensors")[name]
    weight = ops.quantize(floats.to(device), format)
    limit = {4: 0.12, 6: 0.035, 8: 0.03}[ELEMENTS[format][0]]
    assert weight.codes.device.type == device and (decoded(weight) - floats).norm() < limit * floats.float().norm()
    if format not in ("nvfp4", "int4", "int8"):  # which the file spells otherwise
        stored = load_file(tmp_path / "out/model.safetensors")
        assert torch.equal(weight.codes.cpu(), stored.get(name, stored.get(name + "_packed")).view(torch.uint8))


@pytest.mark.parametrize("format", ELEMENTS)
def test_every_device_and_library_gets_the_same_codes(device, format):
    floats = random(3, 67, 1003).float()[..., 2:]
    floats[0, 0], floats[0, 1, :40], floats[1, 5, 7] = 0, 2**-100, 3e4
    for dtype in [torch.float32, torch.bfloat16]:
        weight = ops.quantize(floats.bfloat16().to(device, dtype), format)
        expected = ops.quantize(floats.bfloat16().float().numpy(), format)
        for field in ["codes", "scales", "zeros", "outer_scale"]:
            assert np.array_equal(numpy_of(getattr(weight, field)), numpy_of(getattr(expected, field))), field


@pytest.mark.parametrize("format, largest", [("fp8", 448), ("int8", 127.5), ("mxfp4", None)])
def test_rounding(device, format, largest):
    x = random(5, 7, 96).float()
    if largest:
        scale = x.abs().amax(-1, keepdim=True) / largest
        codes = (x / scale).to(torch.float8_e4m3fn).float() if format == "fp8" else (x / scale).round().clamp(-128, 127)
    else:
        x = x.unflatten(-1, (3, 32))
        # The largest, rounded to one bit of mantissa, has the exponent of 4.
        scale = 2 ** ((x.abs().amax(-1, keepdim=True) * 8 / 7).log2().floor() - 2)
        codes = torch.from_numpy((x / scale).clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).astype(np.float32))
    for dtype in [torch.float32, torch.bfloat16]:
        ours = ops.round_activations(x.reshape(5, 7, 96).to(device, dtype), format)
        assert torch.equal(ours.cpu(), (codes * scale).reshape(5, 7, 96).to(dtype))


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("outputs, inputs", [(203, 328), (384, 512)])
def test_linear(device, format, outputs, inputs):
    weight, bias = ops.quantize(random(outputs, inputs, device=device), format), random(outputs, device=device)
    layer = ops.Linear(weight, bias, activations="none", context=ops.Context(device, max_tokens=200))
    assert layer.kernel.startswith(device) and "emulation" not in layer.refused
    for rows in [(1,), (2, 7), (450,)]:
        x = random(*rows, inputs + 8, device=device)[..., 8:]
        room = torch.full((*rows, 400), torch.nan, device=device)
        out = room[..., 8 : 8 + outputs]
        assert layer(x, out=out) is out and room.isnan().sum() == room.numel() - out.numel()
        for y in [out, layer(x)]:
            assert_close(y, exact(x) @ decoded(weight).T + exact(bias), device)
    assert layer(x[:0]).shape == (0, outputs)


def test_linear_with_rotated_and_rounded_inputs(device):
    hadamard = torch.ones(1, 1)
    for _ in range(4):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    weight = ops.quantize(random(128, 256, device=device), "mxfp4")
    x = random(33, 256, device=device)
    rounded = ops.round_activations((x.float().cpu().unflatten(-1, (16, 16)) @ hadamard / 4).flatten(-2), "mxfp4")
    layer = ops.Linear(weight, activations="mxfp4", rotation=16)
    assert_close(layer(x), exact(rounded) @ decoded(weight).T, device)


def test_another_producers_scales_are_kept_exactly():
    weight = ops.quantize(random(64, 256).numpy(), "int4")
    for dtype in [np.float16, np.float32]:
        own = dataclasses.replace(weight, scales=(weight.scales * 1.001).astype(dtype).astype(np.float32), zeros=None)
        x = random(3, 256)
        assert_close(torch.from_numpy(ops.Linear(own, activations="none")(x.numpy())), exact(x) @ decoded(own).T, "cpu")


@pytest.mark.parametrize("format", ["mxfp4", "int4", "fp8"])
@pytest.mark.parametrize("style", ["softmax", "gpt-oss", "deepseek"])
def test_experts(device, format, style):
    experts, hidden, width = 6, 192 if style == "softmax" else 200, 96
    gate_up = ops.quantize(random(experts, 2 * width, hidden, device=device, scale=0.1), format)
    down = ops.quantize(random(experts, hidden, width, device=device), format)
    options = {
        "softmax": {"renormalize": False},
        "gpt-oss": {"alpha": 1.702, "limit": 1.5, "offset": 1.0}
        | {"gate_up_bias": random(experts, 2 * width), "down_bias": random(experts, hidden)},
        "deepseek": {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5, "num_expert_group": 3, "topk_group": 2}
        | {"e_score_correction_bias": random(experts)},
    }[style]
    layer = ops.Experts(gate_up, down, 3, activations="none", context=ops.Context(device, max_tokens=256), **options)
    for tokens in [1, 9, 300]:
        x = random(tokens, hidden, device=device)
        logits = torch.randn(tokens, experts, generator=torch.Generator().manual_seed(tokens))
        scores = choosing = logits.softmax(-1)
        if style == "deepseek":
            scores = logits.sigmoid()
            pairs = (scores + options["e_score_correction_bias"]).unflatten(-1, (3, 2))
            choosing = pairs.masked_fill(pairs.sum(-1, True) == pairs.sum(-1, True).amin(1, True), -9).flatten(1)
        chosen = torch.zeros_like(scores).scatter(1, choosing.topk(3).indices, 1) * scores
        if style != "softmax":
            chosen *= options.get("routed_scaling_factor", 1) / chosen.sum(-1, True)
        both = torch.einsum("th,eoh->teo", exact(x), decoded(gate_up)) + options.get("gate_up_bias", 0)
        limit = options.get("limit", torch.inf)
        gate, up = both[..., :width].clamp(max=limit), both[..., width:].clamp(-limit, limit)
        mixed = gate * (options.get("alpha", 1) * gate).sigmoid() * (up + options.get("offset", 0))
        outputs = torch.einsum("tew,ehw->teh", mixed, decoded(down)) + options.get("down_bias", 0)
        ours = layer(x, logits.to(device), out=torch.full_like(x, torch.nan))
        assert_close(ours, (chosen[..., None] * outputs).sum(1), device)


def test_nothing_past_an_array_is_touched():
    def before_a_guard_page(rows, columns):
        memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
        guard = ctypes.addressof(ctypes.c_char.from_buffer(memory, mmap.PAGESIZE))
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0
        return np.frombuffer(memory, np.float32, rows * columns, mmap.PAGESIZE - 4 * rows * columns).reshape(rows, -1)

    x, out = before_a_guard_page(5, 37), before_a_guard_page(5, 19)
    x[:] = random(5, 37)
    x.flags.writeable = False
    weight = ops.quantize(random(19, 37).numpy(), "int8")
    assert np.array_equal(ops.Linear(weight)(x, out=out), ops.Linear(weight)(x.copy())) and out.any()


def test_work_joins_the_callers_stream_and_graph(device):
    if device == "cpu":
        pytest.skip("a CPU has no streams")
    floats = random(4, 256, 128, device=device, scale=0.1)
    linear = ops.Linear(ops.quantize(floats[0, :128], "int4"), activations="fp8")
    experts = ops.Experts(ops.quantize(floats, "mxfp4"), ops.quantize(floats[:, :128].contiguous(), "mxfp4"), 2)

    def chain(x):
        y = linear(ops.round_activations(x * 2, "mxfp8")) + 1
        return experts(y, y[:, :4].float()), ops.quantize(y, "nvfp4").codes

    for rows in [1, 40]:
        source = random(rows, 128, device=device)
        expected, x = chain(source), torch.zeros_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # work on any other stream would find zeros
            results = chain(x.copy_(source))
        torch.cuda.synchronize()
        assert all(map(torch.equal, results, expected))

        x.zero_()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = chain(x)
        x.copy_(source)
        graph.replay()
        assert all(map(torch.equal, results, expected))


def test_what_would_need_a_copy_or_does_not_fit_is_an_error(device):
    floats = random(64, 64, device=device)
    weight = ops.quantize(floats, "int4")
    layer, x = ops.Linear(weight), floats[:8]
    stack = ops.quantize(floats.view(1, 64, 64), "int8"), ops.quantize(floats[None, :, :32], "int8")
    cases = [
        (lambda: layer(floats.T), "not dense"),
        (lambda: layer(x[:1].expand(8, 64)), "not dense"),
        (lambda: layer(x.half()), "x is fp16"),
        (lambda: layer(x.double()), "x must be float32, bfloat16 or float16"),
        (lambda: layer(x[:, :32]), "x has 32 columns"),
        (lambda: layer(x, out=floats[8:]), "out has 56 rows"),
        (lambda: layer(x, out=floats[4:12]), "out overlaps x"),
        (lambda: ops.quantize(floats, "int3"), "cannot quantize to 'int3'"),
        (lambda: ops.quantize(floats[:0], "int4"), "empty"),
        (lambda: ops.round_activations(x, "int3"), "unknown activation format"),
        (lambda: ops.Linear(weight, x[0, :5]), "the bias has 5 values"),
        (lambda: ops.Linear(weight, rotation=3), "power of two"),
        (lambda: ops.Linear(weight, kernel="fastest"), "fastest"),
        (lambda: ops.Linear(dataclasses.replace(weight, group=32)), "scales has 64 values, and needs 128"),
        (lambda: ops.Linear(dataclasses.replace(weight, zeros=weight.zeros + 16)), "zeros must be below 16"),
        (lambda: ops.Experts(*stack, 2), "top_k must be from 1 to 1"),
        (lambda: ops.Experts(stack[0], stack[0], 1), "gate_up must be"),
        (lambda: ops.Experts(*stack, 1)(x, x[:, :2].float()), "a column for each of the 1 experts"),
    ]
    if device == "cuda":
        cases.append((lambda: layer(x.cpu()), "x must be on cuda:0"))
        cases.append((lambda: layer(random(8, 65, device=device)[:, 1:]), "multiple of 16 bytes"))
    for call, message in cases:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="not a list"):
        layer([1.0])

"""Write rounding.json: what amd-quark and compressed-tensors make of every code, and of hard inputs."""

import json
from importlib.metadata import version
from pathlib import Path

import compressed_tensors.quantization as ct
import numpy as np
import torch
from compressed_tensors.quantization import utils as helpers
from quark.torch.export.nn.modules import realquantizer as quantizers
from quark.torch.quantization.config import config as q
from quark.torch.utils.pack import create_pack_method as pack

WIDTH = 128


def hard_inputs():
    """Rows of bf16, which every back end takes exactly. Short mantissas make ties, and wide ranges subnormals."""
    generator = np.random.default_rng(0)
    rows = []
    for row in range(40):
        tops = 0x4080 + (4 * row + np.arange(4)) % 128 if row < 32 else np.full(4, 0x4080 + 16 * (row - 32))
        below = generator.integers(0, generator.choice([200, 700, 2600, 4400], (4, 32)))
        below[:, 0] = 0
        bits = (tops[:, None] - below) & np.where(
            below == 0, 0xFFFF, generator.choice([0xFFFF, 0xFFF8, 0xFFE0], (4, 32))
        )
        rows.append(bits.ravel() | generator.integers(0, 2, WIDTH) << 15)
    exact = torch.from_numpy(np.array(rows, np.uint16)).view(torch.bfloat16).float()
    halves = torch.arange(WIDTH) - 63.5
    half_empty = torch.cat([torch.zeros(64), exact[0, 64:]])
    special = [torch.zeros(WIDTH), half_empty, halves, 2 * halves + 0.5, halves / 4, halves.abs(), -halves.abs()]
    scaled = [exact[i] * 2.0**exponent for i, exponent in enumerate([-90, -40, -22, -9, 9, 14, 40, 90])]
    return torch.cat([exact, torch.stack(special + scaled)]).bfloat16().float()


def digests(rows):
    """FNV-1a over the 32-bit words of each row, with one kind of zero."""
    result = []
    for row in (rows.float() + 0.0).numpy().view(np.uint32).tolist():
        digest = 0x811C9DC5
        for word in row:
            digest = (digest ^ word) * 0x01000193 % 2**32
            digest ^= digest >> 15
        result.append(f"{digest:08x}")
    return " ".join(result)


def quark_cases(inputs):
    elements = [q.OCP_MXFP4Spec, q.OCP_MXFP6E2M3Spec, q.OCP_MXFP6E3M2Spec, q.OCP_MXFP8E4M3Spec, q.OCP_MXFP8E5M2Spec]
    specs = [mx(ch_axis=-1, scale_calculation_mode=mode) for mx in elements for mode in ("even", "floor", "ceil")]
    specs += [
        q.FP8E4M3PerChannelSpec(ch_axis=1, is_dynamic=True),
        q.FP8E5M2PerChannelSpec(ch_axis=1, is_dynamic=True),
        q.FP8E4M3PerGroupSpec(ch_axis=-1, group_size=64, is_dynamic=True),
        q.Int8PerChannelSpec(ch_axis=1, is_dynamic=True, symmetric=True),
        q.Int8PerChannelSpec(ch_axis=1, is_dynamic=True, symmetric=False),
    ]
    for spec in (one.to_quantization_spec() for one in specs):
        yield {"quark": spec.to_dict(), "digests": digests(quantizers.DynamicScaledQuantizer(spec)(inputs[None])[0])}
    static = [
        (q.FP8E4M3PerTensorSpec, 0),
        (q.FP8E5M2PerTensorSpec, 0),
        (q.Int8PerTensorSpec, 0),
        (q.Int8PerTensorSpec, -7),
    ]
    for make, zero in static:
        for scale in (1.0, 0.0234375):
            spec = make(is_dynamic=False).to_quantization_spec()
            quantizer = quantizers.StaticScaledRealQuantizer(
                spec, None, True, False, torch.float32, torch.device("cpu")
            )
            quantizer.scale.fill_(scale)
            if hasattr(quantizer, "zero_point"):
                quantizer.zero_point.fill_(zero)
            yield {"quark": spec.to_dict(), "scale": scale, "zero": zero, "digests": digests(quantizer(inputs))}


def compressed_tensors_cases(inputs):
    presets = ["MXFP4", "MXFP8", "NVFP4", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8"]
    cases = [ct.preset_name_to_scheme(name, ["Linear"]).input_activations for name in presets]
    cases += [
        ct.QuantizationArgs(strategy="token", dynamic=True, symmetric=False),
        ct.QuantizationArgs(symmetric=False),
    ]
    for args in cases:
        stored = {"scale": 100.0} if args.dynamic == "local" else {} if args.dynamic else {"scale": 1.0, "zero": -7}
        outer = torch.tensor([stored["scale"]]) if args.dynamic == "local" else None
        if args.dynamic:
            scale, zero = helpers.compute_dynamic_scales_and_zp(inputs, args, None, outer)
        else:
            scale, zero = torch.tensor([stored["scale"]]), torch.tensor([stored["zero"]])
        rounded = ct.fake_quantize(inputs, scale, zero, args, global_scale=outer)
        yield {"compressed-tensors": args.model_dump(mode="json"), **stored, "digests": digests(rounded)}


def code_values():
    codes = torch.arange(256, dtype=torch.int32)
    words = (codes[:64].view(-1, 4) << torch.tensor([0, 6, 12, 18])).sum(1)
    sixes = (words[:, None] >> torch.tensor([0, 8, 16])).to(torch.uint8).view(1, -1)
    fours = (codes[0:16:2] | codes[1:16:2] << 4).to(torch.uint8)[None]
    values = {
        "e2m1": pack("per_group", "fp4").unpack(fours, False),
        "e2m3": pack("per_group", "fp6_e2m3").unpack(sixes, False),
        "e3m2": pack("per_group", "fp6_e3m2").unpack(sixes, False),
        "e4m3": codes.to(torch.uint8).view(torch.float8_e4m3fn),
        "e5m2": codes.to(torch.uint8).view(torch.float8_e5m2),
        "e8m0": codes.to(torch.uint8).view(torch.float8_e8m0fnu),
    }
    return {name: " ".join(value.hex() for value in row.float().ravel().tolist()) for name, row in values.items()}


def main():
    inputs = hard_inputs()
    with torch.no_grad():
        cases = [*quark_cases(inputs), *compressed_tensors_cases(inputs)]
    head = {
        "made_by": [f"{name} {version(name)}" for name in ("amd-quark", "compressed-tensors", "torch")],
        "codes": code_values(),
        "inputs": ["".join(f"{bits >> 16:04x}" for bits in row) for row in inputs.numpy().view(np.uint32).tolist()],
    }
    lines = ",\n".join(json.dumps(case) for case in cases)
    Path(__file__).with_suffix(".json").write_text(f'{json.dumps(head, indent=1)[:-2]},\n"cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()

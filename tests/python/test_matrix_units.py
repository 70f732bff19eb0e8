"""The instances of OpenCL's matrix interface, as far as they can be checked without their cards."""

import ctypes
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from program import CHECKPOINTS, ROOT, distances
from test_logits import known

DEVICE = ROOT / "src/backends/opencl/device"
AWQ = CHECKPOINTS / "qwen2-awq-gemm"
ON_POCL = {"OCL_ICD_VENDORS": "/etc/OpenCL/vendors/pocl.icd"}


@dataclass
class Instruction:
    """Where value `e` of lane `l` stands in each matrix, as (row, input) or (row of A, row of B)."""

    lanes: int
    types: str
    counts: tuple
    a: object
    b: object
    sums: object


def rows_by_lane(first_input):
    return lambda lane, e: (lane % 16, first_input(lane // 16, e))


def columns_by_lane(row):
    return lambda lane, e: (row(lane // 16, e), lane % 16)


def amd(lanes, types, counts, input_of, row_of):
    return Instruction(lanes, types, counts, rows_by_lane(input_of), rows_by_lane(input_of), columns_by_lane(row_of))


# From the PTX manual, AMD's matrix instruction calculator and cl_intel_subgroup_matrix_multiply_accumulate.
INSTRUCTIONS = {
    "NVIDIA": Instruction(
        32,
        "uint4 uint2 float4",
        (8, 4, 4),
        lambda lane, e: (lane // 4 + e // 2 % 2 * 8, lane % 4 * 2 + e % 2 + e // 4 * 8),
        lambda lane, e: (lane // 4, lane % 4 * 2 + e % 2 + e // 2 * 8),
        lambda lane, e: (lane // 4 + e // 2 * 8, lane % 4 * 2 + e % 2),
    ),
    "CDNA": amd(64, "uint2 uint2 float4", (4, 4, 4), lambda g, e: 4 * g + e, lambda g, e: 4 * g + e),
    "CDNA4": amd(64, "uint4 uint4 float4", (8, 8, 4), lambda g, e: 8 * g + e, lambda g, e: 4 * g + e),
    "RDNA3": amd(32, "uint8 uint8 float8", (16, 16, 8), lambda _, e: e, lambda g, e: 2 * e + g),
    "RDNA4": amd(32, "uint4 uint4 float8", (8, 8, 8), lambda g, e: 4 * g + e % 4 + e // 4 * 8, lambda g, e: 8 * g + e),
    "XMX": Instruction(
        16,
        "ushort8 uint8 float8",
        (8, 16, 8),
        lambda lane, e: (e, lane),
        lambda lane, e: (lane, e),
        lambda lane, e: (e, lane),
    ),
}

ONE_LANE = """
#define INLINE static inline
#define EACH(index, count) for (int index = 0; index < (count); ++index)
void call_model(const void* a, const void* b, void* sums);
INLINE {2} modelled({0} a, {1} b, {2} sums) {{ call_model(&a, &b, &sums); return sums; }}
#define INSTRUCTION modelled
#include "matrix_unit.cl"
void run_lane(global const uint4* operands, local uint4* rows, int lane, global float* tile) {{
  EACH (i, 32 * 4) PIECE(rows, i / 4, i % 4) = operands[i];
  const Sums sums = multiply_tiles(load_a(rows, lane), load_b(&PIECE(rows, 16, 0), lane), 0);
  EACH (i, SUMS) tile[16 * row_of(lane, i) + column_of(lane, i)] = sum_at(sums, i);
}}
"""
BRIDGE = "void (*model)(void*, void*, void*); void call_model(void* a, void* b, void* sums) { model(a, b, sums); }"


def execute(instruction, operands):
    """Each lane's sums, from each lane's operands."""
    places = [instruction.a, instruction.b, instruction.sums]
    a, b, sums = matrices = np.zeros((3, 32, 32))
    for write in (True, False):
        for lane, own in enumerate(operands):
            for matrix, place, values in zip(matrices, places, own, strict=True):
                for e, value in enumerate(values):
                    if write:
                        matrix[place(lane, e)] = value
                    assert matrix[place(lane, e)] == value, "lanes that hold one value differ"
    sums += a @ b.T
    return [[sums[instruction.sums(lane, e)] for e in range(len(own[2]))] for lane, own in enumerate(operands)]


@pytest.mark.parametrize("unit", INSTRUCTIONS)
def test_lanes_against_a_model_of_the_instruction(tmp_path, unit):
    """Lanes run one by one on the CPU, again and again: each time, the results of one more instruction are known."""
    instruction = INSTRUCTIONS[unit]
    (tmp_path / "lane.cl").write_text(ONE_LANE.format(*instruction.types.split()))
    (tmp_path / "bridge.c").write_text(BRIDGE)
    flags = ["-w", "-shared", "-fPIC", "-fvisibility=default", f"-DUNIT_{unit}", f"-I{DEVICE}", "-o", "lane.so"]
    subprocess.run(["clang-19", *flags, "lane.cl", "bridge.c"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(tmp_path / "lane.so")
    results, calls = [], []

    def values_at(address, kind, count):
        return np.ctypeslib.as_array((kind * count).from_address(address))

    @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)
    def model(a, b, sums):
        counts = instruction.counts
        own = [
            (values_at(at, ctypes.c_uint16, count).astype("u4") << 16).view("f4")
            for at, count in zip((a, b), counts, strict=False)
        ]
        sums = values_at(sums, ctypes.c_float, counts[2])
        calls[-1].append([*own, sums.copy()])
        if len(calls[-1]) <= len(results):
            sums[:] = results[len(calls[-1]) - 1][len(calls) - 1]

    ctypes.c_void_p.in_dll(library, "model").value = ctypes.cast(model, ctypes.c_void_p).value
    values = np.random.default_rng(0).integers(-15, 16, (32, 32)).astype("f4")
    operands, rows, tile = (
        (values.view("u4") >> 16).astype("u2"),
        np.zeros(32 * 5 * 16, "u1"),
        np.full((16, 16), np.nan, "f4"),
    )
    while not calls or len(results) < len(calls[0]):
        if calls:
            results.append(execute(instruction, [own[len(results)] for own in calls]))
        calls.clear()
        for lane in range(instruction.lanes):
            calls.append([])
            library.run_lane(operands.ctypes, rows.ctypes, lane, tile.ctypes)
    assert (tile == values[:16] @ values[16:].T).all()


@pytest.fixture(scope="module")
def plain_run(nybble, tmp_path_factory):
    """Logits through the plain instance, and the options and the source of one of the GEMMs that it took."""
    cache = tmp_path_factory.mktemp("cache")
    pocl = {"POCL_CACHE_DIR": str(Path.home() / ".cache/pocl/kcache")}
    env = ON_POCL | pocl | {"NYBBLE_OPENCL_MATRIX": "Plain", "XDG_CACHE_HOME": str(cache)}
    logits = nybble.logits(AWQ, known(AWQ.name)[0][0], "--device", "opencl", env=env)
    texts = [path.read_bytes().decode("latin-1") for path in cache.glob("nybble/opencl/*")]
    recipe = next(text for text in texts if "#define ENTRY_gemm_matrix" in text and "=ELEMENT_INT4 " in text)
    _driver, _device, options, source = recipe.split("\n", 3)
    end = (DEVICE / "gemm_matrix.cl").read_text()
    return logits, re.findall(r"-D\S+", options), source[: source.index(end) + len(end)]


def test_a_checkpoint_through_the_plain_instance(plain_run):
    (ids, *_), expected, _ = known(AWQ.name)
    assert 1e-4 < np.median(distances(plain_run[0], expected[: len(ids)])) < 0.02


@pytest.mark.parametrize(
    ("target", "unit", "mnemonic"),
    [
        ("gfx942", "CDNA", "v_mfma_f32_16x16x16_bf16"),
        ("gfx950", "CDNA4", "v_mfma_f32_16x16x32_bf16"),
        ("gfx1100", "RDNA3", "v_wmma_f32_16x16x16_bf16"),
        ("gfx1201", "RDNA4", "v_wmma_f32_16x16x16_bf16"),
    ],
)
def test_amds_code_has_the_instruction_and_no_spills(plain_run, target, unit, mnemonic):
    _, defines, source = plain_run
    bitcode = next(Path("/usr/lib").glob("*/amdgcn/bitcode"))
    libraries = "opencl ocml ockl oclc_abi_version_500 oclc_daz_opt_off oclc_finite_only_off oclc_unsafe_math_off"
    libraries += " oclc_correctly_rounded_sqrt_off oclc_isa_version_940 oclc_wavefrontsize64_off"
    linked = [
        word
        for name in libraries.split()
        for word in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", bitcode / f"{name}.bc")
    ]
    defines = [define for define in defines if not re.match(r"-D(UNIT_|SUB_GROUPS|HALVES|OUTPUTS|ROWS)", define)]
    for outputs, rows in [(128, 128), (32, 32)]:
        flags = f"-w -target amdgcn-amd-amdhsa -mcpu={target} -nogpulib -cl-std=CL1.2 -O2"
        flags += f" -DUNIT_{unit} -DOUTPUTS={outputs} -DROWS={rows}"
        command = ["clang-22", *flags.split(), *defines, *linked, "-S", "-xcl", "-", "-o", "-"]
        code = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert mnemonic in code and "s_swappc" not in code
        assert set(re.findall(r"\.(?:private_segment_fixed_size|vgpr_spill_count): +(\d+)", code)) == {"0"}


def test_an_instance_that_does_not_compile_is_refused(nybble):
    env = ON_POCL | {"NYBBLE_OPENCL_MATRIX": "cdna"}
    done = nybble("explain", AWQ, "--device", "opencl", env=env)
    assert "refused  opencl_matrix: the self-test of MFMA did not compile or run" in done.stdout
    assert "kernel   opencl_fused" in done.stdout and "warning: MFMA is not used" in done.stderr
    assert "must be one of plain, nvidia" in nybble.error(
        "explain", AWQ, "--device", "opencl", env={"NYBBLE_OPENCL_MATRIX": "amx"}
    )

"""The instances of OpenCL's matrix interface, as far as they can be checked without their cards."""

import ctypes
import os
import re
import shutil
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

# The self-test's kernel, for one lane of one wave.
ONE_LANE = """
#define INLINE static inline
#define EACH(index, count) for (int index = 0; index < (count); ++index)
#define SHARED_LOOP EACH
#define KERNEL kernel void
#define ENTRY_test_matrix_unit
#define intel_reqd_sub_group_size(lanes)
#define barrier(fence)
#define fmax __builtin_fmaxf
#define get_local_id(dimension) current_lane()
int current_lane(void);
void call_model(const void* a, const void* b, void* sums);
uint call_exchange(uint word, int other);
INLINE {2} modelled({0} a, {1} b, {2} sums) {{ call_model(&a, &b, &sums); return sums; }}
#define INSTRUCTION modelled
#define EXCHANGE(word, lane, bits) call_exchange(word, (lane) ^ (bits))
#include "matrix_unit.cl"
"""
BRIDGE = """
int lane;
void (*model)(void*, void*, void*);
unsigned (*exchange)(unsigned, int);
int current_lane(void) { return lane; }
void call_model(void* a, void* b, void* sums) { model(a, b, sums); }
unsigned call_exchange(unsigned word, int other) { return exchange(word, other); }
"""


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

    @ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_uint, ctypes.c_int)
    def exchange(word, other):
        calls[-1].append((word, other))
        return results[len(calls[-1]) - 1][len(calls) - 1] if len(calls[-1]) <= len(results) else 0

    for name, function in {"model": model, "exchange": exchange}.items():
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(function, ctypes.c_void_p).value
    values = np.random.default_rng(0).integers(-2, 3, (64, 32)).astype("f4")
    operands, tile = (values.view("u4") >> 16).astype("u2"), np.full((16, 16), np.nan, "f4")
    while not calls or len(results) < len(calls[0]):
        if calls:
            given = [own[len(results)] for own in calls]
            is_exchange = isinstance(given[0], tuple)
            results.append([given[other][0] for _, other in given] if is_exchange else execute(instruction, given))
        calls.clear()
        for lane in range(instruction.lanes):
            calls.append([])
            ctypes.c_int.in_dll(library, "lane").value = lane
            library.test_matrix_unit(operands.ctypes, tile.ctypes)
    expected = 2 * values[:16] @ values[16:48].T @ values[48:].T
    assert (tile == expected - expected.max(1, keepdims=True)).all()


@pytest.fixture(scope="module")
def plain_run(nybble, tmp_path_factory):
    """Logits through the plain instance, and the options and the source of a GEMM and of the attention that it took."""
    cache = tmp_path_factory.mktemp("cache")
    pocl = {"POCL_CACHE_DIR": str(Path.home() / ".cache/pocl/kcache")}
    env = ON_POCL | pocl | {"NYBBLE_OPENCL_MATRIX": "Plain", "XDG_CACHE_HOME": str(cache)}
    logits = nybble.logits(AWQ, known(AWQ.name)[0][0], "--device", "opencl", env=env)
    texts = [path.read_bytes().decode("latin-1") for path in cache.glob("nybble/opencl/*")]

    def program(kernel, define, last_file):
        recipe = next(text for text in texts if f"#define ENTRY_{kernel}" in text and define in text)
        _driver, _device, options, source = recipe.split("\n", 3)
        end = (DEVICE / last_file).read_text()
        chosen = r"-D(UNIT_|ON_CPU|SUB_GROUPS|HALVES|GROUP|OUTPUTS|ROWS|NARROW_INPUT|EXPERTS|CHUNKS)"
        defines = [define for define in re.findall(r"-D\S+", options) if not re.match(chosen, define)]
        return defines, source[: source.index(end) + len(end)]

    gemm = program("gemm_matrix", "=ELEMENT_INT4 ", "gemm_matrix.cl")
    return logits, gemm, program("attend_on_matrix", "-DKV=", "attention_matrix.cl")


def test_a_checkpoint_through_the_plain_instance(plain_run):
    (ids, *_), expected, _ = known(AWQ.name)
    assert 1e-4 < np.median(distances(plain_run[0], expected[: len(ids)])) < 0.02


def expect_clean_amd_code(target, source, defines, mnemonic):
    bitcode = next(Path("/usr/lib").glob("*/amdgcn/bitcode"))
    libraries = "opencl ocml ockl oclc_abi_version_500 oclc_daz_opt_off oclc_finite_only_off oclc_unsafe_math_off"
    libraries += " oclc_correctly_rounded_sqrt_off oclc_isa_version_940 oclc_wavefrontsize64_off"
    linked = [
        word
        for name in libraries.split()
        for word in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", bitcode / f"{name}.bc")
    ]
    flags = f"-w -target amdgcn-amd-amdhsa -mcpu={target} -nogpulib -cl-std=CL1.2 -O2"
    command = ["clang-22", *flags.split(), *defines, *linked, "-S", "-xcl", "-", "-o", "-"]
    code = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert mnemonic in code and "s_swappc" not in code
    assert set(re.findall(r"\.(?:private_segment_fixed_size|vgpr_spill_count): +(\d+)", code)) == {"0"}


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
    _, gemm, attention = plain_run
    largest = "-DGROUP=256 -DOUTPUTS=256 -DROWS=128" if "CDNA" in unit else "-DGROUP=128 -DOUTPUTS=128 -DROWS=64"
    for (defines, source), sizes in [
        (gemm, f"{largest} -DNARROW_INPUT=1 -DEXPERTS=0"),
        (gemm, f"{largest} -DNARROW_INPUT=1 -DEXPERTS=1"),
        (attention, "-DGROUP=256 -DCHUNKS=4"),
    ]:
        expect_clean_amd_code(target, source, [*defines, f"-DUNIT_{unit}", *sizes.split()], mnemonic)


@pytest.mark.parametrize(("element", "bits"), [("E2M1", 4), ("E4M3", 8)])
def test_cdna4s_code_has_scaled_mfma_and_no_spills(plain_run, element, bits):
    source = plain_run[1][1].replace("ENTRY_gemm_matrix", "ENTRY_gemm_scaled", 1)
    for name, other in [("matrix_unit.cl", "scaled_unit.cl"), ("gemm_matrix.cl", "gemm_scaled.cl")]:
        source = source.replace((DEVICE / name).read_text(), (DEVICE / other).read_text())
    defines = f"ELEMENT=ELEMENT_{element} INPUT=ELEMENT_{element} BITS={bits} SCALE=ELEMENT_E8M0 ZEROS=0 BANDS=0 RUN=32"
    defines += " UNIT_CDNA4 GROUP=256 OUTPUTS=256 ROWS=128"
    expect_clean_amd_code("gfx950", source, [f"-D{one}" for one in defines.split()], "v_mfma_scale_f32_16x16x128")


def test_intels_code_has_the_instruction_and_no_spills(plain_run, tmp_path):
    """Debian 12's compiler ends at Ponte Vecchio, whose XMX has the lanes of Xe2's. It does not declare the builtin."""
    if not shutil.which("ocloc"):
        pytest.skip("needs ocloc, of intel-opencl-icd")
    defines, source = plain_run[1]
    builtin = "float8 __attribute__((overloadable)) intel_sub_group_bf16_bf16_matrix_mad_k16(short8, int8, float8);"
    (tmp_path / "gemm.cl").write_text(f"{builtin}\n{source}")
    options = "-w -cl-std=CL1.2 -DUNIT_XMX -cl-intel-256-GRF-per-thread -DGROUP=64 -DOUTPUTS=128 -DROWS=32 -DEXPERTS=1"
    command = ["ocloc", "compile", "-file", "gemm.cl", "-device", "pvc", "-options", " ".join([options, *defines])]
    dumps = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(tmp_path)}
    subprocess.run(command, cwd=tmp_path, env=os.environ | dumps, check=True)
    (code,) = [path.read_text() for path in tmp_path.glob("*simd16*.asm")]
    assert "dpas.8x8" in code and not re.search(r"//\.(spill size|private memory)", code)


def test_an_instance_that_does_not_compile_is_refused(nybble):
    env = ON_POCL | {"NYBBLE_OPENCL_MATRIX": "cdna"}
    done = nybble("explain", AWQ, "--device", "opencl", env=env)
    assert "refused  opencl_matrix: the self-test of MFMA did not compile or run" in done.stdout
    assert "kernel   opencl_fused" in done.stdout and "warning: MFMA is not used" in done.stderr
    done = nybble("explain", AWQ, "--device", "opencl", env=ON_POCL | {"NYBBLE_OPENCL_MATRIX": "cdna4"})
    assert "warning: scaled MFMA is not used" in done.stderr and "the self-test of MFMA did not" in done.stdout
    assert "must be one of plain, nvidia" in nybble.error(
        "explain", AWQ, "--device", "opencl", env={"NYBBLE_OPENCL_MATRIX": "amx"}
    )

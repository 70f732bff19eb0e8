"""Our logits beside those of the producers' own libraries."""

import json

import numpy as np
import pytest
from program import CHECKPOINTS, EMULATION, EXACT, SHORT_IDS, Copy, distances

NAMES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json"))


def known(name):
    folder = CHECKPOINTS / name
    tolerance = json.loads((folder / "expected.json").read_text())["tolerance"]
    return json.loads((folder / "ids.json").read_text()), np.load(folder / "logits.npy"), tolerance


def worst_quarter(ours, expected):
    return max(np.median(part) for part in np.array_split(distances(ours, expected), 4))


@pytest.mark.parametrize(
    "flags", [[], ["--max-num-batched-tokens", 1], EMULATION], ids=["prefill", "decode", "emulated"]
)
@pytest.mark.parametrize("name", NAMES)
def test_default_arithmetic(nybble, device, name, flags, tmp_path):
    (ids, *_), expected, tolerance = known(name)
    ours = nybble.logits(CHECKPOINTS / name, ids, "--device", device, *flags)
    assert worst_quarter(ours, expected[: len(ids)]) <= tolerance["long"]
    if name == "gpt-oss-quark-router" and device == "cuda":
        # This router rounds its input to FP8, which makes enough of bf16's noise to flip a choice. So for the worst
        # token every expert is chosen, beside the CPU.
        copy = Copy(name, tmp_path)
        copy.config["num_experts_per_tok"] = copy.config["experts_per_token"] = copy.config["num_local_experts"]
        ours, expected = (nybble.logits(copy.save(), ids, *own) for own in (["--device", device, *flags], EXACT))
    assert distances(ours, expected[: len(ids)]).max() <= 2 * tolerance["long"], "the worst token"


@pytest.fixture(scope="module", params=["sm_89", "sm_120"])
def other_card(request, nybble, cuda):
    """The environment in which an H100 runs another card's kernels."""
    if "sm_90" not in nybble("devices").stdout:
        pytest.skip("GPU test skipped: needs sm_90")
    return {"NYBBLE_CUDA_ACT_AS": request.param}


# Batch invariance takes the GEMM for many rows, however few there are.
@pytest.mark.parametrize("name", NAMES)
def test_the_kernels_of_other_cards(nybble, other_card, name):
    (ids, *_), expected, tolerance = known(name)
    ours = nybble.logits(CHECKPOINTS / name, ids, "--device", "cuda", "--batch-invariant", env=other_card)
    assert worst_quarter(ours, expected[: len(ids)]) <= tolerance["long"]


@pytest.mark.parametrize("name", ["fp8", "mxfp8", "mxfp6", "mxfp4"])
def test_other_cards_take_their_narrow_tensor_cores(nybble, other_card, name):
    flags = [CHECKPOINTS / "llama-bf16", "-q", name, "--activations", name, "--device", "cuda", "--batch-invariant"]
    on_blackwell = other_card["NYBBLE_CUDA_ACT_AS"] == "sm_120"
    kernel = "cuda_mma_fp8" if name == "fp8" else "cuda_mma_scaled" if on_blackwell else "cuda_mma"
    assert kernel in {row["kernel"] for row in nybble.json("explain", *flags, env=other_card)["layers"]}
    nybble("verify", *flags, env=other_card)


@pytest.mark.parametrize("flags", [[], EMULATION], ids=["fused", "emulated"])
@pytest.mark.parametrize("name", NAMES)
def test_float32(nybble, name, flags):
    sequences, expected, tolerance = known(name)
    long, *short = (nybble.logits(CHECKPOINTS / name, ids, *EXACT, *flags) for ids in sequences)
    assert worst_quarter(long, expected[: len(long)]) <= tolerance["long_float32"]
    assert np.median(distances(np.concatenate(short), expected[len(long) :])) <= tolerance["short_float32"]


@pytest.mark.parametrize(
    ("name", "most"),
    [("int8", 0.03), ("fp8", 0.08), ("mxfp8", 0.08), ("mxfp6", 0.08), ("nvfp4", 0.3), ("int4", 0.3), ("mxfp4", 0.35)],
)
def test_quantizing_at_load(nybble, device, name, most):
    (ids, *_), expected, _ = known("llama-bf16")
    model = CHECKPOINTS / "llama-bf16"
    emulated = nybble.logits(model, ids, "-q", name, *EXACT, *EMULATION)
    assert 1e-3 < worst_quarter(emulated, expected[: len(ids)]) < most
    assert worst_quarter(nybble.logits(model, ids, "-q", name, "--device", device), emulated) < 0.04


def test_the_same_bits_for_any_threads_and_chunks(nybble):
    for name in NAMES:
        runs = [
            nybble.logits(
                CHECKPOINTS / name, SHORT_IDS, "--device", "cpu", "--threads", threads, "--max-num-batched-tokens", rows
            )
            for threads, rows in [(1, 512), (3, 7), (2, 1)]
        ]
        assert all(np.array_equal(run, runs[0]) for run in runs), name


def test_every_name_of_awq_runs_the_same(nybble, device):
    flags = [[], ["-q", "awq"], ["-q", "awq_marlin"], ["--quantization=AUTO_AWQ"], ["-q", "int4"]]
    runs = [nybble.logits(CHECKPOINTS / "qwen2-awq-gemm", SHORT_IDS, "--device", device, *named) for named in flags]
    assert all(np.array_equal(run, runs[0]) for run in runs)


def test_activations_none_is_the_weight_only_model(nybble, tmp_path):
    copy = Copy("qwen3-quark-mxfp4-w4a4", tmp_path)
    copy.config["quantization_config"]["global_quant_config"]["input_tensors"] = None
    declared = CHECKPOINTS / "qwen3-quark-mxfp4-w4a4"
    for model, other, flag in [(declared, copy.save(), "none"), (copy.folder, declared, "mxfp4")]:
        assert np.array_equal(
            nybble.logits(model, SHORT_IDS, *EXACT, "--activations", flag), nybble.logits(other, SHORT_IDS, *EXACT)
        )


def test_activations_none_rounds_nothing_in_heads_routers_experts_or_drafters(nybble, tmp_path):
    model = Copy("gpt-oss-quark-router", tmp_path / "model")
    drafter = Copy("qwen3-quark-mxfp4-w4a4", tmp_path / "drafter")
    for copy in [model, drafter]:
        copy.config["quantization_config"]["exclude"] = []
    draft = {"model": str(drafter.save()), "num_speculative_tokens": 2}
    flags = [model.save(), "--load-format", "dummy", "-sc", json.dumps(draft)]

    def rounded(*more):
        return {
            row["name"] for row in nybble.json("explain", *flags, *more)["layers"] if "activations" in row["scheme"]
        }

    assert all(any(part in name for name in rounded()) for part in ["draft.model", "router", "experts"])
    assert "lm_head" in rounded() and rounded("--activations", "none") == set()


def test_activations_none_in_a_stored_head(nybble, tmp_path):
    copy = Copy("auto-round/head", tmp_path)
    config = copy.config["quantization_config"]
    config["act_bits"] = config["extra_config"]["lm_head"]["act_bits"] = 16
    unrounded = nybble.logits(CHECKPOINTS / "auto-round/head", SHORT_IDS, *EXACT, "--activations", "none")
    assert np.array_equal(unrounded, nybble.logits(copy.save(), SHORT_IDS, *EXACT))


@pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.up_proj", "self_attn.o_proj"])
def test_a_layer_stored_as_floats_stays_float_inside_a_fused_product(nybble, device, tmp_path, module):
    copy = Copy("qwen3-quark-mxfp4-w4a16", tmp_path)
    name = f"model.layers.1.{module}"
    _, (rows, _), packed = copy.tensors[f"{name}.weight"]
    codes = np.frombuffer(packed, np.uint8)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])[
        np.stack([codes & 15, codes >> 4], 1)
    ]
    scales = 2.0 ** (np.frombuffer(copy.tensors.pop(f"{name}.weight_scale")[2], np.uint8) - 127.0)
    weight = (values.reshape(-1, 32) * scales[:, None]).reshape(rows, -1).astype(np.float32)
    copy.tensors[f"{name}.weight"] = ("F32", weight.shape, weight.tobytes())

    (ids, *_), expected, tolerance = known("qwen3-quark-mxfp4-w4a16")
    assert worst_quarter(nybble.logits(copy.save(), ids, "--device", device), expected[: len(ids)]) <= tolerance["long"]
    explained = nybble("explain", copy.folder, "--json")
    assert f"skip list is wrong about 1 of the layers, such as {name}" in explained.stderr
    schemes = [row["scheme"] for row in json.loads(explained.stdout)["layers"] if row["name"].endswith(module)]
    assert schemes == ["mxfp4", "fp32"]


def test_a_stored_head_is_used_although_the_config_ties_it(nybble):
    model = CHECKPOINTS / "qwen3-fp16-yarn"
    tied = nybble.logits(model, SHORT_IDS, "--hf-overrides", '{"tie_word_embeddings": true}')
    assert np.array_equal(tied, nybble.logits(model, SHORT_IDS))


@pytest.mark.parametrize("name", ["llama-bf16", "qwen3-fp16-yarn", "qwen2-awq-gemm"])
def test_configs_as_people_save_them(nybble, tmp_path, name):
    copy = Copy(name, tmp_path)
    if rope := copy.config.pop("rope_parameters", None):
        copy.config["rope_theta"] = int(rope.pop("rope_theta"))
        copy.config["rope_scaling"] = {"type": rope.pop("rope_type").upper(), "beta_fast": None, **rope}
        copy.config |= {"torch_dtype": copy.config.pop("dtype"), "quantization_config": None}
    else:
        copy.config["quantization_config"] |= {"version": "GEMM", "quant_method": "AWQ", "backend": "autoawq"}
    copy.config |= {"comment": {"any": ["thing"]}, "head_dim": copy.config.get("head_dim")}
    copy.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = ("F32", [1], bytes(4))
    copy.tensors["model.layers.0.self_attn.k_proj.k_scale"] = ("F32", [], bytes(4))
    text = json.dumps(copy.config, indent=2).replace("\n", "\r\n")
    (copy.save() / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert np.array_equal(nybble.logits(copy.folder, SHORT_IDS), nybble.logits(CHECKPOINTS / name, SHORT_IDS))

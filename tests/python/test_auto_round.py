"""auto-round's rotations, beside the logits that auto-round itself gave."""

import json

import numpy as np
import pytest
from program import CHECKPOINTS, EXACT, SHORT_IDS, Copy, distances

VARIANTS = sorted(f"auto-round/{path.parent.name}" for path in CHECKPOINTS.glob("auto-round/*/expected.json"))
IN_PLACE = "llama-ar-int4-hadamard"
AMBIGUOUS = "auto-round/in-place-unfused"


def backend(name):
    return ["--hf-overrides", json.dumps({"quantization_config": {"rotation_config": {"backend": name}}})]


def distance(nybble, folder, *flags):
    sequences = json.loads((folder / "ids.json").read_text())
    ours = np.concatenate([nybble.logits(folder, ids, *EXACT, *flags) for ids in sequences])
    return np.median(distances(ours, np.load(folder / "logits.npy")))


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != AMBIGUOUS])
def test_logits(nybble, name):
    folder = CHECKPOINTS / name
    assert distance(nybble, folder) < 0.002

    def schemes(*flags):
        layers = nybble.json("explain", folder, "--platform", "h100", *flags)["layers"]
        assert not any(row["emulated"] for row in layers)
        return {(row["name"], row["scheme"].partition("rotation of")[2]) for row in layers}

    # Only the tensors show that this one was rotated in place.
    assert schemes() == schemes("--load-format", "dummy", *backend("inplace") * (name == "auto-round/in-place"))


def test_a_named_backend_wins_over_the_norms(nybble):
    assert distance(nybble, CHECKPOINTS / "auto-round/in-place", *backend("transform")) > 0.5


def test_backends_that_nothing_tells_apart_must_be_named(nybble):
    message = nybble.error("explain", CHECKPOINTS / AMBIGUOUS)
    assert "k_proj" in message and "inplace_hadamard" in message and backend("transform")[1] in message
    assert distance(nybble, CHECKPOINTS / AMBIGUOUS, *backend("inplace")) < 0.002


def test_backends_need_no_name_where_they_agree(nybble):
    unfused = json.dumps({"quantization_config": {"rotation_config": {"fuse_online_to_weight": False}}})
    assert distance(nybble, CHECKPOINTS / "auto-round/nvfp4", "--hf-overrides", unfused) < 0.002


def test_a_trained_matrix_is_used_as_stored(nybble, tmp_path):
    name = "auto-round/spinquant-random"
    copy = Copy(name, tmp_path)
    for key, (_, shape, data) in list(copy.tensors.items()):
        if key.endswith(("r1_matrix", "r4_matrix")):
            copy.tensors[key] = ("F32", shape, (np.frombuffer(data, np.int8) / 32**0.5).astype(np.float32).tobytes())
            copy.tensors[key.replace("matrix", "type")] = ("I32", [], np.int32(2).tobytes())
    ours, expected = (nybble.logits(folder, SHORT_IDS, *EXACT) for folder in [copy.save(), CHECKPOINTS / name])
    assert distances(ours, expected).max() < 1e-5


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (IN_PLACE, {"rotation_config": {"block_size": 48}}, "block_size does not divide the 64 inputs"),
        (IN_PLACE, {"rotation_config": {"hadamard_type": "inplace_random"}}, "hadamard_type is 'inplace_random'"),
        (IN_PLACE, {"rotation_config": "default"}, "rotation_config must be an object"),
        (IN_PLACE, {"rotation_config": None, "spinquant_config": {"r1": True}}, "missing tensors"),
        ("llama-ar-nvfp4", {"rotation_config": {"block_size": -1}}, "96, which is neither a power of two nor stored"),
        ("llama-ar-nvfp4", {"rotation_config": {"hadamard_type": "random_hadamard"}}, "q_proj.hadamard_matrix"),
        ("auto-round/random", {"rotation_config": None}, "unused tensor"),
        ("auto-round/spinquant", {"spinquant_config": None}, "unused tensors"),
        ("auto-round/spinquant", {"spinquant_config": {"rotation_size": 32}}, "spinquant_r1_size is 64, but"),
    ],
)
def test_what_cannot_be_applied_is_refused(nybble, name, changes, words):
    overrides = json.dumps({"quantization_config": changes})
    assert words in nybble.error("explain", CHECKPOINTS / name, "--hf-overrides", overrides)


@pytest.mark.parametrize("key", ["rotation_config", "spinquant_config"])
def test_rotations_that_auto_round_gets_wrong_or_leaves_outside(nybble, tmp_path, key):
    copy = Copy("gpt-oss-quark-router", tmp_path)
    copy.config["quantization_config"] = {"quant_method": "auto-round", "bits": 4, key: {"r4": True, "block_size": 32}}
    assert f"{key} would rotate" in nybble.error("explain", copy.save(), "--load-format", "dummy")
    outside = json.dumps({key: {"block_size": 32}})
    assert f"{key} asks for" in nybble.error("explain", CHECKPOINTS / "llama-bf16", "--hf-overrides", outside)

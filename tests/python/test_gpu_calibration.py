"""`nybble quantize --calibration` with a GPU's help, beside the same on the CPU alone."""

import json

import numpy as np
import pytest
from program import CHECKPOINTS, EXACT, LONG_IDS, distances

LLAMA = CHECKPOINTS / "llama-bf16"


@pytest.mark.parametrize(
    "recipe", ["-q int4 --quantize-embeddings=int4", "-q nvfp4 --static-activations", "-q mxfp4 --rotation 32"]
)
def test_it_is_as_close_to_the_floats_as_on_the_cpu(nybble, cuda, tmp_path, recipe):
    rows = np.random.default_rng(1).integers(4, 128, (90, 64)).tolist()
    (text := tmp_path / "ids.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    floats, errors = nybble.logits(LLAMA, LONG_IDS, *EXACT), {}
    for device in ("cpu", "auto"):
        done = nybble("quantize", LLAMA, tmp_path / device, *recipe.split(), "--calibration", text, "--device", device)
        assert ("with the GPU" in done.stderr) == (device == "auto")
        errors[device] = distances(nybble.logits(tmp_path / device, LONG_IDS, *EXACT), floats).mean()
    assert errors["auto"] == pytest.approx(errors["cpu"], rel=0.07)


def test_the_gpu_writes_the_text_and_a_run_repeats(nybble, cuda, tmp_path):
    for name in ("one", "other"):
        flags = ["-q", "int4", "--calibration", "self", "--calibration-tokens", 256, "--device", "cuda"]
        assert "KL divergence" in nybble("quantize", LLAMA, tmp_path / name, *flags).stdout
    for file in (tmp_path / "one").iterdir():
        assert file.read_bytes() == (tmp_path / "other" / file.name).read_bytes()


def test_a_gpu_that_is_asked_for_must_be_there(nybble, tmp_path):
    flags = ["-q", "int4", "--calibration", "self", "--device", "cuda"]
    message = nybble.error("quantize", LLAMA, tmp_path / "out", *flags, env={"CUDA_VISIBLE_DEVICES": ""})
    assert ("no NVIDIA GPU" in message or "without CUDA" in message) and not (tmp_path / "out").exists()

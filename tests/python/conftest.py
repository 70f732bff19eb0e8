import os
from pathlib import Path

import pytest
from program import CHECKPOINTS, Nybble

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def programs():
    """The folder of built programs."""
    return Path(os.environ.get("NYBBLE_BUILD", ROOT / "build")) / "bin"


@pytest.fixture(scope="session")
def smollm():
    """A real chat model, in the hub client's cache."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.fixture(scope="session")
def nybble(programs):
    return Nybble(programs / "nybble")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request, nybble):
    probe = nybble("explain", CHECKPOINTS / "llama-bf16", "--device", request.param, status=None)
    if request.param == "cuda" and probe.returncode:
        pytest.skip(f"GPU test skipped: {probe.stderr.strip()}")
    return request.param

import os
import sys
from pathlib import Path

import pytest
from program import CHECKPOINTS, ROOT, Nybble

pytest_plugins = ["hub_user"]

BUILD = Path(os.environ.get("NYBBLE_BUILD", ROOT / "build"))
# For the Python module, here and in the processes that tests start.
sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join([sys.path[0], *filter(None, [os.environ.get("PYTHONPATH")])])
# PoCL would compile each kernel a second time, for the size of its work-group. CMakePresets.json says the same.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# PyTorch's threads spin while they wait for each other, which is slow where other tests have the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def programs():
    """The folder of built programs."""
    return BUILD / "bin"


@pytest.fixture(scope="session")
def smollm():
    """A real chat model, in the hub client's cache."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.fixture(scope="session")
def nybble(programs):
    return Nybble(programs / "nybble")


def skip_without(nybble, device):
    probe = nybble("explain", CHECKPOINTS / "llama-bf16", "--device", device, status=None)
    if device != "cpu" and probe.returncode:
        pytest.skip(f"GPU test skipped: {probe.stderr.strip()}")
    return device


@pytest.fixture(scope="session", params=["cpu", "cuda", "opencl"])
def device(request, nybble):
    return skip_without(nybble, request.param)


@pytest.fixture(scope="session")
def cuda(nybble):
    return skip_without(nybble, "cuda")

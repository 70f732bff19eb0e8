"""A user of a mock hub, its fixtures, and ways to disturb what the hub sends."""

import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from mock_hub import MODEL, MockHub

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
CONFIGS = {"config.json", "quantize_config.json"}
TEXT = CONFIGS | {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
UNWANTED = {"README.md", "pytorch_model.bin", "consolidated.safetensors"}
SIZE = 300_000
IN_RANGES = {"RANGE_BYTES": "10000"}


@pytest.fixture
def hub():
    files = {name: json.dumps({"name": name}).encode() for name in TEXT | UNWANTED}
    hub = MockHub(files | {WEIGHTS: random.Random(0).randbytes(SIZE)})
    yield hub
    hub.stop()


class User:
    """Somebody with an empty home folder, whose hub is the mock."""

    def __init__(self, driver, home, hub):
        self.driver, self.home, self.hub = driver, home, hub
        self.cache = home / ".cache" / "huggingface" / "hub"
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1"}

    def start(self, model=MODEL, fetch="everything", revision="main", **variables):
        command, environment = [self.driver, model, fetch, revision], self.environment | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.home, env=environment, text=True, **pipes)

    def resolve(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output, self.log = process.communicate(timeout=120)
        assert process.returncode == 0, self.log
        return Path(output.strip())

    def error(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output, log = process.communicate(timeout=120)
        lines = [line for line in log.splitlines() if not line.startswith(("downloading", "note: "))]
        assert (process.returncode, output, len(lines)) == (1, "", 1), log
        return lines[0]

    def python(self, code, **variables):
        command = [sys.executable, "-c", f"import huggingface_hub as hf\nMODEL = {MODEL!r}\n{code}"]
        return subprocess.check_output(command, env=self.environment | variables, text=True).strip()

    def assert_holds(self, folder, names):
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == {n: self.hub.files[n] for n in names}


@pytest.fixture
def user(programs, tmp_path, hub):
    return User(programs / "hub_driver", tmp_path, hub)


@pytest.fixture
def no_network():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return {"HF_ENDPOINT": f"http://127.0.0.1:{listener.getsockname()[1]}"}


def shard(hub, names=SHARDS):
    weights = hub.files.pop(WEIGHTS)
    hub.files |= {name: weights[i::2] for i, name in enumerate(SHARDS)}
    hub.files[INDEX] = json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(names * 2)}}).encode()


def change_content(hub, name, change):
    """Passes each response that carries the file's bytes through `change`."""

    def tamper(request, status, headers, body):
        carries = request.method == "GET" and request.name == name and status in (200, 206)
        return change(status, headers, body) if carries else (status, headers, body)

    hub.tamper = tamper


def cut_after(count):
    return lambda status, headers, body: (status, headers | {"Content-Length": len(body)}, body[:count])


def interrupt(user, name, count):
    counts = iter([count])
    change_content(user.hub, name, lambda *response: cut_after(next(counts, 0))(*response))
    assert f"cannot download {name}" in user.error()
    change_content(user.hub, name, lambda *response: response)
    user.hub.requests.clear()

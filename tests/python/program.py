"""Runs the built program, and edits copies of the small checkpoints."""

import json
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
CHECKPOINTS = ROOT / "tests/checkpoints"
EMULATION = ["--linear-backend", "emulation", "--moe-backend", "emulation", "--attention-backend", "emulation"]
EXACT = ["--device", "cpu", "--dtype", "float32"]
# Prompts for the small models' vocabulary. The longer one passes their windows and fills several pages.
SHORT_IDS = list(range(3, 120, 3))
LONG_IDS = [int(token) for token in np.random.default_rng(0).integers(4, 128, 90)]


class Nybble:
    def __init__(self, path):
        self.path = path

    def __call__(self, *arguments, status=0, env=None, stdin=""):
        command = [self.path, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, input=stdin, env=os.environ | (env or {}))
        # Whether these are slow enough to show progress depends on the machine.
        done.stderr = re.sub(r"(?m)^(Loading|Checking layers) \[.*\n", "", done.stderr)
        assert status in (None, done.returncode), done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def error(self, *arguments, status=1, **options):
        """The one line that a failure prints."""
        done = self(*arguments, status=status, **options)
        assert done.stdout == ""
        assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1, done.stderr
        return done.stderr

    def logits(self, model, ids, *flags, env=None):
        with tempfile.TemporaryDirectory() as folder:
            self(
                "score",
                model,
                "--ids",
                "/dev/stdin",
                "--logits",
                f"{folder}/out.npy",
                *flags,
                stdin=json.dumps(ids),
                env=env,
            )
            return np.load(f"{folder}/out.npy")


class Copy:
    """A checkpoint of one file. Its tensors are name -> (dtype, shape, bytes)."""

    def __init__(self, name, folder):
        self.folder = Path(shutil.copytree(CHECKPOINTS / name, folder / Path(name).name))
        self.config = json.loads((self.folder / "config.json").read_text())
        self.tensors = {}
        for file in self.folder.glob("*.safetensors"):
            data = file.read_bytes()
            start = 8 + struct.unpack("<Q", data[:8])[0]
            for key, entry in json.loads(data[8:start]).items():
                if key != "__metadata__":
                    begin, end = entry["data_offsets"]
                    self.tensors[key] = (entry["dtype"], entry["shape"], data[start + begin : start + end])
        for file in self.folder.glob("model*"):
            file.unlink()

    def save(self):
        header, data = {}, b""
        for key, (dtype, shape, content) in self.tensors.items():
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
            data += content
        text = json.dumps(header).encode()
        (self.folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        return self.folder


def distances(ours, expected):
    assert ours.shape == expected.shape and np.isfinite(ours).all()
    return np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)

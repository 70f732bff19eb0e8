"""Commands that store files, on a real file system that is too small."""

import re
import resource
import subprocess

import pytest
from mock_hub import MODEL, MockHub
from program import CHECKPOINTS, Nybble

MEGABYTE = 1 << 20


class SmallDisk(Nybble):
    """Runs the program where a tmpfs of its own is mounted on a folder."""

    def __init__(self, nybble, folder, holder):
        super().__init__("nsenter")
        self.prefix = ["--target", holder.pid, "--user", "--mount", "--preserve-credentials", nybble.path]
        self.inside = folder
        self.outside = folder.parents[-1] / f"proc/{holder.pid}/root" / folder.relative_to("/")

    def __call__(self, *arguments, **options):
        done = super().__call__(*self.prefix, *arguments, **options)
        done.stderr = re.sub(r"(?m)^(Quantizing|downloading) .*\n", "", done.stderr)
        return done

    def fill(self, but=0):
        with (self.outside / "filler").open("wb", buffering=0) as file:
            file.truncate(max(0, file.write(bytes(2 * MEGABYTE)) - but))

    def empty(self):
        (self.outside / "filler").unlink()


@pytest.fixture
def disk(nybble, tmp_path):
    script = f'mount -t tmpfs -o size={2 * MEGABYTE} tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine lets no user mount a file system")
        yield SmallDisk(nybble, tmp_path, holder)


def test_a_download_keeps_what_it_has_and_resumes(disk, tmp_path_factory):
    source = CHECKPOINTS / "qwen3-fp16-yarn"
    hub = MockHub({name: (source / name).read_bytes() for name in ["config.json", "model.safetensors"]})
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(disk.inside)}
    (ids := tmp_path_factory.mktemp("input") / "ids.json").write_text("[1, 2, 3]")
    score = ["score", MODEL, "--ids", ids, "--device", "cpu"]

    def fill_once_it_has_begun(request, *response):
        if request.server == "storage":
            disk.fill(but=65536)
        return response

    hub.tamper = fill_once_it_has_begun
    assert "No space left on device" in disk.error(*score, env=env)
    hub.tamper = lambda _, *response: response
    disk.fill(but=8192)
    assert "is free in" in disk.error(*score, env=env)
    disk.empty()
    assert disk.json(*score, env=env) == disk.json("score", source, *score[2:])
    assert hub.downloads("model.safetensors")[-1].headers["Range"] == "bytes=65536-"
    hub.stop()


def test_quantize_leaves_nothing(disk):
    quantize = ["quantize", CHECKPOINTS / "llama-bf16", disk.inside / "out", "-q", "int8"]
    for room in [0, 4096, 100_000]:
        disk.fill(but=room)
        assert "No space left on device" in disk.error(*quantize)
        assert [file.name for file in disk.outside.iterdir()] == ["filler"]
        disk.empty()
    disk(*quantize)


def test_tune_keeps_the_old_tiles(disk, device):
    old = b'{"version": 1, "tiles": [{"n": 7, "tile": {"outputs": 64, "rows": 64}}]}'
    (disk.outside / "tiles.json").write_bytes(old)
    disk.fill()
    flags = ["--device", device, "--max-model-len", 64]
    done = disk(
        "tune", CHECKPOINTS / "qwen2-awq-gemm", *flags, env={"NYBBLE_TILES": f"{disk.inside}/tiles.json"}, status=1
    )
    assert done.stderr.endswith("tiles.json: No space left on device\n")
    assert sorted(file.name for file in disk.outside.iterdir()) == ["filler", "tiles.json"]
    assert (disk.outside / "tiles.json").read_bytes() == old


def test_a_limit_on_the_size_of_files_is_an_error_and_no_signal(nybble, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    command = [nybble.path, "quantize", CHECKPOINTS / "llama-bf16", tmp_path / "out", "-q", "int8"]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, []) and "File too large" in done.stderr


def test_quantize_fills_a_mount_point_or_leaves_it_empty(disk):
    (disk.outside / "lost+found").mkdir()
    quantize = ["quantize", CHECKPOINTS / "llama-bf16", disk.inside, "-q", "int8"]
    with (disk.outside / "lost+found/filler").open("wb", buffering=0) as file:
        file.write(bytes(2 * MEGABYTE - 100_000))
    assert "No space left on device" in disk.error(*quantize)
    assert [file.name for file in disk.outside.iterdir()] == ["lost+found"]
    (disk.outside / "lost+found/filler").unlink()
    disk(*quantize)
    assert disk.json("explain", disk.inside)["layers"]


def test_a_file_with_two_names_is_whole_after_a_full_disk(disk):
    """Its new content fits once, beside it, but not a second time."""
    (disk.outside / "logits.npy").write_text("old")
    (disk.outside / "other.npy").hardlink_to(disk.outside / "logits.npy")
    disk.fill(but=80_000)
    score = ["score", CHECKPOINTS / "llama-bf16", "--ids", "/dev/stdin", "--logits", disk.inside / "logits.npy"]
    assert "No space left on device" in disk.error(*score, stdin=str([5] * 100))
    assert (disk.outside / "other.npy").read_text() == "old"


def test_a_file_that_is_a_mount_point_is_written(disk, nybble, tmp_path_factory):
    """As in a container that is given one file of its host."""
    folder = tmp_path_factory.mktemp("bound")
    for name in ["host.npy", "guest.npy"]:
        (folder / name).write_text("old")
    script = 'mount --bind host.npy guest.npy && exec "$@"'
    score = [nybble.path, "score", CHECKPOINTS / "llama-bf16", "--ids", "/dev/stdin", "--logits", "guest.npy"]
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *score]
    subprocess.run(command, cwd=folder, input=b"[1, 2]", check=True)
    assert (folder / "host.npy").read_bytes().startswith(b"\x93NUMPY")
    assert sorted(file.name for file in folder.iterdir()) == ["guest.npy", "host.npy"]

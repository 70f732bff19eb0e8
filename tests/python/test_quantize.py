"""What `nybble quantize` writes: the codes of -q, in files that the dialect's own library reads."""

import json
import signal
import struct
import subprocess
import time

import numpy as np
import pytest
from program import CHECKPOINTS, EXACT, SHORT_IDS, Copy, distances

LLAMA = CHECKPOINTS / "llama-bf16"
RECIPES = [
    *(f"-q {name}" for name in ["mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8", "int8", "int4"]),
    "-q mxfp4 --activations mxfp4 --rotation 32",
    "-q mxfp4 --activations mxfp6",
    "-q mxfp6 --activations mxfp6 --rotation 64",
    "-q mxfp6 --activations fp8",
    "-q mxfp8 --activations mxfp8",
    "-q fp8 --activations fp8 --rotation 16",
    "-q int8 --activations int8",
    "-q int4 --rotation 32",
]


@pytest.fixture(scope="module", params=RECIPES)
def written(request, nybble, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized") / "model"
    nybble("quantize", LLAMA, folder, *request.param.split())
    return folder, request.param.split()


def test_it_gives_the_codes_of_quantizing_at_load(nybble, written):
    folder, flags = written
    assert np.array_equal(nybble.logits(folder, SHORT_IDS, *EXACT), nybble.logits(LLAMA, SHORT_IDS, *EXACT, *flags))


def test_the_dialects_own_library_reads_it(nybble, written):
    from producers import logits_by_producer

    folder, flags = written
    errors = distances(nybble.logits(folder, SHORT_IDS[:8], *EXACT), logits_by_producer(folder, SHORT_IDS[:8]))
    # Dynamic int8 puts the largest input of every token on a tie.
    assert np.median(errors) < (0.04 if flags[-2:] == ["--activations", "int8"] else 1e-4)


def test_a_rotation_changes_nothing_but_the_rounding(nybble):
    rotated = nybble.logits(LLAMA, SHORT_IDS, *EXACT, "-q", "int8", "--rotation", 64)
    assert 1e-3 < np.median(distances(rotated, nybble.logits(LLAMA, SHORT_IDS, *EXACT))) < 0.03


def test_neither_threads_nor_shards_change_the_codes(nybble, tmp_path):
    single = Copy("llama-bf16", tmp_path).save()
    for source, threads in [(LLAMA, 1), (single, 3)]:
        nybble("quantize", source, tmp_path / str(threads), "-q", "int4", "--threads", threads)
    assert len(list((tmp_path / "1").glob("*.safetensors"))) == 2
    assert Copy(tmp_path / "1", tmp_path / "a").tensors == Copy(tmp_path / "3", tmp_path / "b").tensors


def test_a_real_model_keeps_its_tokenizer_and_its_tied_head(nybble, smollm, tmp_path):
    done = nybble("quantize", smollm, tmp_path, "-q", "int8")
    assert "Quantizing [" in done.stderr
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]:
        assert (tmp_path / name).read_bytes() == (smollm / name).read_bytes()
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    with (tmp_path / "model.safetensors").open("rb") as file:
        assert "lm_head.weight" not in json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
    assert "Paris" in nybble("run", tmp_path, "What is the capital of France?", "--max-tokens", 16).stdout


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_checkpoint(nybble, smollm, tmp_path, how):
    command = ["quantize", smollm, tmp_path / "out", "-q", "int4", "--threads", "1"]
    with subprocess.Popen([nybble.path, *command], stderr=subprocess.DEVNULL) as run:
        while run.poll() is None and not list(tmp_path.glob(".out.partial/*")):
            time.sleep(0.001)
        run.send_signal(signal.SIGSTOP)
        assert "another process is writing" in nybble.error(*command)
        run.send_signal(how)
        run.send_signal(signal.SIGCONT)
    assert run.returncode == (1 if how == signal.SIGINT else -how)
    assert [path.name for path in tmp_path.iterdir()] == ([] if how == signal.SIGINT else [".out.partial"])
    assert not list(tmp_path.glob(".*/config.json"))
    nybble(*command)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_it_overwrites_nothing(nybble, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in nybble.error("quantize", LLAMA, tmp_path, "-q", "int8")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (CHECKPOINTS / "qwen2-awq-gemm", ["-q", "int4"], "is quantized already"),
        (LLAMA, ["-q", "awq"], "can be quantized to mxfp4, mxfp6"),
        (LLAMA, ["-q", "int4", "--rotation", 48], "48 is not a power of two"),
        (LLAMA, ["-q", "int4", "--rotation", 256], "does not divide the 128 inputs of model.layers.0.self_attn.q_proj"),
    ],
)
def test_what_cannot_be_written(nybble, tmp_path, model, flags, words):
    assert words in nybble.error("quantize", model, tmp_path / "out", *flags)
    assert not list(tmp_path.iterdir())


def test_a_weight_that_is_not_finite_is_named(nybble, tmp_path):
    copy = Copy("llama-bf16", tmp_path)
    dtype, shape, data = copy.tensors["model.layers.1.mlp.up_proj.weight"]
    copy.tensors["model.layers.1.mlp.up_proj.weight"] = (dtype, shape, data[:-2] + b"\x80\x7f")
    done = nybble("quantize", copy.save(), tmp_path / "out", "-q", "mxfp4", status=1)
    assert done.stderr.endswith("error: tensor model.layers.1.mlp.up_proj.weight is not finite\n")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("how", ["name", "link", "current"])
def test_a_folder_that_exists_is_filled_and_not_replaced(nybble, tmp_path, how):
    (out := tmp_path / "out").mkdir()
    out.chmod(0o2750)
    (tmp_path / "link").symlink_to("out")
    before = out.stat()
    target = {"name": out, "link": "../link/", "current": "."}[how]
    subprocess.run([nybble.path, "quantize", LLAMA, target, "-q", "int8"], cwd=out, check=True)
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert (tmp_path / "link").is_symlink() and not list(out.glob(".*"))
    assert nybble.json("explain", out)["layers"]


def test_a_link_to_a_folder_that_is_yet_to_be_made_stays(nybble, tmp_path):
    (tmp_path / "link").symlink_to("disk/out/")
    nybble("quantize", LLAMA, tmp_path / "link", "-q", "int8")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "disk/out/config.json").exists()


def test_only_a_models_files_are_copied(nybble, tmp_path):
    copy = Copy("llama-bf16", tmp_path)
    copy.config["auto_map"] = {"AutoModel": "modeling_x.Model"}
    names = (
        "tokenizer.json vocab.json merges.txt tiktoken.model generation_config.json chat_template.jinja README.md "
        "LICENSE LICENSE-MODEL License.txt NOTICE USE_POLICY.md preprocessor_config.json tools_x.py layers_x.py "
        "additional_chat_templates/tools.jinja"
    )
    wanted = dict.fromkeys(names.split(), "")
    wanted["tokenizer_config.json"] = json.dumps({"auto_map": {"AutoTokenizer": ["tokenization_x.Slow", None]}})
    wanted["tokenization_x.py"] = "import os\nfrom .tools_x import f\n"
    wanted["modeling_x.py"] = "from . import layers_x, tools_x\n"
    private = ".env .env.local .netrc .x.jinja id_rsa keys.json train.py train.jsonl licensed_users.txt license.key"
    source = copy.save()
    (source / "additional_chat_templates").mkdir()
    for name, text in (wanted | dict.fromkeys([*private.split(), "additional_chat_templates/.env"], "secret")).items():
        (source / name).write_text(text)
    (source / "COPYING").symlink_to(".env")

    done = nybble("quantize", source, out := tmp_path / "out", "-q", "int8")
    written = {str(file.relative_to(out)) for file in out.rglob("*") if file.is_file()}
    assert written == {*wanted, "config.json", "model.safetensors"}
    assert "note: not copied, since they are not known to be a model's files: COPYING, " in done.stderr

"""Bad input gets one line that names the cause."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from gguf import GGUFWriter
from program import CHECKPOINTS, Copy
from reciters import reciter

LLAMA = CHECKPOINTS / "llama-bf16"
AWQ = CHECKPOINTS / "qwen2-awq-gemm"
QUARK = "qwen3-quark-mxfp4-w4a4"


@pytest.fixture
def refusal(nybble):
    def refuse(model, *flags, ids="[1, 2, 3]", **options):
        return nybble.error("score", model, "--ids", "/dev/stdin", "--device", "cpu", *flags, stdin=ids, **options)

    return refuse


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file(refusal, tmp_path, kept):
    file = Copy(QUARK, tmp_path).save() / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    assert "model.safetensors is truncated" in refusal(file.parent)


def test_a_missing_shard(refusal, tmp_path):
    for name in ["config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors"]:
        shutil.copy(LLAMA / name, tmp_path)
    assert "model-00002-of-00002.safetensors: No such file" in refusal(tmp_path)


def test_a_renamed_tensor_is_named_as_missing_and_as_unused(refusal, tmp_path):
    copy = Copy(QUARK, tmp_path)
    copy.tensors["stray\nname"] = copy.tensors.pop("model.layers.1.mlp.up_proj.weight_scale")
    assert "missing tensor model.layers.1.mlp.up_proj.weight_scale; unused tensor stray\\nname" in refusal(copy.save())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM', an unknown architecture"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq', an unknown quantization method"),
        ({"quantization_config": {"quant_method": None}}, "quant_method is missing"),
        ({"quantization_config": {"version": "gemv_fast"}}, "'gemv_fast', a packing"),
        ({"quantization_config": {"bits": 8}}, "AWQ has 4 bits"),
        (
            {"quantization_config": {"group_size": 64}},
            "q_proj.qzeros is I32 [1, 16], but the config calls for I32 [2, 16]",
        ),
        ({"quantization_config": None}, "missing tensors model.layers.0.self_attn.q_proj.weight"),
        ({"num_hidden_layers": 1}, "unused tensors model.layers.1."),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "128"}, "hidden_size must be a whole number"),
        ({"vocab_size": 0}, "vocab_size must be from 1"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_scaling.type is 'dynamic'"),
    ],
)
def test_a_config_that_cannot_run(refusal, changes, words):
    assert words in refusal(AWQ, "--hf-overrides", json.dumps(changes))


def test_an_unknown_quark_algorithm_is_refused_and_not_skipped(refusal):
    changes = {"quantization_config": {"algo_config": [{"name": "svdquant"}]}}
    assert "'svdquant'" in refusal(CHECKPOINTS / QUARK, "--hf-overrides", json.dumps(changes))


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (AWQ, ["-q", "mxfp4"], "does not name this checkpoint"),
        (CHECKPOINTS / QUARK, ["-q", "awq_marlin"], "quantized with quark"),
        (LLAMA, ["-q", "awq"], "does not fit a checkpoint of floats"),
        (LLAMA, ["--linear-backend", "cpu_int8"], "q_proj: --linear-backend cpu_int8 cannot run it"),
        (LLAMA, ["--attention-backend", "cuda_paged"], "needs an NVIDIA GPU"),
        (LLAMA, ["--max-model-len", "1K"], "1024 is past the model's context of 512"),
        (LLAMA, ["--max_model_len", 2], "3 tokens is past the context of 2"),
        (LLAMA, ["--logits", "/no/such/folder/out.npy"], "cannot write /no/such/folder/out.npy"),
        (
            LLAMA,
            ["--load-format", "dummy", "--hf-overrides", '{"hidden_size": 999999, "vocab_size": 9999999}'],
            "needs",
        ),
        ("./no/such/model", [], "no/such/model"),
    ],
)
def test_flags_that_cannot_be_obeyed(refusal, model, flags, words):
    assert words in refusal(model, *flags)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        (json.dumps([1] * 513), "513 tokens is past the context of 512"),
        ("[1, 128]", "token id 128 is outside"),
        ("[1, -1]", "token id -1 is outside"),
        ("[1, 2.5]", "[1] must be a whole number"),
        ("[1, null]", "must be a list of token ids"),
        ("[]", "holds no tokens"),
        ("1 2 3", "is not valid JSON"),
    ],
)
def test_bad_ids(refusal, ids, words):
    assert words in refusal(LLAMA, ids=ids)


def test_non_finite_logits_fail_and_keep_the_old_file(nybble, device, tmp_path):
    copy = Copy(QUARK, tmp_path)
    dtype, shape, scales = copy.tensors["model.layers.0.mlp.down_proj.weight_scale"]
    copy.tensors["model.layers.0.mlp.down_proj.weight_scale"] = (dtype, shape, b"\xff" + scales[1:])
    (tmp_path / "out.npy").write_text("old")
    flags = ["--ids", "/dev/stdin", "--logits", tmp_path / "out.npy", "--device", device]
    assert "not finite" in nybble.error("score", copy.save(), *flags, stdin="[1, 2]")
    assert (tmp_path / "out.npy").read_text() == "old"


def test_no_network(refusal, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "127.0.0.1" in refusal("some/model", env={"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path)})


@pytest.mark.parametrize(
    "arguments",
    [
        ["frobnicate"],
        ["run"],
        ["run", LLAMA, "--threads", 0],
        ["run", LLAMA, "--temperature", "warm"],
        ["score", LLAMA],
        ["score", LLAMA, "--ids", "a", "--text", "b"],
        ["bench", LLAMA, "--device", "abacus"],
        ["bench-kernels", "--format", "int4", "--shape", "64"],
    ],
)
def test_wrong_usage(nybble, arguments):
    assert "--help" in nybble.error(*arguments, status=2)


@pytest.mark.parametrize(
    "target, is_allowed",
    [
        ("model/inner/file", True),
        ("hub/models--a--b/blobs/" + "e" * 64, True),
        ("hub/blobs/ee/" + "e" * 64, True),
        ("model-beside/file", False),
        ("blobs/file", False),
    ],
)
def test_a_shard_stays_inside_the_model_or_the_hub_cache(nybble, tmp_path, target, is_allowed):
    model = Path(shutil.copytree(CHECKPOINTS / "llama-bf16", tmp_path / "model"))
    shard = model / "model-00002-of-00002.safetensors"
    (tmp_path / target).parent.mkdir(parents=True)
    shard.symlink_to(shard.rename(tmp_path / target))
    (tmp_path / "link").symlink_to(model)
    if is_allowed:
        assert nybble.json("score", tmp_path / "link", "--ids", "/dev/stdin", stdin="[1, 2]")["tokens"] == 2
    else:
        assert f"names a link to {tmp_path / target}, outside" in nybble.error("explain", tmp_path / "link")


def test_bad_special_tokens_beside_a_given_template(nybble, tmp_path):
    reciter(tmp_path, ["Yes.", "<end>"], "", [])
    (tmp_path / "special_tokens_map.json").write_text("{")
    assert "special_tokens_map.json is not valid" in nybble.error(
        "run", tmp_path, "a", "--chat-template", tmp_path / "config.json"
    )


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["run", LLAMA, "What", "is", "gravity?"], "too many arguments (is gravity?): put quotes around a prompt"),
        (["run", LLAMA, "--system", "Be", "very", "brief"], "put quotes"),
        (["run", LLAMA, "Why?", "--temprature", 0], "unknown flag --temprature"),
        (["explain", "my", "model"], "put quotes around a value that has spaces"),
        (["chat", LLAMA], "chat is not a command"),
    ],
)
def test_stray_words(nybble, arguments, words):
    assert words in nybble.error(*arguments, status=2)


@pytest.mark.parametrize(
    "files, model, words",
    [
        (["m.gguf"], "m.gguf", "is a GGUF file"),
        (["sha256-1234"], "sha256-1234", "is a GGUF file"),
        (["M-Q4_K_M.GGUF"], "", "holds GGUF weights"),
        (["config.json", "m.gguf"], "", "holds GGUF weights"),
        (["config.json", "pytorch_model-00001-of-00002.bin"], "", "pickled weights"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "LoRA adapter"),
        (["blobs", "snapshots"], "", "entry of the Hugging Face cache"),
    ],
)
def test_what_is_no_checkpoint_is_named(nybble, tmp_path, files, model, words):
    for name in files:
        writer = GGUFWriter(tmp_path / name, "llama")
        writer.write_header_to_file()
        writer.close()
    for command in (["run"], ["serve", "--port", 0]):
        assert words in nybble.error(*command, tmp_path / model)


def test_a_gguf_file_beside_safetensors_does_no_harm(nybble, tmp_path):
    model = Path(shutil.copytree(LLAMA, tmp_path / "model"))
    (model / "model.gguf").write_text("GGUF")
    assert nybble.json("score", model, "--ids", "/dev/stdin", stdin="[1, 2]")["tokens"] == 2


@pytest.mark.parametrize(
    "name, words",
    [
        ("owner/Model-GGUF", "if it is GGUF, nybble reads safetensors"),
        ("owner/Model-GGUF:Q4_K_M", "if it is GGUF"),
        ("llama3:8b", "as Ollama's are"),
        ("https://hub.example/owner/model", "not the URL"),
        ("What is gravity?", "MODEL comes before any prompt"),
    ],
)
def test_names_from_other_programs(nybble, tmp_path, name, words):
    assert words in nybble.error("run", name, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})

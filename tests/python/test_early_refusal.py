"""A model that cannot run is refused before its weights are downloaded."""

import json

import pytest
from mock_hub import MODEL, MockHub
from program import CHECKPOINTS, ROOT
from reciters import reciter

CPU = ["--device", "cpu"]
COMMANDS = {
    "run": ["run", MODEL, "Hi", "--max-tokens", 1, *CPU],
    "serve": ["serve", MODEL, "--port", 0, *CPU],
    "score": ["score", MODEL, "--text", ROOT / "tests/drafters/README.md", *CPU],
    "bench": ["bench", MODEL, *CPU],
    "verify": ["verify", MODEL, *CPU],
}
HUGE = {"num_hidden_layers": 500, "hidden_size": 1 << 16, "intermediate_size": 1 << 20}


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return files_of(reciter(tmp_path_factory.mktemp("model"), ["one", "two"], "{{ messages[0].content }}", []))


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    hub = MockHub(dict(model))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    yield hub
    hub.stop()


def change_config(hub, changes):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | changes).encode()


def refusal(nybble, hub, *command):
    message = nybble.error(*command)
    assert "before the weights were downloaded" in message
    assert not [request.name for request in hub.downloads() if request.name.endswith(".safetensors")]
    return message


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command(nybble, hub, command):
    change_config(hub, HUGE)
    message = refusal(nybble, hub, *COMMANDS[command])
    assert "TB for weights" in message and "dummy" not in message
    assert "unknown architecture" in refusal(
        nybble, hub, *COMMANDS[command], "--hf-overrides", '{"architectures": ["T5Model"]}'
    )


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({"hidden_act": "gelu"}, [], "hidden_act is 'gelu'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], "unknown quantization method"),
        ({"quantization_config": {"quant_method": "awq", "bits": 3}}, [], "quantization_config.bits"),
        ({}, ["--max-model-len", 4096], "past the model's context"),
        ({}, ["--spec-method", "mtp"], "needs a model with a layer for multi-token"),
    ],
)
def test_every_cause(nybble, hub, changes, flags, words):
    change_config(hub, changes)
    assert words in refusal(nybble, hub, *COMMANDS["run"], *flags)


@pytest.mark.parametrize("command", ["run", "serve", "score"])
def test_a_tokenizer_that_cannot_be_read(nybble, hub, command):
    hub.files["tokenizer.json"] = hub.files["tokenizer.json"].replace(b'"BPE"', b'"Unigram"')
    assert "tokenizer.json" in refusal(nybble, hub, *COMMANDS[command])


def test_a_refused_model_runs_once_its_config_is_overridden(nybble, hub):
    change_config(hub, {"hidden_act": "gelu"})
    refusal(nybble, hub, *COMMANDS["run"])
    hub.requests.clear()
    nybble(*COMMANDS["run"], "--hf-overrides", '{"hidden_act": "silu"}')
    assert [request.name for request in hub.downloads()] == ["model.safetensors"]


def test_quantize_checks_a_sharded_source_and_its_target(nybble, hub, tmp_path):
    hub.files = files_of(CHECKPOINTS / "llama-bf16")
    quantize = ["quantize", MODEL, tmp_path / "out", "-q", "int8"]
    assert "not a power of two" in refusal(nybble, hub, *quantize, "--rotation", 48)
    assert "already exists" in refusal(nybble, hub, "quantize", MODEL, tmp_path, "-q", "int8")
    nybble(*quantize)


def test_a_drafter(nybble, hub):
    hub.files = files_of(ROOT / "tests/drafters/eagle3-llama")
    bench = ["--spec-model", MODEL, "--input-len", 4, "--output-len", 4, *CPU]
    assert "the drafter" in refusal(nybble, hub, "bench", CHECKPOINTS / "llama-bf16", *bench)
    assert nybble.json("bench", ROOT / "tests/drafters/target", *bench)["acceptance_length"] >= 1

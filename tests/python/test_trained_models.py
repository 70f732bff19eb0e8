"""Trained Granite models beside transformers, and the table of docs/models.md that says what has been checked."""

import json
import re
from pathlib import Path

import pytest
import tiny_gemmas
import tiny_models
import tiny_towers
import torch
from huggingface_hub import snapshot_download
from media_files import drawing, image_part
from producers import logits_by_producer
from program import CHECKPOINTS, ROOT
from serving import Server
from tokenizers import Tokenizer

ORACLE = json.loads((ROOT / "tests/oracles/granite.json").read_text())
SEEING = json.loads((ROOT / "tests/oracles/smolvlm.json").read_text())
CLASS_AS_PUBLISHED = {
    "Kimi_K25ForConditionalGeneration": "KimiK25ForConditionalGeneration",
    "Qwen3_5ForCausalLM": "Qwen3_5ForConditionalGeneration",
    "Qwen2_5OmniThinkerForConditionalGeneration": "Qwen2_5OmniForConditionalGeneration",
}


def download(name, *patterns):
    return Path(snapshot_download(name, allow_patterns=list(patterns)))


# transformers ran them in floats, so the second bound is what eight bits may cost.
@pytest.mark.parametrize(("flags", "bound"), [("--device cpu --dtype float32", 1e-4), ("-q int8", 0.02)])
@pytest.mark.parametrize("name", ORACLE["models"])
def test_perplexity(nybble, tmp_path, name, flags, bound):
    (tmp_path / "text").write_text(ORACLE["text"])
    folder = download(name, "*.json", "*.safetensors")
    result = nybble.json("score", folder, "--text", tmp_path / "text", *flags.split())
    assert result["tokens"] == ORACLE["models"][name]["tokens"]
    assert result["perplexity"] == pytest.approx(ORACLE["models"][name]["perplexity"], rel=bound)


def test_four_bits_beside_transformers_on_the_same_checkpoint(nybble, tmp_path):
    floats = download("ibm-granite/granite-4.0-350m", "*.json", "*.safetensors")
    nybble("quantize", floats, tmp_path / "int4", "-q", "int4")
    ids = Tokenizer.from_file(f"{floats}/tokenizer.json").encode(ORACLE["text"]).ids[:48]
    loss = torch.nn.functional.cross_entropy(
        torch.tensor(logits_by_producer(tmp_path / "int4", ids))[:-1], torch.tensor(ids[1:])
    )
    result = nybble.json("score", tmp_path / "int4", "--ids", "/dev/stdin", stdin=json.dumps(ids))
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=0.02)


def test_the_families_that_the_docs_leave_out_are_refused_by_their_cause(nybble):
    rows = re.findall(r"(?m)^- .*\(`(\w+)`\) needs (.*)\.$", (ROOT / "docs/models.md").read_text())
    assert rows
    for name, needs in rows:
        overrides = json.dumps({"architectures": [name]})
        assert f"it needs {needs}\n" in nybble.error("explain", CHECKPOINTS / "llama-bf16", "--hf-overrides", overrides)


def test_smolvlm_answers_about_pictures_as_transformers_does(nybble, device):
    if device == "opencl":
        pytest.skip("too slow on PoCL")
    folder = download(SEEING["model"], "*.json", "model.safetensors")
    with Server(nybble, folder, "--device", device, *(["--dtype", "float32"] if device == "cpu" else [])) as server:
        for case in SEEING["cases"]:
            parts = [*(image_part(drawing(name)) for name in case["pictures"]), {"text": case["question"]}]
            body = {"messages": [{"role": "user", "content": parts}], "mm_processor_kwargs": case["settings"]}
            reply = server.json("/v1/chat/completions", body | {"temperature": 0, "max_tokens": SEEING["max_tokens"]})
            assert reply["usage"]["prompt_tokens"] == case["prompt_tokens"]
            assert reply["choices"][0]["message"]["content"] == case["reply"]


def test_the_table_of_families_is_true(nybble, smollm):
    table = (ROOT / "docs/models.md").read_text().split("\n\n")[1]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    trained_in_table = {name: row[-1] for row in rows for name in re.findall(r"`(\w+)`", row[1])}

    refusal = nybble.error("explain", CHECKPOINTS / "llama-bf16", "--hf-overrides", '{"architectures": ["None"]}')
    assert {*trained_in_table} == {*re.findall(r"\w+For[A-Z]\w+", refusal)}

    def architecture_of(folder):
        return json.loads((folder / "config.json").read_text())["architectures"][0]

    checked = {name for name, _ in (tiny_models.EVERY_FAMILY | tiny_gemmas.GEMMAS).values()}
    checked |= {family.kind for family in tiny_towers.FAMILIES.values()}
    checked |= {architecture_of(path.parent) for path in CHECKPOINTS.glob("*/config.json")}
    assert {*trained_in_table} <= {CLASS_AS_PUBLISHED.get(name, name) for name in checked}

    names = [*ORACLE["models"], SEEING["model"]]
    trained = {architecture_of(download(name, "config.json")): name.split("/")[1] for name in names}
    trained[architecture_of(smollm)] = smollm.parents[1].name.split("--")[-1]
    assert {name: model for name, model in trained_in_table.items() if model != "no"} == trained

"""`nybble quantize` on the head and the embedding table, and the lookup of a quantized table."""

import json
import shutil

import pytest
import test_calibration
import tiny_models
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from producers import by_compressed_tensors, logits_by_producer
from program import EXACT, LONG_IDS, SHORT_IDS, distances
from safetensors.torch import save_file
from test_calibration import SELF, tensors_of

ids, llama = test_calibration.ids, test_calibration.llama  # Fixtures.


@pytest.mark.parametrize("recipe", [["-q", "int4", "--group-size", 32, *SELF], ["-q", "nvfp4"], ["-q", "mxfp6"]])
def test_a_quantized_head(nybble, tmp_path, recipe):
    source = tiny_models.save(tiny_models.build("mistral"), tmp_path / "floats")
    nybble("quantize", source, out := tmp_path / "out", "--quantize-head", *recipe)
    (rows, inputs), scales = tensors_of(source)["lm_head.weight"].shape, tensors_of(out)["lm_head.weight_scale"]
    assert scales.shape == (rows, inputs // (16 if "nvfp4" in recipe else 32))
    assert distances(nybble.logits(out, SHORT_IDS[:8], *EXACT), logits_by_producer(out, SHORT_IDS[:8])).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("llama", ["-q", "nvfp4", *SELF]), ("granite", ["-q", "int4"]), ("mistral", ["-q", "int8", "--quantize-head"])],
)
def test_a_quantized_embedding_table(nybble, llama, tmp_path, family, recipe):
    source = llama if family == "llama" else tiny_models.save(tiny_models.build(family), tmp_path / "floats")
    nybble("quantize", source, out := tmp_path / "out", "--quantize-embeddings", *recipe)
    written = tensors_of(out)
    assert written["model.embed_tokens.weight"].dtype == torch.int8
    assert ("lm_head.weight" in written) == (family == "granite")
    expected = logits_by_producer(out, SHORT_IDS[:8])
    for flags in ([], ["-tp", 2]):
        assert distances(nybble.logits(out, SHORT_IDS[:8], *EXACT, *flags), expected).max() < 1e-4


def with_unpacked_table(folder, copy):
    """transformers loads no packed table. So the producer's library unpacks it, and leaves all else as it is."""
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    groups = config["quantization_config"]["config_groups"]
    (key,) = (key for key, group in groups.items() if "model.embed_tokens" in group["targets"])
    scheme, tensors, prefix = QuantizationScheme(**groups.pop(key)), tensors_of(copy), "model.embed_tokens."
    packed = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
    packed["weight_scale"] = packed["weight_scale"].float()
    table = BaseCompressor.get_value_from_registry(scheme.format).decompress(packed, scheme)["weight"]
    config["quantization_config"]["ignore"].append("lm_head")
    (copy / "config.json").write_text(json.dumps(config))
    for file in copy.glob("model*"):
        file.unlink()
    save_file(tensors | {prefix + "weight": table}, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_table_in_int4(nybble, llama, ids, tmp_path, family):
    source = llama if family == "llama" else tiny_models.save(tiny_models.build(family), tmp_path / "floats")
    floats, errors = nybble.logits(source, LONG_IDS, *EXACT), []
    for name, more in {"plain": [], "fitted": ["--calibration", ids]}.items():
        nybble("quantize", source, out := tmp_path / name, "-q", "int8", "--quantize-embeddings=INT4", *more)
        # As llm-compressor does, a tied head stores nothing.
        assert any(name.startswith("lm_head") for name in tensors_of(out)) == (family == "granite")
        expected = logits_by_producer(with_unpacked_table(out, tmp_path / f"{name}-unpacked"), SHORT_IDS[:8])
        for flags in ([], ["-tp", 2]):
            assert distances(nybble.logits(out, SHORT_IDS[:8], *EXACT, *flags), expected).max() < 1e-4
        errors.append(distances(nybble.logits(out, LONG_IDS, *EXACT), floats).mean())
    assert family == "granite" or errors[1] < errors[0], "a tied table is fitted as the head"


@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4"])
def test_a_table_in_another_format(nybble, tmp_path, name):
    """The head's tensors stand in for the table's, which the config names by its class."""
    source = tiny_models.save(tiny_models.build("mistral"), tmp_path / "floats")
    nybble("quantize", source, out := tmp_path / "out", "-q", name, "--quantize-head")
    # transformers cannot load a packed table.
    model = by_compressed_tensors(out, {})
    model.model.embed_tokens.weight = model.lm_head.weight
    tensors = tensors_of(out)
    del tensors["model.embed_tokens.weight"]
    tensors |= {key.replace("lm_head", "model.embed_tokens"): t.clone() for key, t in tensors.items() if "head" in key}
    save_file(tensors, out / "model.safetensors")
    config = json.loads((out / "config.json").read_text())
    groups = config["quantization_config"]["config_groups"]
    groups["table"] = next(g for g in groups.values() if {"Linear", "lm_head"} & set(g["targets"])) | {
        "targets": ["Embedding"]
    }
    (out / "config.json").write_text(json.dumps(config))
    if name == "nvfp4":
        assert "cannot be looked up in NVFP4" in nybble.error("explain", out)
    else:
        expected = model(torch.tensor([SHORT_IDS[:8]])).logits[0].detach().numpy()
        assert distances(nybble.logits(out, SHORT_IDS[:8], *EXACT), expected).max() < 1e-4


def test_every_device_looks_up_a_quantized_table(nybble, llama, device, tmp_path):
    nybble("quantize", llama, out := tmp_path / "out", "-q", "int8", "--quantize-embeddings")
    ours, expected = (nybble.logits(out, SHORT_IDS[:8], *flags) for flags in (["--device", device], EXACT))
    assert distances(ours, expected).max() < 0.1

"""Nothing in a quantization config that changes the answer is ignored."""

import dataclasses
import inspect
import json
from copy import deepcopy

import pytest
from program import CHECKPOINTS, ROOT, Copy
from quantization_fields import GPTQ, MODELOPT, PLACES

FLAGS = ["--device", "cpu", "--threads", 1]


def fields_of(*classes):
    names = set()
    for one in classes:
        if hasattr(one, "model_fields"):
            names |= set(one.model_fields)
        elif one.__module__.startswith("transformers"):
            names |= set(inspect.signature(one.__init__).parameters) - {"self", "kwargs"}
        else:
            names |= {field.name for field in dataclasses.fields(one)}
    return names


def test_every_field_of_every_library_has_a_verdict():
    import transformers.utils.quantization_config as hf
    from compressed_tensors import config as sparsity
    from compressed_tensors import quantization as compressed
    from compressed_tensors import transform
    from quark.torch.export.config.config import JsonExporterConfig
    from quark.torch.export.main_export import quant_config_parser as quark_custom
    from quark.torch.quantization.config import config as quark

    fields = {
        "auto-round": fields_of(hf.AutoRoundConfig),
        "awq": fields_of(hf.AwqConfig, hf.GPTQConfig, quark_custom.AwqConfig),
        "gptq": fields_of(hf.GPTQConfig),
        "fbgemm_fp8": fields_of(hf.FbgemmFp8Config),
        "fp8": fields_of(hf.FineGrainedFP8Config, quark_custom.FP8Config),
        "mxfp4": fields_of(hf.Mxfp4Config),
        "compressed-tensors": fields_of(hf.CompressedTensorsConfig, compressed.QuantizationConfig),
        "compressed-tensors.sparsity": fields_of(sparsity.SparsityCompressionConfig),
        "compressed-tensors.group": fields_of(compressed.QuantizationScheme),
        "compressed-tensors.weights": fields_of(compressed.QuantizationArgs),
        "compressed-tensors.inputs": fields_of(compressed.QuantizationArgs),
        "compressed-tensors.transforms": fields_of(transform.TransformConfig),
        "compressed-tensors.transform": fields_of(transform.TransformScheme),
        "compressed-tensors.transform.apply": fields_of(transform.TransformArgs),
        "quark": fields_of(quark.QConfig),
        "quark.export": fields_of(JsonExporterConfig),
        "quark.layer": fields_of(quark.QLayerConfig),
        "quark.weight": fields_of(quark.QTensorConfig),
        "quark.inputs": fields_of(quark.QTensorConfig),
        "quark.rotation": fields_of(quark.RotationConfig),
        "quark.rotation.online": fields_of(quark.OnlineRotationConfig),
    }
    for name, recorded in json.loads((ROOT / "tests/oracles/quantization_fields.json").read_text())["fields"].items():
        fields[name] = fields.get(name, set()) | set(recorded.split())
    assert all(fields.values()) and set(fields) == {place.name for place in PLACES}
    for place in PLACES:
        fields[place.name] -= {*place.applied, *place.refused, *place.cache, *place.harmless_fields()}
    assert {name: left for name, left in fields.items() if left} == {}


class Probe:
    """A copy of a place's checkpoint, which is run with changes to that place."""

    def __init__(self, nybble, place, folder):
        self.nybble, self.place = nybble, place
        self.copy = Copy(place.checkpoint, folder)
        if place.edit:
            place.edit(self.copy.tensors)
        for side in self.copy.save().glob("*_config.json"):
            side.unlink()

    def write(self, changes):
        inner = quantization = deepcopy(self.place.config or self.copy.config["quantization_config"])
        for key in self.place.path:
            if isinstance(key, str) and inner.get(key) is None:
                inner[key] = {}
            inner = inner[key]
        inner |= self.place.given | changes
        config = self.copy.config | {"quantization_config": quantization}
        (self.copy.folder / "config.json").write_text(json.dumps(config))
        return self.copy.folder

    def plan(self, changes):
        layers = self.nybble.json("explain", self.write(changes), "--load-format", "dummy", *FLAGS)["layers"]
        return [(row["name"], row["scheme"], row["count"]) for row in layers]

    def scores(self, changes):
        """Of the stored weights, or the error that says how they do not fit."""
        flags = ["--ids", "/dev/stdin", "--load-format", "dummy" if self.place.config else "auto", *FLAGS]
        logits = self.copy.folder / "out.npy"
        done = self.nybble("score", self.write(changes), *flags, "--logits", logits, stdin="[3, 9, 27]", status=None)
        return done.stderr if done.returncode else logits.read_bytes()

    def error(self, changes, *flags):
        message = self.nybble.error("explain", self.write(changes), "--load-format", "dummy", *FLAGS, *flags)
        return message.split("config.json: ")[1].split(" ")[0].replace("[", ".").split(".")[1:]


@pytest.mark.parametrize("place", PLACES, ids=lambda place: place.name)
def test_each_verdict(nybble, tmp_path, place):
    probe = Probe(nybble, place, tmp_path)
    plan, scores = probe.plan({}), probe.scores({})
    for key, value in place.applied.items():
        assert probe.plan({key: value}) != plan or probe.scores({key: value}) != scores, key
    for key, value in place.refused.items():
        assert key in probe.error({key: value}), key
    for key, value in place.cache.items():
        assert key in probe.error({key: value}, "--kv-cache-dtype", "fp8"), key
    if place.cache or place.harmless:
        assert isinstance(scores, bytes)
        unread = dict.fromkeys(place.harmless_fields(), "anything")
        assert probe.scores(place.cache | unread) == scores


@pytest.mark.parametrize("place", {place.name: place for place in PLACES}.values(), ids=lambda place: place.name)
def test_unknown_keys_in_every_place(nybble, tmp_path, place):
    probe = Probe(nybble, place, tmp_path)
    innocent = {
        "note": {"dtype": 1},
        "transformers_version": "5",
        "protocol": 1,
        "late_algo": None,
        "late_transform": {},
    }
    assert probe.plan(innocent) == probe.plan({})
    assert "late_dtype" in probe.error({"late_dtype": "fp4"})


@pytest.mark.parametrize(
    ("key", "topic"),
    [
        ("onlineRotation", "a rotation"),
        ("rot_size", "a rotation"),
        ("use_hadamard", "a rotation"),
        ("transformer_transforms", "a transform"),
        ("Expert-Data-Type", "a data type"),
        ("expert_dtype", "a data type"),
        ("moe_quant_algo", "an algorithm"),
        ("ALGORITHM", "an algorithm"),
    ],
)
def test_names_that_stop_start_up(nybble, key, topic):
    overrides = json.dumps({"quantization_config": {key: "x"}})
    assert f"{key} speaks of {topic}" in nybble.error("explain", CHECKPOINTS / GPTQ, "--hf-overrides", overrides)


@pytest.mark.parametrize(
    ("name", "file", "path"),
    [
        (GPTQ, "quantize_config.json", []),
        (MODELOPT, "hf_quant_config.json", []),
        (MODELOPT, "hf_quant_config.json", ["quantization"]),
    ],
)
@pytest.mark.parametrize("alone", [False, True])
def test_side_files_are_checked_too(nybble, tmp_path, name, file, path, alone):
    copy = Copy(name, tmp_path)
    if alone:
        del copy.config["quantization_config"]
    side = json.loads((copy.folder / file).read_text())
    (side[path[0]] if path else side)["input_rotation"] = 64
    (copy.folder / file).write_text(json.dumps(side))
    assert f"{file}: {'.'.join([*path, 'input_rotation'])} speaks of" in nybble.error("explain", copy.save())


def test_fp8_inputs_are_not_rounded_where_quark_names_no_scheme(nybble):
    from quark.torch.export.main_export.quant_config_parser import FP8Config

    for scheme, rounded in [(None, False), ("dynamic", True)]:
        config = FP8Config(activation_scheme=scheme).to_dict() | {"export": {"pack_method": "reorder"}}
        flags = ["--load-format", "dummy", "--hf-overrides", json.dumps({"quantization_config": config})]
        layers = nybble.json("explain", CHECKPOINTS / "llama-bf16", *flags)["layers"]
        assert any("activations" in row["scheme"] for row in layers) == rounded

"""Writes quantization_fields.json: the keys of a quantization config that each library reads or writes.

    python tests/oracles/quantization_fields.py FOLDER...

The folders hold the unpacked wheels or sdists of auto-round, autoawq, gptqmodel, nvidia-modelopt and vllm. Their
sources are parsed and not run, since several need a GPU or another PyTorch. The libraries of requirements.txt are not
recorded: the tests ask those directly.
"""

import ast
import json
import sys
from pathlib import Path

VERSIONS = "auto-round 0.16.1, autoawq 0.2.9, gptqmodel 7.7.0, nvidia-modelopt 0.49.0, vllm 0.36.0"


def source(path, *names):
    """The definitions of those names in a file, or all of it. A method is written Class.method."""
    file = next(file for folder in sys.argv[1:] if (file := Path(folder, path)).exists())
    found = []
    for name in names or [""]:
        node = ast.parse(file.read_text())
        for part in filter(None, name.split(".")):
            node = next(child for child in node.body if getattr(child, "name", None) == part)
        found.append(node)
    return found


def fields(path, *classes):
    """Those of dataclasses and of pydantic models."""
    lines = [line for node in source(path, *classes) for line in node.body if isinstance(line, ast.AnnAssign)]
    return {line.target.id for line in lines if "ClassVar" not in ast.unparse(line.annotation)}


def keys_in(node, variables):
    def is_config(value):
        return ast.unparse(value) in variables

    if isinstance(node, ast.Subscript) and is_config(node.value):
        return [node.slice]
    if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
        return node.value.keys if is_config(node.targets[0] if isinstance(node, ast.Assign) else node.target) else []
    if isinstance(node, ast.Call) and node.args:
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "pop") and is_config(node.func.value):
            return node.args[:1]
        if len(node.args) > 1 and is_config(node.args[0]):  # getattr, and vLLM's get_from_keys
            return getattr(node.args[1], "elts", node.args[1:2])
    return []


def keys(variables, path, *names):
    """The constant keys that the code looks up in, or stores into, these variables."""
    nodes = [node for tree in source(path, *names) for node in ast.walk(tree)]
    found = [key for node in nodes for key in keys_in(node, variables.split())]
    return {key.value for key in found if isinstance(key, ast.Constant) and isinstance(key.value, str)}


GPTQMODEL = "gptqmodel/quantization/config.py"
VLLM = "vllm/model_executor/layers/quantization/"
ROTATIONS = "auto_round/algorithms/transforms/"
MODELOPT = "modelopt/torch/export/"
gptqmodel = fields(GPTQMODEL, "BaseQuantizeConfig", "PreProcessorConfig")
gptqmodel |= keys("QUANT_CONFIG_ARG_SYNONYMS QUANT_CONFIG_ARG_SYNONYMS_NEGATED", GPTQMODEL)
scheme = fields("auto_round/schemes.py", "QuantizationScheme")
rotation = fields(ROTATIONS + "base.py", "BaseRotationConfig")
exporters = [f"auto_round/export/export_to_autoround/{name}.py" for name in ["export", "export_to_fp8"]]

places = {
    "auto-round": scheme
    | fields("auto_round/compressors/base.py", "SerializedCompressorConfig")
    | keys("quantization_config", "auto_round/inference/convert_model.py")
    | {key for path in exporters for key in keys("quantization_config", path)}
    | keys("config", VLLM + "inc/inc.py", "INCConfig.from_config"),
    "auto-round.extra_config": scheme,
    "auto-round.rotation_config": rotation | fields(ROTATIONS + "hadamard/config.py", "RotationConfig"),
    "auto-round.spinquant_config": rotation
    | fields(ROTATIONS + "spinquant/preprocessor.py", "SpinQuantConfig")
    | keys("result", ROTATIONS + "spinquant/serialize.py", "_config_to_serializable"),
    "awq": fields("awq/models/_config.py", "AwqConfig")
    | gptqmodel
    | fields(GPTQMODEL, "AWQConfig")
    | keys("quantization_config", "auto_round/export/export_to_awq/export.py")
    | keys("config", VLLM + "auto_awq.py", "AutoAWQConfig.from_config"),
    "gptq": gptqmodel
    | fields(GPTQMODEL, "GPTQConfig")
    | keys("quantization_config", "auto_round/export/export_to_autogptq/export.py")
    | keys("config", VLLM + "auto_gptq.py", "AutoGPTQConfig.from_config"),
    "fp8": fields(GPTQMODEL, "FP8Config")
    | keys("config", VLLM + "fp8.py", "Fp8Config.from_config")
    | keys("config", VLLM + "modelopt.py", "ModelOptMxFp8Config.from_config"),
    "modelopt": keys("new_config input_config original_quantization_details", MODELOPT + "convert_hf_config.py")
    | keys("per_layer_config layer_config", MODELOPT + "quant_utils.py", "process_layer_quant_config")
    | keys("config quant_config", VLLM + "modelopt.py", "ModelOptQuantConfigBase.from_config")
    | keys("original_config", VLLM + "modelopt.py"),
    "modelopt.quantized_layers": keys("layer_config", MODELOPT + "quant_utils.py", "process_layer_quant_config")
    | keys("info layer_info recipe", VLLM + "modelopt.py", "ModelOptMixedPrecisionConfig"),
    "compressed-tensors": keys(
        "config", VLLM + "compressed_tensors/compressed_tensors.py", "CompressedTensorsConfig.from_config"
    ),
    "quark": keys("config self.quant_config", VLLM + "quark/quark.py", "QuarkConfig"),
}
recorded = {place: " ".join(sorted(key for key in found if key[0] != "_")) for place, found in places.items()}
Path(__file__).with_suffix(".json").write_text(json.dumps({"made_by": VERSIONS, "fields": recorded}, indent=1) + "\n")

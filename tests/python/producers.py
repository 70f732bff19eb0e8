"""Runs a checkpoint in fp32 with the library of its dialect."""

import json
from functools import partial
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM


def by_quark(folder):
    from quark.torch import import_model_from_safetensors

    skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    model = import_model_from_safetensors(skeleton, str(folder))
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.dtype == torch.bfloat16:
            tensor.data = tensor.data.float()
    return model


def by_compressed_tensors(folder, config):
    from compressed_tensors.compressors.nvfp4 import base as fp4
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    # By default the library rounds dequantized FP4 weights to bf16.
    with patch.object(fp4, "unpack_fp4_from_uint8", partial(fp4.unpack_fp4_from_uint8, dtype=torch.float32)):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        # The first call decompresses the weights.
        with torch.no_grad(), torch.autocast("cpu"):
            model(torch.tensor([[0]]))
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.float()
    # transformers leaves the online transforms out. The library builds its own matrix, which must be the stored one.
    if transforms := config.get("transform_config"):
        transforms = TransformConfig.model_validate(transforms)
        for scheme in transforms.config_groups.values():
            scheme.apply = [place for place in scheme.apply if place.is_online()]
        apply_transform_config(model, transforms)
        stored = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
        (name,) = (name for name in stored if name.endswith("_input.weight"))
        # Gemma 3's modules are renamed as they are loaded.
        assert model.state_dict()[name.replace("language_model.model.", "model.language_model.")].equal(stored[name])
    return model


def logits_by_producer(folder, ids):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    model = by_quark(folder) if config["quant_method"] == "quark" else by_compressed_tensors(folder, config)
    with torch.no_grad():
        return model.eval()(torch.tensor([ids]), use_cache=False).logits[0].numpy()

"""The writer of random gpt-oss checkpoints."""

import json

import pytest
import random_gpt_oss
import torch

PUBLISHED = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 201088,
}


@pytest.mark.parametrize(
    ("layers", "experts", "count", "size"), [(24, 32, 459, 13_761_264_768), (36, 128, 687, 65_248_815_744)]
)
def test_the_published_sizes(layers, experts, count, size):
    shards = random_gpt_oss.plan(PUBLISHED | {"num_hidden_layers": layers, "num_local_experts": experts})
    headers = [json.loads(random_gpt_oss.header(shard)[8:]) for shard in shards.values()]
    places = {name: entry["data_offsets"] for h in headers for name, entry in h.items() if name != "__metadata__"}
    assert len(places) == count
    assert sum(end - begin for begin, end in places.values()) == size
    assert max(end for _, end in places.values()) <= random_gpt_oss.SHARD_BYTES


def test_transformers_runs_it(tmp_path):
    from transformers import AutoModelForCausalLM, Mxfp4Config

    config = {
        "model_type": "gpt_oss",
        "num_hidden_layers": 2,
        "num_local_experts": 4,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "vocab_size": 50_000,  # so that the head is longer than a ring
        "quantization_config": {"quant_method": "mxfp4"},
    }
    random_gpt_oss.write(config, tmp_path, shard_bytes=10**6)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    model, problems = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=Mxfp4Config(dequantize=True), output_loading_info=True
    )
    assert not any(problems.values())
    layer = model.model.layers[1]
    for weight, inputs in [
        (layer.mlp.experts.gate_up_proj, 96),
        (layer.mlp.experts.down_proj, 160),
        (layer.self_attn.o_proj.weight, 256),
    ]:
        assert weight.float().std().item() == pytest.approx(inputs**-0.5, rel=0.05)
    assert len(model.lm_head.weight.float().unique(dim=0)) == config["vocab_size"]
    assert model(torch.arange(16)[None]).logits.float().std().item() == pytest.approx(1, rel=0.1)

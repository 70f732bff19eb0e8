"""Models that are built to recite one reply."""

import json

import numpy as np
from llama_cpp_sources import published_models
from program import CHECKPOINTS
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

WIDTH = 64


def reciter(folder, script, template, special):
    """A model whose blocks add nothing, and whose head maps each token of the script to the next."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(token, special=token in special) for token in dict.fromkeys(script + special)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)

    size, ids = tokenizer.get_vocab_size(), [tokenizer.token_to_id(token) for token in script]
    embedding, head = np.zeros((2, size, WIDTH), np.float32)
    for place, (token, successor) in enumerate(zip(ids, ids[1:], strict=False)):
        embedding[token, ids.index(token)] = 1
        head[successor, ids.index(token)] = (20 - ids[:place].count(token)) / WIDTH**0.5
    tensors = {"model.embed_tokens": embedding, "lm_head": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = np.ones(WIDTH, np.float32)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = np.zeros((WIDTH, WIDTH), np.float32)
    save_file({f"{name}.weight": tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    settings = json.loads((CHECKPOINTS / "llama-bf16/config.json").read_text())
    settings |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 1, "num_hidden_layers": 1}
    settings |= {"vocab_size": size, "tie_word_embeddings": False, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def gpt_oss(folder, template=None, end="<|return|>"):
    script = "assistant <|channel|> analysis <|message|> Hmm. <|end|> <|start|> assistant <|channel|> final <|message|>"
    script = [*script.split(), "Yes.", "Truly.", end, "Overrun."]
    template = template or (published_models() / "templates/openai-gpt-oss-120b.jinja").read_text()
    return reciter(folder, script, template, [token for token in script if token.startswith("<|")])


def agent(folder, tool, *arguments):
    """The arguments of `serve` for a model that thinks, speaks and makes one call, and is done once it has a result."""
    call = ["<tool_call>", f'{{"name": "{tool}", "arguments": ', *arguments[:-1], arguments[-1] + "}", "</tool_call>"]
    script = ["<reply>", "<think>", "Hmm.", "</think>", "Wait.", "More.", *call, "<|im_end|>"]
    script += ["<again>", "Done.", "<|im_end|>"]
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}{{ m.reasoning }}"
        "{{ m.tool_calls | default([]) | tojson }}{{ m.content }}{% endfor %}"
        "{{ '<again>' if 'tool' in messages | map(attribute='role') else '<reply>' }}"
        "{% if enable_thinking is false %}<think></think>{% endif %}"
    )
    flags = "--served-model-name local --tool-call-parser hermes --reasoning-parser qwen3 --device cpu --threads 1"
    return [reciter(folder, script, template, ["<reply>", "<again>", "<|im_middle|>", "<|im_end|>"]), *flags.split()]

"""`nybble run` on models that are built to recite one reply."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
from llama_cpp_sources import published_models
from program import CHECKPOINTS
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

WIDTH = 64
# A reciting model needs it to tell the second visit of a token from the first.
RECITE = ["--presence-penalty", "2", "--max-tokens", "30"]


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


def parts(done):
    """The reasoning and the answer of one reply."""
    return done.stderr[: done.stderr.rindex("[prompt: ")], done.stdout


@pytest.mark.parametrize("end", ["<|return|>", "<|call|>"])
def test_harmony(nybble, tmp_path, end):
    assert parts(nybble("run", gpt_oss(tmp_path, end=end), "Why?", *RECITE)) == ("Hmm.\n", "Yes.Truly.\n")


def test_stop_strings_cut_only_the_answer(nybble, tmp_path):
    done = nybble("run", gpt_oss(tmp_path), *RECITE, "--stop", ".", stdin="Why?\nHow?\n")
    assert done.stdout == "Yes\nYes\n"
    assert done.stderr.count("Hmm.\n") == done.stderr.count("reply: 11 tokens") == 2


def test_raw_splits_nothing(nybble, tmp_path):
    done = nybble("run", gpt_oss(tmp_path), "--raw", "<|start|>assistant", *RECITE)
    assert parts(done) == ("", "analysisHmm.assistantfinalYes.Truly.\n")


def test_history_keeps_only_the_answer(nybble, tmp_path):
    template = "{{ raise_exception(messages[1] | tojson) if messages[1] }}<|start|>assistant"
    done = nybble("run", gpt_oss(tmp_path, template), *RECITE, stdin="Why?\nHow?\n", status=1)
    assert '{"role": "assistant", "content": "Yes.Truly."}' in done.stderr


def test_reasoning_effort(nybble, tmp_path):
    run = ["run", tmp_path, "Why?", *RECITE, "--reasoning-effort"]
    gpt_oss(tmp_path)
    assert nybble(*run, "high").stdout == "Yes.Truly.\n"
    assert "low,medium,high" in nybble.error(*run, "utmost", status=2)
    assert "--raw" in nybble.error(*run, "low", "--raw", status=2)
    gpt_oss(tmp_path, "{{ raise_exception('got ' + reasoning_effort) }}")
    assert "got low" in nybble.error(*run, "low")
    gpt_oss(tmp_path, "{# reasoning_effort #}<|start|>assistant")
    assert "needs a chat template that uses reasoning_effort" in nybble.error(*run, "low")


def test_reasoning_is_dim_on_a_terminal(nybble, tmp_path):
    command = [nybble.path, "run", gpt_oss(tmp_path), "Why?", *RECITE]
    screen, terminal = pty.openpty()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"NO_COLOR": ""})
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as file:
        while b"[prompt: " not in shown:
            shown += file.read(4096)
    assert b"\x1b[2mHmm.\x1b[0m" in shown
    assert done.stdout == b"Yes.Truly.\n"


@pytest.mark.parametrize(
    ("script", "special"),
    [
        ("<think> Hmm. </think> Yes. <|im_end|> Overrun.", "<|im_middle|> <|im_end|>"),
        ("]~b] <mm:think> Hmm. </mm:think> Yes. [e~[ Overrun.", "]~b] [e~["),
    ],
)
def test_think_tags(nybble, tmp_path, script, special):
    model = reciter(tmp_path, script.split(), script.split()[0], special.split())
    assert parts(nybble("run", model, "Why?", *RECITE)) == ("Hmm.\n", "Yes.\n")

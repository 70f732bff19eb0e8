"""Writes tests/drafters/: a small Llama, EAGLE-3 drafters of it that speculators saved, and that package's logits.

speculators 0.9.0 needs an older transformers than the tests do, so run this in an environment of its own.
"""

import json
import os
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import numpy as np
import torch
import transformers as tf
from speculators.models.eagle3 import Eagle3DraftModel

os.chdir(Path(__file__).resolve().parents[1] / "drafters")

DRAFTS = 3
PROMPT, REPLY = 37, 40
SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 12, "layer_types": ["sliding_attention"]}
DRAFTERS = {
    "eagle3-llama": (
        tf.LlamaConfig(**SIZES, num_hidden_layers=1),
        {"draft_vocab_size": 96, "norm_before_residual": True},
    ),
    "eagle3-qwen3": (
        tf.Qwen3Config(**SIZES, num_hidden_layers=2),
        {"fc_norm": True, "norm_output": True, "target_layer_ids": [0, 3, 5, 7]},
    ),
    "eagle3-input-norm": (tf.LlamaConfig(**SIZES, num_hidden_layers=1, attention_bias=True), {"norm_before_fc": True}),
    "eagle3-sliding": (tf.Qwen3Config(**SIZES, **SLIDING, num_hidden_layers=1), {}),
}


def randomize(parameters):
    for name, tensor in parameters:
        deviation = 0.2 if tensor.ndim == 1 else (1 if "embed" in name else 0.7 * tensor.shape[-1] ** -0.5)
        tensor.data = tensor.data.normal_(1 if "norm" in name else 0, deviation).bfloat16().float()


@torch.no_grad()
def continued(target, ids, count):
    for _ in range(count):
        ids = torch.cat([ids, target(ids).logits[:, -1:].argmax(-1)], 1)
    return ids


@torch.no_grad()
def features(target, ids, layers):
    """transformers reports the last state after the final norm, and speculators trains on the one before it."""
    last = []
    hook = target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    states = [*target(ids, output_hidden_states=True).hidden_states[:-1], last[0]]
    hook.remove()
    return torch.cat([states[layer] for layer in layers], -1)


def draft_logits(drafter, states, ids):
    """[step][p]: from the state at p and the tokens from p + 1 to p + 1 + step."""
    logits = []
    hook = drafter.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0]))
    drafter(states, ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=DRAFTS)
    hook.remove()
    return logits


def train(drafter, target, texts, tokens):
    """Only so far that some drafts are right."""
    logit_of = torch.full([128], -100).scatter(0, tokens, torch.arange(len(tokens)))
    states = features(target, texts, drafter.target_layer_ids)
    optimizer = torch.optim.Adam([p for p in drafter.parameters() if p.requires_grad], 3e-3)
    for ids, own in zip(texts, states, strict=True):
        steps = enumerate(draft_logits(drafter, own[None, :-1], ids[None]))
        sum(
            torch.nn.functional.cross_entropy(s[PROMPT - 2 : -1 - i], logit_of[ids[PROMPT + i :]]) for i, s in steps
        ).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def expected_logits(drafter, target, ids, tokens):
    """[length of the reply so far - 1][draft], each draft being the likeliest token after the last."""
    states = features(target, ids, drafter.target_layer_ids)
    rounds = []
    for length in range(PROMPT + 1, PROMPT + REPLY):
        guess = torch.cat([ids[:, :length], torch.zeros(1, DRAFTS, dtype=torch.long)], 1)
        own = torch.cat([states[:, : length - 1], torch.zeros(1, DRAFTS, states.shape[-1])], 1)
        rounds.append([])
        for step in range(DRAFTS):
            rounds[-1].append(draft_logits(drafter, own, guess)[step][length - 2].numpy())
            guess[0, length + step] = tokens[rounds[-1][-1].argmax()]
    return np.array(rounds)


torch.manual_seed(0)
target = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, num_hidden_layers=7, eos_token_id=None)).eval()
randomize(target.named_parameters())
texts = continued(target, torch.randint(128, [150, PROMPT]), REPLY)
tf.AutoModelForCausalLM.from_config(target.config).bfloat16().save_pretrained(
    "target", state_dict={k: v.bfloat16() for k, v in target.state_dict().items()}
)
Path("target/ids.json").write_text(
    json.dumps({"prompt": texts[0, :PROMPT].tolist(), "reply": texts[0, PROMPT:].tolist()})
)

for name, (config, options) in DRAFTERS.items():
    options = {"draft_vocab_size": 128, "norm_before_residual": False} | options
    tokens = torch.randperm(128)[: options["draft_vocab_size"]].sort().values
    if len(tokens) < 128:
        options |= {"d2t": tokens - torch.arange(len(tokens)), "t2d": torch.isin(torch.arange(128), tokens)}
    drafter = Eagle3DraftModel.from_training_args(
        config, verifier_name_or_path="target", ttt_steps=DRAFTS, draft_attn_impl="eager", **options
    ).float()
    randomize((key, tensor) for key, tensor in drafter.named_parameters() if tensor.requires_grad)
    train(drafter, target, texts[1:], tokens)
    for tensor in drafter.parameters():
        tensor.data = tensor.data.bfloat16().float()
    expected = expected_logits(drafter, target, texts[:1], tokens)
    drafter.bfloat16().save_pretrained(name)
    np.save(f"{name}/logits.npy", expected)
    for code in Path(name).glob("*.py"):
        code.unlink()

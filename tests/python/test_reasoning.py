"""`nybble run` on models that are built to recite one reply."""

import os
import pty
import subprocess

import pytest
from reciters import gpt_oss, reciter

# A reciting model needs it to tell the second visit of a token from the first.
RECITE = ["--presence-penalty", "2", "--max-tokens", "30"]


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

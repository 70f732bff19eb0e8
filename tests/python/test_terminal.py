"""Text from a model, a checkpoint or a hub cannot drive a terminal, and a pipe gets a reply as it is."""

import json
import os
import pty
import re
import subprocess
import tty
from contextlib import suppress

import pytest
from mock_hub import MODEL, MockHub
from program import Copy
from reciters import reciter

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# As byte-level tokens spell them: ESC, BEL, CR, DEL, the two bytes of CSI, a tab and a line feed.
ESC, BEL, CR, DEL, CSI_LEAD, CSI_END, TAB, LF = "ěćčġÂĽĉĊ"
HOSTILE = [ESC, "]0;title", BEL, CR, DEL, CSI_LEAD, CSI_END, "31m", TAB, "red", LF, "end"]
RAW = "\x1b]0;title\a\r\x7f\x9b31m\tred\nend"
SHOWN = "\\x1b]0;title\\x07\\x0d\\x7f\\u009b31m\tred\nend"


def on_a_terminal(command, stream):
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: terminal}
    subprocess.run(command, **streams, env=os.environ | {"NO_COLOR": "1"}, check=True)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as file, suppress(OSError):
        while piece := file.read(4096):
            shown += piece
    return shown.decode()


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_reply_and_its_reasoning(nybble, tmp_path, stream):
    reply = HOSTILE if stream == "stdout" else ["<think>", *HOSTILE, "</think>", "Yes."]
    model = reciter(tmp_path, ["<|go|>", *reply, "<|im_end|>"], "{{ messages[0].content }}<|go|>", ["<|go|>"])
    command = [nybble.path, "run", model, "Hi", "--temperature", "0", "--max-tokens", str(len(reply))]
    shown = on_a_terminal(command, stream)
    assert SHOWN in shown and not CONTROL.search(shown)
    assert RAW.encode() in getattr(subprocess.run(command, capture_output=True, check=True), stream)


def test_errors_that_quote_a_checkpoint(nybble, tmp_path):
    from nybble import LLM

    copy = Copy("qwen2-awq-gemm", tmp_path)
    copy.tensors[RAW] = ("F32", [1], bytes(4))
    with pytest.raises(ValueError) as raised:
        LLM(copy.save(), device="cpu", skip_tokenizer_init=True)
    changes = json.dumps({"architectures": [RAW]})
    errors = [nybble.error("explain", copy.folder, *flags) for flags in ([], ["--hf-overrides", changes])]
    for message in [*errors, str(raised.value)]:
        assert "\\u009b31m" in message and not CONTROL.search(message)


def test_errors_that_quote_a_hub(nybble, tmp_path):
    hub = MockHub({})
    hub.tamper = lambda *_: (401, {"X-Error-Message": "Invalid credentials \x1b[2J \x9b2J"}, b"")
    message = nybble.error("explain", MODEL, env={"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)})
    hub.stop()
    assert "\\x1b[2J \\x9b2J" in message

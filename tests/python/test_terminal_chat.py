"""The chat of `nybble run`, typed at a pseudo-terminal."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import termios
from contextlib import suppress

import pytest
from reciters import reciter
from serving import wait_for

UP, LEFT, ALT_ENTER, CTRL_A, CTRL_C, CTRL_D, CTRL_R = "\x1b[A", "\x1b[D", "\x1b\r", "\x01", "\x03", "\x04", "\x12"
# The model never ends its reply to "Go on", and the template fails with all that it was given on "Show".
TEMPLATE = (
    "{{ raise_exception(messages | map(attribute='content') | join('|')) if messages[-1].content == 'Show' }}"
    "{% for m in messages %}{{ m.content }}{% endfor %}{{ '<on>' if messages[-1].content == 'Go on' else '<go>' }}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    script = ["<go>", "Yes.", "<|im_end|>", "<on>", "la ", "di ", "la "]
    folder = reciter(tmp_path_factory.mktemp("m"), script, TEMPLATE, ["<go>", "<on>", "<|im_end|>"])
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    return [folder, "--device", "cpu", "--threads", "1", "--hf-overrides", '{"max_position_embeddings": 200000}']


class Terminal:
    def __init__(self, command, folder):
        self.folder = folder
        self.screen, self.line = pty.openpty()
        termios.tcsetwinsize(self.line, (24, 80))
        env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "xterm", "LANG": "C"}
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.line)
        # A session of its own, so that the terminal turns Ctrl-C into a signal for it.
        self.process = subprocess.Popen(["setsid", "--ctty", *map(str, command)], **streams, env=env, cwd=folder)
        self.until_prompt()

    def until(self, pattern):
        shown = b""
        while not re.search(pattern, shown, re.S):
            assert select.select([self.screen], [], [], 60)[0], shown
            shown += os.read(self.screen, 1 << 16)
        return shown.decode(errors="replace")

    def until_prompt(self):
        shown = self.until(rb"\x1b\[\?2004h.*> ")
        # The prompt comes just before the editor takes over the keys.
        wait_for(lambda: not self.is_cooked())
        return shown

    def is_cooked(self):
        return termios.tcgetattr(self.screen)[3] & termios.ICANON

    def type(self, keys):
        os.write(self.screen, keys.encode())

    def send(self, keys):
        self.type(keys + "\r")
        return self.until_prompt()

    def saved(self):
        self.send("/save ~/my chat.json")
        return [(m["role"], m["content"]) for m in json.loads((self.folder / "my chat.json").read_text())["messages"]]

    def questions(self):
        return [content for role, content in self.saved() if role == "user"]

    def close(self):
        self.process.kill()
        self.process.wait()
        for descriptor in (self.screen, self.line):
            with suppress(OSError):
                os.close(descriptor)


@pytest.fixture
def start(nybble, model, tmp_path):
    terminals = []

    def open_one(*flags):
        terminals.append(Terminal([nybble.path, "run", *model, *flags], tmp_path))
        return terminals[-1]

    yield open_one
    for terminal in terminals:
        terminal.close()


def test_editing_and_history(start):
    chat = start("--history", "history")
    assert re.search(
        r"Yes\.\r\n\[prompt: 10 tokens, \d+ tokens/s; reply: 2 tokens, [\d.]+ tokens/s\]", chat.send("caf四 ok")
    )
    chat.send(f"{UP}{LEFT * 3}\x7fé{CTRL_A}Un ")
    chat.send(f"{CTRL_R}f四")
    assert chat.questions() == ["caf四 ok", "Un café ok", "caf四 ok"]
    chat.type(CTRL_D)
    assert chat.process.wait(60) == 0
    assert (chat.folder / "history").stat().st_mode & 0o777 == 0o600

    later = start("--history", "history")
    later.send(UP * 3)
    assert later.questions() == ["Un café ok"]


def test_history_never_overwrites_another_file(nybble, model, tmp_path):
    (tmp_path / "notes").write_text("Mine.\n")
    screen, line = pty.openpty()
    command = [nybble.path, "run", *model, "--history", tmp_path / "notes"]
    done = subprocess.run(command, stdin=line, capture_output=True, text=True, timeout=60)
    os.close(screen), os.close(line)
    assert "is not a readable history file" in done.stderr and (tmp_path / "notes").read_text() == "Mine.\n"


def test_a_message_may_have_several_lines(start):
    chat = start()
    code = "def f():\n\treturn 'é'\n\n/clear\n" + "# more\n" * 300
    chat.send("Fix: \x1b[200~" + code.replace("\n", "\r") + "\x1b[201~Thanks")
    chat.send(f"one{ALT_ENTER}two")
    chat.type("three\\\r")
    chat.until(rb"\. ")
    wait_for(lambda: not chat.is_cooked())
    chat.send("four")
    assert chat.questions() == [f"Fix: {code}Thanks", "one\ntwo", "three\nfour"]


def test_commands(start):
    chat = start("--system", "Old.")
    chat.send("/etc/hosts is what?")
    chat.send("/system Be brief.")
    assert "Be brief.|/etc/hosts is what?|Yes.|Show" in chat.send("Show")
    chat.send("/clear")
    chat.send(" /clear")
    assert chat.saved() == [("system", "Be brief."), ("user", " /clear"), ("assistant", "Yes.")]
    chat.send("/system")
    assert chat.saved()[0] == ("user", " /clear")
    for command, words in [("/sav", "no command /sav"), ("/save", "needs the name"), ("/save no/a", "no/a")]:
        assert re.search(f"error: .*{words}", chat.send(command))
    assert "/system TEXT" in chat.send("/help")
    chat.type("/exit\r")
    assert chat.process.wait(60) == 0


@pytest.mark.parametrize("flags", [[], ["-tp", 2]])
def test_ctrl_c_stops_a_reply_or_drops_a_line_and_no_more(start, flags):
    chat = start(*flags)
    chat.type("Go on\r")
    chat.until(b"la di la ")
    chat.type(CTRL_C)
    assert "[stopped; prompt: 6 tokens" in chat.until_prompt()
    chat.type(f"Never mind{LEFT}{CTRL_C}")
    chat.until_prompt()
    assert "Yes." in chat.send("Well?")
    question, partial, *rest = (content for _, content in chat.saved())
    assert (question, partial[:9], rest) == ("Go on", "la di la ", ["Well?", "Yes."])


def test_a_signal_leaves_the_terminal_as_it_was(start):
    chat = start()
    chat.process.terminate()
    assert chat.process.wait(60) == -signal.SIGTERM
    assert chat.is_cooked()


def test_old_turns_give_way_with_a_note(nybble, model):
    """A turn is 41 tokens. Of 256, a quarter is kept for the reply, and a trim frees half of what the turns had."""
    lines = [letter * 40 for letter in "abcdefg"]
    done = nybble("run", *model, "--max-model-len", 256, "--system", "S", stdin="\n".join([*lines, "Show"]), status=1)
    assert done.stdout == "Yes.\n" * 7
    assert [int(count) for count in re.findall(r"prompt: (\d+)", done.stderr)] == [42, 83, 124, 165, 83, 124, 165]
    assert re.findall(r"no longer sees the first (\d) of (\d) turns", done.stderr) == [("3", "4")]
    assert "|Yes.|".join(["S|" + lines[3], *lines[4:], "Show"]) in done.stderr
    assert "prompt: 165 tokens, 96 cached" in done.stderr


def test_a_message_that_cannot_fit_costs_no_turns(start):
    chat = start("--max-model-len", 64)
    chat.send("Hi")
    shown = chat.send("x" * 70)
    assert "context of 64 tokens" in shown and "no longer" not in shown
    assert "Hi|Yes.|Show" in chat.send("Show")

"""Kimi's tokenizer against the tiktoken library, with OpenAI's vocabulary standing in for Moonshot's."""

import base64
import json
import random
import shutil
from pathlib import Path

import pytest
import tiktoken
from test_tokenizer import EVERY_CHARACTER, FRAGMENTS, batches, random_texts, start_driver
from vocabularies import BEFORE_WORD, CONTRACTIONS, SPACES, o200k_file, o200k_ranks, vocabulary_folder

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
PATTERN = (
    rf"[\p{{Han}}]+|{BEFORE_WORD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{BEFORE_WORD}{UPPER}+{LOWER}*{CONTRACTIONS}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
)
# By their distance from the last rank.
NAMES = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 17: "<|im_middle|>", 22: "<think>", 255: "[PAD]"}
HAN = [
    "中文",
    "的",
    "汉字abc",
    "ABC漢",
    "々",
    "〇",
    "〆",
    "、",
    "⺀",
    "𠀀",
    "\U00016ff0",
    "日本語です",
    "2024年",
    "/\n/",
]
BYTES = [bytes([byte]) for byte in range(256)]
RUNS = ["a", "A", "ª", "ªA", " ", "\n", " \n", "7", "=", "字", "字a", "\u0301"]


def lines_of(tokens):
    return [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)]


def write_config(folder, first):
    names = {first + offset: {"content": name, "special": name != "<think>"} for offset, name in NAMES.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": names, "eos_token": "[EOS]"}))


class Kimi:
    def __init__(self, driver):
        self.driver = driver

    def ask(self, **request):
        print(json.dumps(request), file=self.driver.stdin, flush=True)
        return json.loads(self.driver.stdout.readline())

    def load(self, folder, ranks):
        write_config(folder, len(ranks))
        special = {NAMES.get(i, f"<|reserved_token_{len(ranks) + i}|>"): len(ranks) + i for i in range(256)}
        self.library = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
        self.facts = self.ask(load=str(folder))
        assert "error" not in self.facts

    def load_tokens(self, folder, tokens):
        (folder / "tiktoken.model").write_text("\n".join(lines_of(tokens)))
        self.load(folder, {token: rank for rank, token in enumerate(tokens)})

    def check(self, texts):
        for text in texts:
            same = self.ask(text=text, add_special_tokens=True)["ids"] == self.library.encode(
                text, allowed_special="all"
            )
            assert same, ascii(text[:2000])


@pytest.fixture
def small(programs):
    with start_driver(programs) as driver:
        yield Kimi(driver)


@pytest.fixture(scope="module")
def kimi(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    shutil.copy(o200k_file(), folder / "tiktoken.model")
    shutil.copy(vocabulary_folder("gpt-2") / "tokenizer.json", folder)  # which must lose
    with start_driver(programs) as driver:
        pair = Kimi(driver)
        pair.load(folder, o200k_ranks())
        yield pair


def test_random_texts(kimi):
    kimi.check(random_texts(4000, [*NAMES.values(), "<|reserved_token_200100|>", *HAN], FRAGMENTS + HAN))


def test_code_and_prose(kimi):
    root = Path(__file__).resolve().parents[2]
    kimi.check(file.read_text() for file in [root / "README.md", *root.glob("src/text/tokenizer/*")])


def test_decoding_every_token(kimi):
    assert (kimi.facts["size"], kimi.facts["eos"]) == (kimi.library.n_vocab, kimi.library.encode_single_token("[EOS]"))
    ids = list(range(kimi.library.n_vocab))
    same = "".join(kimi.ask(ids=ids, stop=[], skip_special_tokens=False)["texts"]) == kimi.library.decode(ids)
    assert same


def test_users_text_holds_no_special_tokens(kimi):
    text = "a<|im_end|><|reserved_token_200100|><think>"
    expected = kimi.library.encode(text, allowed_special={"<think>"}, disallowed_special=())
    assert kimi.ask(spans=[[text, True]])["ids"] == expected


@pytest.mark.parametrize("unit", RUNS)
def test_long_runs_take_linear_time(kimi, unit):
    kimi.check([unit * 5000 + "x"])
    # Quadratic work would take minutes.
    assert kimi.ask(text=unit * 300_000 + "!", add_special_tokens=False)["seconds"] < 10


def test_the_class_of_every_character(small, tmp_path):
    # Each probe merges with whatever byte stands beside it, so every cut shows in the ids.
    probes = [b"a", b"A", b"!", b"7", "字".encode()]
    pairs = [pair for probe in probes for byte in BYTES for pair in (probe + byte, byte + probe)]
    small.load_tokens(tmp_path, list(dict.fromkeys([*BYTES, "字".encode()[:2], *probes, *pairs])))
    # The planes between hold nothing, and those after are for private use.
    characters = EVERY_CHARACTER[:0x33000] + "".join(map(chr, range(0xE0000, 0xE0200)))
    small.check("".join(f"a{c}\n{c}Aa\n字{c}\n!{c}\n7{c}\n" for c in batch) for batch in batches(characters))


@pytest.mark.parametrize("seed", range(10))
def test_ranks_in_any_order(small, tmp_path, seed):
    rng = random.Random(seed)
    tokens = sorted({*BYTES, *(bytes(rng.choices(b"abc", k=rng.randint(2, 5))) for _ in range(60))})
    rng.shuffle(tokens)
    small.load_tokens(tmp_path, tokens)
    small.check(random_texts(200, fragments=list("aabbc ")))


def test_a_file_saved_on_windows(small, tmp_path):
    tokens = [*BYTES, b"ab", b"abc"]
    text = "\r\n \r\n".join(reversed(lines_of(tokens))) + "\r\n\r\n"
    (tmp_path / "tiktoken.model").write_bytes(text.encode("utf-8-sig"))
    small.load(tmp_path, {token: rank for rank, token in enumerate(tokens)})
    small.check(["abc abab\0[EOS]"])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        *[(line, "expected a token in base64") for line in ["YWI=", "YWI 256", "Y*I= 256", "==== 256", "YWI= -1"]],
        *[(line, "expected a token in base64") for line in ["YWI= 256x", "YWI= 256 1", "YWI= 99999999999"]],
        ("YWI= 300", "rank 300 in a file of only 257 tokens"),
        ("YWI= 7", "rank 7 is given twice"),
        ("YQ== 256", "the token already has rank 97"),
    ],
)
def test_a_damaged_line(small, tmp_path, line, problem):
    write_config(tmp_path, 257)
    (tmp_path / "tiktoken.model").write_text("\n".join([*lines_of(BYTES), "", line]))
    assert f"tiktoken.model, line 258: {problem}" in small.ask(load=str(tmp_path))["error"]


def test_files_that_are_incomplete(small, tmp_path):
    def error(tokens):
        (tmp_path / "tiktoken.model").write_text("\n".join(lines_of(tokens)))
        return small.ask(load=str(tmp_path))["error"]

    assert "tokenizer_config.json" in error(BYTES)
    write_config(tmp_path, 1000)
    assert "has no token for the byte 0x00" in error([])
    assert "is not among the 256 ids after the 256 tokens" in error(BYTES)

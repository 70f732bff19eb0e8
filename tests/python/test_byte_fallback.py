"""SentencePiece's kind of BPE against the `tokenizers` library. test_tokenizer.py has Gemma's vocabulary."""

import json
import random

import pytest
from gguf import GGUFReader, TokenType
from llama_cpp_sources import published_models
from test_tokenizer import EVERY_CHARACTER, Pair, batches, random_texts, start_driver
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from vocabularies import published_cases, vocabulary_folder, with_byte_fallback

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CHARACTERS = ["▁", "a", "b", "é", ">", "<"]


@pytest.fixture
def made(programs, tmp_path):
    def make(merges=(), added=()):
        tokens = dict.fromkeys([*BYTES, *CHARACTERS, "a b", *map("".join, merges)])
        tokenizer = with_byte_fallback(list(tokens), list(merges))
        tokenizer.add_tokens(list(added))
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        return Pair(driver, tmp_path)

    with start_driver(programs) as driver:
        yield make


def test_every_character_goes_there_and_back(programs):
    with start_driver(programs) as driver:
        pair = Pair(driver, vocabulary_folder("gemma-4"))
        for text in [*batches(EVERY_CHARACTER[:0x3400]), *batches(EVERY_CHARACTER[::97]), "<p> </p>  ▁ ▁x"]:
            ids = pair.expected(text)
            assert pair.encode(text) == ids
            assert pair.decode(ids) == pair.library.decode(ids, skip_special_tokens=False)


def test_a_character_in_bytes_is_streamed_whole(made):
    pair = made()
    assert pair.ask(ids=pair.expected("a 字"), stop=[], skip_special_tokens=True)["texts"] == [
        "a",
        " ",
        "",
        "",
        "字",
        "",
    ]


@pytest.mark.parametrize("seed", range(12))
def test_merges_across_spaces_and_of_bytes(made, seed):
    rng = random.Random(seed)
    tokens, merges = [*CHARACTERS[:4], *(["<0x63>", "<0xA0>"] if seed % 3 == 0 else [])], []
    for _ in range(4 + 2 * seed):
        merges.append((rng.choice(tokens[:12]), rng.choice(tokens[:12])))
        tokens = list(dict.fromkeys([*tokens, "".join(merges[-1])]))
    rng.shuffle(merges)
    made(merges).check(random_texts(200, fragments=list("aabbc  ▁éà")))


@pytest.mark.parametrize("seed", range(12))
def test_added_tokens_with_spaces(made, seed):
    rng = random.Random(seed)
    contents = rng.sample(["▁▁", "b a", " b", "<é>", "a▁", "\n\n", "<a>"], 4)
    options = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    added = [AddedToken(content, **{option: rng.random() < 0.4 for option in options}) for content in contents]
    pair = made([("▁", "b")], added)
    fragments = [*contents, *" \n▁ab."]
    pair.check(random_texts(200, fragments=fragments))
    ids = [pair.library.token_to_id(content) for content in contents]
    assert pair.decode(ids) == pair.library.decode(ids, skip_special_tokens=False)
    pair.library.encode_special_tokens = True
    for text in random_texts(100, fragments=fragments):
        assert pair.ask(spans=[[text, True]])["ids"] == pair.expected(text), ascii(text)


PREFIXES = [
    {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])},
    *(
        {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)}
        for scheme in ("first", "always", "never")
        for split in (False, True)
    ),
]


def with_prefix(tokens, merges, stages):
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, byte_fallback=True))
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("seed", range(3 * len(PREFIXES)))
def test_a_leading_space(made, tmp_path, seed):
    driver, rng = made().driver, random.Random(seed)
    merges = [("▁", "▁"), ("▁", "a"), ("b", "▁"), ("▁a", "b")]
    tokenizer = with_prefix([*BYTES, *CHARACTERS, *map("".join, merges)], merges, PREFIXES[seed % len(PREFIXES)])
    contents = ["<s>", "<e>", "x y", "y\n"]
    options = ["lstrip", "rstrip", "normalized", "special"]
    tokenizer.add_tokens([AddedToken(text, **{option: rng.random() < 0.4 for option in options}) for text in contents])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    pair = Pair(driver, tmp_path)
    assert pair.facts["strips"]
    for text in random_texts(200, fragments=[*contents, *"  \n▁ab字"]):
        ids = pair.expected(text)
        assert pair.encode(text) == ids, ascii(text)
        assert pair.decode(ids).removeprefix(" ") == pair.library.decode(ids, skip_special_tokens=False), ascii(text)


def test_phi_3(programs, tmp_path):
    from transformers.tokenization_utils_base import generate_merges

    fields = GGUFReader(published_models() / "ggml-vocab-phi-3.gguf").fields
    tokens, scores, kinds = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "scores", "token_type"))
    merges = generate_merges({token: i for i, token in enumerate(tokens)}, dict(zip(tokens, scores, strict=True)))
    tokenizer = with_prefix(tokens, merges, PREFIXES[0])
    marks = [token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.CONTROL]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False, rstrip=True) for token in marks])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with start_driver(programs) as driver:
        pair = Pair(driver, tmp_path)
        pair.check(random_texts(1000, pair.added))
        for text, ids in published_cases("phi-3"):
            assert pair.encode(text) == ids, ascii(text)


def test_no_merge_makes_markup_of_a_users_text(made):
    pair = made([("<", "é"), ("<é", ">")], [AddedToken("<é>", special=True, normalized=True)])
    ids = pair.ask(spans=[["a  ", False], [" <é>", True], ["<é>", False]])["ids"]
    assert [pair.library.id_to_token(token) for token in ids] == [*"a▁▁▁<é>", "<é>"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: file.update(normalizer=None), "unless the normalizer only replaces each space"),
        (lambda file: file.update(pre_tokenizer={"type": "Metaspace"}), "'Metaspace' is not supported"),
        (lambda file: file["decoder"]["decoders"].append({"type": "Strip"}), "'Strip' is not supported"),
        (lambda file: file["model"].update(ignore_merges=True), "ignore_merges is not supported"),
        (lambda file: file["model"]["vocab"].pop("<0xC3>"), "has no token <0xC3>"),
        (lambda file: file["model"]["vocab"].pop("▁"), "has no token U+2581"),
    ],
)
def test_other_kinds_are_refused_by_name(made, tmp_path, change, words):
    driver = made().driver
    document = json.loads((tmp_path / "tokenizer.json").read_bytes())
    change(document)
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    print(json.dumps({"load": str(tmp_path)}), file=driver.stdin, flush=True)
    assert words in json.loads(driver.stdout.readline())["error"]

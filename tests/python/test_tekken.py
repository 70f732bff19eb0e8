"""Mistral's tekken.json against tiktoken, which Mistral's library runs, and against transformers' conversion."""

import base64
import json

import pytest
import tiktoken
from test_tokenizer import Pair, random_texts, start_driver
from wheel_sources import mistral_vocabularies

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[THINK]"]


@pytest.fixture(scope="module")
def published():
    return json.loads((mistral_vocabularies() / "tekken_240911.json").read_bytes())


def shortened(published, **config):
    """The first ranks, with the list of special tokens that newer files have."""
    special = [{"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(SPECIAL)]
    config = published["config"] | {"default_vocab_size": 9000, "default_num_special_tokens": 20} | config
    return {"config": config, "vocab": published["vocab"][:10_000], "special_tokens": special}


def ask(driver, **request):
    print(json.dumps(request), file=driver.stdin, flush=True)
    return json.loads(driver.stdout.readline())


def test_the_published_file(programs, published, tmp_path):
    (tmp_path / "tekken.json").symlink_to(mistral_vocabularies() / "tekken_240911.json")
    ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in published["vocab"][:130_072]}
    library = tiktoken.Encoding(
        "tekken", pat_str=published["config"]["pattern"], mergeable_ranks=ranks, special_tokens={}
    )
    with start_driver(programs) as driver:
        facts = ask(driver, load=str(tmp_path))
        assert (facts["size"], facts["eos"]) == (131_072, 2)
        for text in random_texts(1000):
            expected = [1, 3, *(1000 + rank for rank in library.encode(text)), 9, 999]
            ids = ask(driver, text=f"[INST]{text}[TOOL_CALLS]<SPECIAL_999>", add_special_tokens=True)["ids"]
            assert ids == expected, ascii(text)


def test_it_and_its_conversion_give_the_same_ids(programs, published, tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    own = tmp_path / "own"
    own.mkdir()
    (own / "tekken.json").write_text(json.dumps(shortened(published)))
    MistralConverter(str(own / "tekken.json")).converted().save(str(tmp_path / "tokenizer.json"))
    with start_driver(programs) as driver:
        pair = Pair(driver, tmp_path)
        pair.check(random_texts(500, SPECIAL))
        pair.ask(load=str(own))
        pair.check(random_texts(500, SPECIAL))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"default_vocab_size": 20_000}, "default_vocab_size does not fit 20 special tokens and 10000 ranks"),
        ({"default_vocab_size": 100}, "has no token for the byte 0x50"),
        ({"default_num_special_tokens": 4}, "is not among the 4 special tokens"),
        ({"default_num_special_tokens": 10**9}, "must be from 3 to"),
        ({"pattern": "("}, "pattern cannot be used"),
    ],
)
def test_a_bad_file_is_refused(programs, published, tmp_path, config, words):
    (tmp_path / "tekken.json").write_text(json.dumps(shortened(published, **config)))
    with start_driver(programs) as driver:
        assert words in ask(driver, load=str(tmp_path))["error"]

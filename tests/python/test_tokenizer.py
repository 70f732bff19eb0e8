"""The tokenizer against the `tokenizers` library."""

import json
import random
import subprocess
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from vocabularies import BUILDERS, PATTERNS, published_cases, splitting, vocabulary_folder

FRAGMENTS = [
    *["Hello", " world", "HTTPServer", "camelCase", "it's", "WE'LL", "I'M", "'Re", "'\u017f", "'\ufb06", "'\u212a"],
    *["naïve", "Straße", "İstanbul", "ǅungla", "Привет", "Ελληνικά", "你好，世界。", "こんにちはカタカナー", "한국어"],
    *["مرحبا", "שָׁלוֹם", "नमस्ते", "สวัสดี", "தமிழ்", "Tiếng Việt", "ｆｕｌｌ", "ﬁ", "\ufdfa", "㍿", "\U00031350"],
    *["0", "42", "1234567", "3.14", "٣٤٥", "²", "Ⅷ", "½", "\U00011de0"],
    *["def f(x):", "->", "!=", "//", "/*", "{}", "();", "...", "$", "_", "-", "'", '"', "\\", "<", ">", "<|", "|>"],
    *["😀", "👩\u200d👩\u200d👧", "👍🏽", "🇯🇵", "❤\ufe0f", "\U0001fae8", "\U0001fae9"],
    *["e\u0301", "\u0301", "\u0323", "\u0338", "\u0344", "\u0f73", "\u1100", "\u1161", "\u11a7", "\u11a8", "\u212b"],
    *[" ", " ", "  ", "    ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", "\v", "\f", "\x1c", "\x1f", "\x85", "\xa0"],
    *["\u180e", "\u2003", "\u200b", "\u2028", "\u2029", "\u202f", "\u3000", "\ufeff"],
    *["\0", "\x04", "\x7f", "\xad", "\ufffd", "\uffff", "\ue000", "\u0378", "\U000e0001", "\U000f0000", "\U0010ffff"],
]
EVERY_CHARACTER = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)


def random_texts(count, extra=(), fragments=FRAGMENTS):
    rng = random.Random(1)
    for _ in range(count):
        pool = rng.sample(fragments, rng.randint(2, min(12, len(fragments)))) + rng.sample(extra, min(len(extra), 2))
        yield "".join(rng.choices(pool, k=rng.randint(0, 24)))


def batches(text, size=2000):
    return (text[start : start + size] for start in range(0, len(text), size))


class Pair:
    """Our tokenizer and the library's, loaded from one folder."""

    def __init__(self, driver, folder):
        self.driver = driver
        self.library = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.facts = self.ask(load=str(folder))
        self.added = [token.content for token in self.library.get_added_tokens_decoder().values()][:20]

    def ask(self, **request):
        print(json.dumps(request), file=self.driver.stdin, flush=True)
        reply = json.loads(self.driver.stdout.readline())
        assert "error" not in reply
        return reply

    def encode(self, text, add_special_tokens=False):
        return self.ask(text=text, add_special_tokens=add_special_tokens)["ids"]

    def expected(self, text, add_special_tokens=False):
        return self.library.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids, stop=(), skip_special_tokens=False):
        return "".join(self.ask(ids=ids, stop=stop, skip_special_tokens=skip_special_tokens)["texts"])

    def check(self, texts, add_special_tokens=False):
        for text in texts:
            same = self.encode(text, add_special_tokens) == self.expected(text, add_special_tokens)
            assert same, ascii(text[:2000])


def start_driver(programs):
    command = [programs / "tokenizer_driver"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")


@pytest.fixture(scope="module", params=["smollm", *BUILDERS])
def real(request, programs):
    name = request.param
    with start_driver(programs) as driver:
        pair = Pair(driver, request.getfixturevalue(name) if name == "smollm" else vocabulary_folder(name))
        yield pair


@pytest.fixture
def made(programs, tmp_path):
    """Makes a tokenizer of single bytes. By default it puts a space before each piece, which shows every cut."""

    def make(*steps, added=(), model=None, **stages):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(model or models.BPE({token: index for index, token in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, splitting([], add_prefix_space=True)])
        tokenizer.decoder = decoders.ByteLevel()
        for name, stage in stages.items():
            setattr(tokenizer, name, stage)
        tokenizer.add_tokens(list(added))
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        return Pair(driver, tmp_path)

    with start_driver(programs) as driver:
        yield make


@pytest.fixture(scope="module")
def assigned():
    """Every character that the library's patterns know, but for private use."""
    keep = pre_tokenizers.Split(Regex(r"[\p{Cn}\p{Co}]+"), "removed")
    return "".join(run for run, _ in keep.pre_tokenize_str(EVERY_CHARACTER))


def test_random_texts(real):
    real.check(random_texts(2000, real.added))
    real.check(random_texts(50, real.added), add_special_tokens=True)


def test_size(real):
    assert real.facts["size"] == real.library.get_vocab_size()


@pytest.mark.parametrize("name", ["gpt-2", "qwen2", "qwen35", "llama-bpe", "deepseek-coder", "gemma-4"])
def test_published_ids(programs, name):
    with start_driver(programs) as driver:
        pair = Pair(driver, vocabulary_folder(name))
        cases = published_cases(name)
        assert len(cases) > 40
        for text, ids in cases:
            # Qwen3.5's were recorded without its NFC.
            if name != "qwen35" or unicodedata.is_normalized("NFC", text):
                assert pair.encode(text) == ids, ascii(text)


def test_long_runs(real):
    real.check(unit * 5000 + "x" for unit in ["a", "A", " ", "\n", " \n", "7", "=", "ab", "字", "\u0301\u0323"])


def test_decoding_every_token(real):
    ids = list(range(real.facts["size"] + 10))
    if real.library.model.byte_fallback:
        # The library replaces a whole run of such bytes if a part is no UTF-8, which no stream can know in time.
        ids = sorted({*ids} - {real.library.token_to_id(f"<0x{byte:X}>") for byte in range(0x80, 0x100)})
    for skip in (False, True):
        same = real.decode(ids, skip_special_tokens=skip) == real.library.decode(ids, skip_special_tokens=skip)
        assert same


def test_users_text_holds_no_special_tokens(real):
    real.library.encode_special_tokens = True
    try:
        for text in random_texts(300, real.added):
            assert real.ask(spans=[[text, True]])["ids"] == real.expected(text), ascii(text)
    finally:
        real.library.encode_special_tokens = False


def test_span_borders_change_nothing_else(real):
    rng = random.Random(2)
    special = next(token.content for token in real.library.get_added_tokens_decoder().values() if token.special)
    for text in random_texts(300):
        cuts = sorted(rng.choices(range(len(text) + 1), k=3))
        spans = [[text[begin:end], rng.random() < 0.5] for begin, end in zip([0, *cuts], [*cuts, None], strict=True)]
        ids = real.ask(spans=[[special, False], *spans, [special, False]])["ids"]
        assert ids == real.expected(special + text + special), ascii(spans)


def test_eos(programs, smollm):
    from transformers import AutoTokenizer

    with start_driver(programs) as driver:
        assert Pair(driver, smollm).facts["eos"] == AutoTokenizer.from_pretrained(smollm).eos_token_id


def test_decoding_invalid_bytes(made):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    pair = made()
    edges = b"a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff"
    pool = [pair.library.token_to_id(bytes_to_unicode()[byte]) for byte in edges]
    rng = random.Random(3)
    for _ in range(3000):
        ids = rng.choices(pool, k=rng.randint(1, 8))
        assert pair.decode(ids) == pair.library.decode(ids)


@pytest.mark.parametrize("family", PATTERNS)
def test_published_patterns(made, family):
    made(pre_tokenizer=splitting(PATTERNS[family], add_prefix_space=True)).check(random_texts(1500))


@pytest.mark.parametrize(
    "members",
    [
        # Together, these tell all the categories of the published patterns apart.
        r"[\p{Lu}\p{Lt}\p{M}\p{P}\s]",
        r"[\p{Ll}\p{M}\p{N}\s]",
        r"[\p{Lm}\p{Lo}\p{N}\p{P}\s]",
        r"[\p{S}\d]",
        r"\p{Han}",
        r"(?i:s|t|r|e|v|m|l|d)",
    ],
)
def test_classes_of_every_character(made, assigned, members):
    made(pre_tokenizers.Split(Regex(members + "+"), "removed")).check(batches(assigned))


def test_digits_of_every_character(made, assigned):
    made(pre_tokenizers.Digits(individual_digits=False)).check(batches(assigned))


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_forms(made, assigned, form):
    pair = made(normalizer=getattr(normalizers, form)())
    pair.check(batches(assigned + unicodedata.normalize("NFD", assigned)))
    marks = [character for character in assigned if unicodedata.category(character) in ("Mn", "Mc", "Cn")]
    pair.check(batches("".join(f"a\u0345{mark}\u0334\u0301" for mark in marks)))
    pair.check(["\U000105d2\u0307 \U00011382\U000113c9 \U00016d63\U00016d67 가\u11a7"])
    parts = {part for character in assigned for part in unicodedata.normalize("NFD", character)[1:]}
    pair.check(random_texts(3000, list("aAeoαω가ᄀ\u0b47\u0cc6\u0dd9\u0f71\u09c7か"), sorted(parts)))


def test_sequence_of_normal_forms(made):
    made(normalizer=normalizers.Sequence([normalizers.NFKD(), normalizers.NFC()])).check(random_texts(300))


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"])
def test_split_behaviors(made, behavior, invert):
    expressions = ["a", "a+|b", "a*", "", "(?=b)", r"\s+$", "^.", r"[]a]\u0062|\x2e", r"\x{e9}\D"]
    for pattern in ["a.", *map(Regex, expressions)]:
        pair = made(pre_tokenizers.Split(pattern, behavior, invert))
        pair.check(random_texts(100, fragments=list("aab.é] \r\n")))


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_byte_level_after_digits(made, add_prefix_space):
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space)]
    made(pre_tokenizer=pre_tokenizers.Sequence(steps)).check(random_texts(300))


@pytest.mark.parametrize("seed", range(30))
def test_added_token_options(made, seed):
    rng = random.Random(seed)
    contents = rng.sample(["<a>", "<a>>", "a>", "ab", "b", "é", "e\u0301b", "ﬁ", "<字>", "a b"], 5)
    options = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    added = [AddedToken(content, **{option: rng.random() < 0.4 for option in options}) for content in contents]
    pair = made(added=added, normalizer=rng.choice([None, normalizers.NFC(), normalizers.NFKC()]))
    fragments = [*contents, *" \n\u2003\u180e_1²Ⓐ\u0301.", "fi"]
    pair.check(random_texts(200, fragments=fragments))
    ids = [pair.library.token_to_id(content) for content in contents]
    assert pair.decode(ids) == pair.library.decode(ids, skip_special_tokens=False)
    pair.library.encode_special_tokens = True
    for text in random_texts(100, fragments=fragments):
        assert pair.ask(spans=[[text, True]])["ids"] == pair.expected(text), ascii(text)


@pytest.mark.parametrize("seed", range(20))
def test_merges_in_any_order_and_missing_bytes(made, seed):
    rng = random.Random(seed)
    tokens, merges = ["?", "a", "b", "c"], []
    for _ in range(30):
        merges.append((rng.choice(tokens[:12]), rng.choice(tokens[:12])))
        tokens = list(dict.fromkeys([*tokens, "".join(merges[-1])]))
    rng.shuffle(merges)
    options = rng.choice([{}, {"unk_token": "?"}, {"unk_token": "?", "fuse_unk": True}])
    model = models.BPE({token: i for i, token in enumerate(tokens)}, merges, ignore_merges=seed % 2 == 0, **options)
    pair = made(model=model, pre_tokenizer=splitting(["-"]))
    pair.check(random_texts(200, fragments=list("aabbc-d")))


def test_template_on_both_sides(made):
    special = [("<s>", 256), ("</s>", 257)]
    template = processors.TemplateProcessing(single="<s> <s> $A </s>", special_tokens=special)
    pair = made(added=[AddedToken(token, special=True) for token, _ in special], post_processor=template)
    for add_special_tokens in (False, True):
        pair.check(["", "a", "<s>a"], add_special_tokens)


def test_added_tokens_out_of_order_or_in_the_vocabulary(made, tmp_path):
    driver = made(added=["<a>", "<b>", "<｜c｜>", "<d>"]).driver
    document = json.loads((tmp_path / "tokenizer.json").read_bytes())
    document["model"]["vocab"]["<｜c｜>"] = 256
    document["added_tokens"].reverse()
    document["added_tokens"][0]["id"] = 300
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    pair = Pair(driver, tmp_path)
    pair.check(["<a><b><｜c｜><d>"])
    assert pair.decode([256, 257, 258, 259, 300]) == pair.library.decode([256, 257, 258, 259, 300])

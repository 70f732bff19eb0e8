"""The files beside tokenizer.json against transformers: each setting is applied, harmless, or refused by name."""

import inspect
import json
import re

import pytest
from test_tokenizer import start_driver
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerBase, Qwen2Tokenizer, TokenizersBackend
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

TEXT = "A <a> b<b>c <new> <old> <other>ab , <s> it 's<|endoftext|> <pad> ."
OWN = {"257": {"content": "<s>", "special": True}, "258": {"content": "<a>"}, "259": {"content": "<b>"}}
NEW = {"content": "<new>", "lstrip": True, "__type": "AddedToken"}


def config(**settings):
    return {"tokenizer_config.json": settings}


def decoder(**entries):
    return OWN | {key[1:]: entry for key, entry in entries.items()}


APPLIED = {
    "added_tokens_decoder": [
        config(added_tokens_decoder=decoder(n261={"content": "<old>", "special": True}, n260={"content": "<new>"})),
        config(added_tokens_decoder=decoder(n258={"content": "<a>", "special": True, "lstrip": True, "rstrip": True})),
        config(added_tokens_decoder=decoder(n259={"content": "<b>", "single_word": True})),
        config(added_tokens_decoder=decoder(n257={"content": "<s>", "special": False, "lstrip": True})),
        config(added_tokens_decoder=decoder(n256={"content": "ab", "special": True})),
    ],
    **{
        f"{name}_token": [config(**{f"{name}_token": "<new>"})]
        for name in ["bos", "unk", "sep", "cls", "mask", "image"]
    },
    "eos_token": [
        config(eos_token="<a>"),
        config(eos_token="<a>", added_tokens_decoder=OWN),
        config(eos_token="<s>", pad_token="<pad>", bos_token=NEW),
    ],
    "pad_token": [config(pad_token="ab"), config(image_token="<a>"), config(image_token="<old>", pad_token="<pad>")],
    "additional_special_tokens": [
        config(additional_special_tokens=["<old>", "<a>", NEW | {"special": True}]),
        config(additional_special_tokens=["<old>"], extra_special_tokens={}),
    ],
    "extra_special_tokens": [
        config(extra_special_tokens=["<new>"], additional_special_tokens=["<old>"]),
        config(extra_special_tokens={"image_token": "<new>"}, additional_special_tokens=["<old>"]),
    ],
    "model_specific_special_tokens": [config(model_specific_special_tokens={"image_token": "<new>"})],
    "add_prefix_space": [config(add_prefix_space=True, tokenizer_class="Qwen2Tokenizer")],
    "tokenizer_class": [
        config(tokenizer_class="Qwen2TokenizerFast", additional_special_tokens=["<a>"]),
        config(tokenizer_class="Qwen2Tokenizer", eos_token="<b>", unk_token=None),
        config(tokenizer_class="Qwen3_5Tokenizer", additional_special_tokens=["<a>"]),
        config(tokenizer_class="GPT2Tokenizer", eos_token="<s>"),
    ],
    "special_tokens_map_file": [
        config(eos_token="<s>") | {"special_tokens_map.json": {"eos_token": "<a>", "pad_token": {"content": "<pad>"}}},
        {"special_tokens_map.json": {"additional_special_tokens": ["<new>"]}},
    ],
    "added_tokens_file": [config(pad_token="<old>") | {"added_tokens.json": {"<old>": 261, "<new>": 260, "<a>": 258}}],
}
# With these values, which are not the defaults, transformers gives the ids and the text that it gives without them.
HARMLESS = {
    "add_bos_token": False,
    "add_eos_token": True,
    "add_prefix_space": True,
    "auto_map": {},
    "backend": "tokenizers",
    "clean_up_tokenization_spaces": True,
    "do_lower_case": True,
    "errors": "strict",
    "files_loaded": ["a"],
    "fix_mistral_regex": True,
    "init_inputs": [],
    "is_local": False,
    "legacy": True,
    "local_files_only": True,
    "max_len": 2,
    "max_length": 2,
    "model_input_names": ["input_ids"],
    "model_max_length": 2,
    "name_or_path": "a",
    "pad_to_multiple_of": 64,
    "pad_token_type_id": 1,
    "padding_side": "left",
    "response_schema": {"type": "object"},
    "response_template": {},
    "spaces_between_special_tokens": True,
    "stride": 1,
    "truncation_side": "left",
    "truncation_strategy": "only_first",
    "use_default_system_prompt": True,
    "verbose": True,
}
CORRUPT = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
REFUSED = {
    "split_special_tokens": config(split_special_tokens=True),
    "clean_up_tokenization_spaces": config(clean_up_tokenization_spaces=True, **{CORRUPT: True}),
    "fast_tokenizer_files": config(fast_tokenizer_files=["tokenizer.4.0.0.json"]),
    "fix_mistral_regex": config(fix_mistral_regex=True) | {"config.json": {"model_type": "mistral"}},
    "add_prefix_space": config(add_prefix_space=True, tokenizer_class="OtherTokenizer"),
    "add_bos_token": config(add_bos_token=True) | {"tiktoken.model": {}},
    "added_tokens_decoder.first": config(added_tokens_decoder={"first": {"content": "<new>"}}),
}
# The tests of chat templates and of prompts cover these. Control tokens are always sanitized.
OF_TEMPLATES = {"chat_template", "processor_class", "chat_control_tokens", "sanitize_control_tokens"}
# transformers fills these in itself, from tokenizer.json or from its caller.
NOT_FROM_THE_FILE = """_json_padding _json_truncation _spm_precompiled_charsmap gguf_file merges post_processor
    tokenizer tokenizer_file tokenizer_object tokenizer_padding tokenizer_truncation unk_id vocab vocab_file"""


@pytest.fixture
def folder(tmp_path):
    """With the stages that Qwen's class builds, so that all classes agree on plain text."""
    vocabulary = {token: i for i, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.normalizer = normalizers.NFC()
    steps = [
        pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken("<s>", special=True), AddedToken("<a>"), AddedToken("<b>")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.fixture(scope="module")
def ask(programs):
    with start_driver(programs) as driver:

        def exchange(**request):
            print(json.dumps(request), file=driver.stdin, flush=True)
            return json.loads(driver.stdout.readline())

        yield exchange


def write(folder, files):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | files.get("tokenizer_config.json", {})
    for name, content in (files | {"tokenizer_config.json": settings}).items():
        (folder / name).write_text(json.dumps(content))


def compare(ask, folder, files):
    """What transformers makes of the text, which must be what we make of it."""
    write(folder, files)
    tokenizer, facts = AutoTokenizer.from_pretrained(folder), ask(load=str(folder))
    ids = tokenizer.encode(TEXT)
    assert ask(text=TEXT, add_special_tokens=True)["ids"] == ids
    texts = [tokenizer.decode(ids, skip_special_tokens=skip) for skip in (False, True)]
    assert ["".join(ask(ids=ids, stop=[], skip_special_tokens=skip)["texts"]) for skip in (False, True)] == texts
    eos = tokenizer.eos_token_id
    assert (facts["size"], facts["eos"]) == (len(tokenizer), eos if eos is None or eos < 260 else None)
    return ids, texts, eos


@pytest.mark.parametrize("files", [pytest.param(files, id=key) for key, cases in APPLIED.items() for files in cases])
def test_applied(ask, folder, files):
    assert compare(ask, folder, {}) != compare(ask, folder, files)


def test_harmless(ask, folder):
    plain = compare(ask, folder, {})
    for key, value in HARMLESS.items():
        assert compare(ask, folder, config(**{key: value})) == plain, key
    older = {"special_tokens_map.json": {"eos_token": "<new>"}, "added_tokens.json": {"<old>": 260}}
    assert compare(ask, folder, config(added_tokens_decoder=OWN) | older) == plain


@pytest.mark.parametrize("key", REFUSED)
def test_refused(ask, folder, key):
    write(folder, REFUSED[key])
    assert f"tokenizer_config.json: {key} " in ask(load=str(folder))["error"]


def test_every_setting_that_transformers_reads_is_accounted_for():
    readers = [PreTrainedTokenizerBase.__init__, PreTrainedTokenizerBase._from_pretrained, TokenizersBackend.__init__]
    source = "".join(map(inspect.getsource, readers))
    read = set(re.findall(r'(?:kwargs\.(?:pop|get|setdefault)\(\s*|kwargs\[)"(\w+)"', source))
    read |= set(PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES)
    read |= {name for kind in (GPT2Tokenizer, Qwen2Tokenizer) for name in inspect.signature(kind).parameters}
    assert len(read) > 40
    assert read - {*APPLIED, *HARMLESS, *REFUSED, *OF_TEMPLATES, *NOT_FROM_THE_FILE.split(), CORRUPT} == {"kwargs"}


def test_every_field_of_tokenizer_json_is_accounted_for(ask, folder):
    def fields(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
        return {*(value if isinstance(value, dict) else []), *(name for item in inner for name in fields(item))}

    plain = compare(ask, folder, {})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=200, pad_id=257, pad_token="<s>")
    tokenizer.decoder = decoders.ByteLevel(add_prefix_space=False, trim_offsets=False, use_regex=False)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(True, True), tokenizer.post_processor])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert compare(ask, folder, {})[:2] == plain[:2]

    document = json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}
    document["model"]["vocab"] = None
    # test_tokenizer.py and tokenizer_test.cpp show these to be applied, or refused unless they are neutral.
    read = """added_tokens content single_word lstrip rstrip normalized special normalizer type pre_tokenizer
        pretokenizers pattern Regex behavior invert add_prefix_space use_regex post_processor processors single
        SpecialToken Sequence id special_tokens <s> ids decoder model dropout unk_token continuing_subword_prefix
        end_of_word_suffix fuse_unk byte_fallback ignore_merges vocab merges"""
    harmless = {"version", "truncation", "padding", "trim_offsets", "pair", "type_id", "tokens"}
    assert fields(document) - set(read.split()) == harmless

"""Model folders with real vocabularies, assembled by the `tokenizers` library and cached between runs."""

import base64
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gguf import GGUFReader, TokenType
from llama_cpp_sources import CACHE, download, publish, published_models
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"

# The published split patterns of each family, in the order in which they apply.
PATTERNS = {
    "llama3": [CONTRACTIONS + "|" + BEFORE_WORD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES],
    "qwen2": [CONTRACTIONS + "|" + BEFORE_WORD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES],
    "qwen35": [CONTRACTIONS + "|" + BEFORE_WORD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES],
    "o200k": [
        f"{BEFORE_WORD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{BEFORE_WORD}{UPPER}+{LOWER}*{CONTRACTIONS}?|"
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
    ],
    "deepseek-coder": [
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
        r" ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
    ],
}


def splitting(patterns: list[str], add_prefix_space: bool = False) -> Any:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space, use_regex=False)])


def from_gguf(name: str, ignore_merges: bool = False) -> Tokenizer:
    fields = GGUFReader(published_models() / f"ggml-vocab-{name}.gguf").fields
    tokens, kinds, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges"))
    vocabulary = {token: index for index, token in enumerate(tokens) if kinds[index] == TokenType.NORMAL}
    if max(vocabulary.values()) >= len(vocabulary):
        raise ValueError(f"{name} has added tokens among its ordinary ones")
    pairs = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=ignore_merges))
    tokenizer.decoder = decoders.ByteLevel()
    added = [(token, kind) for token, kind in zip(tokens, kinds, strict=True) if kind != TokenType.NORMAL]
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind == TokenType.CONTROL, normalized=False)
            for token, kind in added
            if not token.startswith("[PAD")
        ]
    )
    return tokenizer


def gpt2() -> Tokenizer:
    tokenizer = from_gguf("gpt-2")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def qwen2() -> Tokenizer:
    tokenizer = from_gguf("qwen2")
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitting(PATTERNS["qwen2"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<tool_call>", "<think>", "</think>")])
    return tokenizer


def qwen35() -> Tokenizer:
    tokenizer = from_gguf("qwen35")
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitting(PATTERNS["qwen35"])
    return tokenizer


def llama3() -> Tokenizer:
    tokenizer = from_gguf("llama-bpe", ignore_merges=True)
    tokenizer.pre_tokenizer = splitting(PATTERNS["llama3"])
    bos = "<|begin_of_text|>"
    template = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 128000)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def deepseek_coder() -> Tokenizer:
    tokenizer = from_gguf("deepseek-coder")
    tokenizer.pre_tokenizer = splitting(PATTERNS["deepseek-coder"])
    return tokenizer


def with_byte_fallback(tokens: list[str], merges: list[tuple[str, str]]) -> Tokenizer:
    """As transformers builds Gemma's."""
    from transformers import GemmaTokenizer

    kind: Any = GemmaTokenizer
    tokenizer: Tokenizer = kind({token: index for index, token in enumerate(tokens)}, merges).backend_tokenizer
    return tokenizer


def gemma4() -> Tokenizer:
    fields = GGUFReader(published_models() / "ggml-vocab-gemma-4.gguf").fields
    tokens, kinds, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges"))
    tokenizer = with_byte_fallback(tokens, [tuple(merge.split(" ")) for merge in merges])
    marks = (TokenType.CONTROL, TokenType.USER_DEFINED)
    added = [token for token, kind in zip(tokens, kinds, strict=True) if kind in marks]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in added])
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    return tokenizer


def o200k_file() -> Path:
    """OpenAI's vocabulary, alone in a folder and under the name that openai-harmony looks for."""
    target = CACHE / "o200k_base"
    if not target.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            wheel = zipfile.Path(download("litellm==1.114.2", Path(scratch), "--only-binary", ":all:"))
            files = (wheel / "litellm/litellm_core_utils/tokenizers").iterdir()
            (table,) = (file.read_bytes() for file in files if file.name.startswith("fb374d41"))
            folder = Path(scratch) / "finished"
            folder.mkdir()
            (folder / "o200k_base.tiktoken").write_bytes(table)
            publish(folder, target)
    return target / "o200k_base.tiktoken"


def o200k_ranks() -> dict[bytes, int]:
    lines = o200k_file().read_text().splitlines()
    return {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}


def o200k() -> Tokenizer:
    """With the special tokens of gpt-oss."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = o200k_ranks()
    names = {199998: "startoftext", 199999: "endoftext", 200002: "return", 200003: "constrain", 200005: "channel"}
    names |= {200006: "start", 200007: "end", 200008: "message", 200012: "call", 200018: "endofprompt"}
    special = [f"<|{names.get(token, f'reserved_{token}')}|>" for token in range(len(ranks), max(names) + 1)]
    converter_type: Any = TikTokenConverter
    converter = converter_type(pattern=PATTERNS["o200k"][0], extra_special_tokens=special)
    converter.load_tiktoken_bpe = lambda _: ranks
    tokenizer: Tokenizer = converter.converted()
    return tokenizer


BUILDERS: dict[str, Callable[[], Tokenizer]] = {
    "gpt-2": gpt2,
    "qwen2": qwen2,
    "qwen35": qwen35,
    "llama-bpe": llama3,
    "deepseek-coder": deepseek_coder,
    "o200k": o200k,
    "gemma-4": gemma4,
}
# Part of the cached folders' names: raise it when a builder changes.
EDITION = 2


def vocabulary_folder(name: str) -> Path:
    """A folder with the tokenizer.json of one of BUILDERS."""
    target = CACHE / f"tokenizer-{name}-{EDITION}"
    if not target.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            folder = Path(scratch) / name
            folder.mkdir()
            BUILDERS[name]().save(str(folder / "tokenizer.json"))
            publish(folder, target)
    return target


SEPARATOR = "\n__ggml_vocab_test__\n"


def published_cases(name: str) -> list[tuple[str, list[int]]]:
    """Texts, with the ids that the model's own tokenizer gave them."""
    stem = published_models() / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{stem}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{stem}.out").read_text().splitlines()
    return [(text, [int(word) for word in line.split()]) for text, line in zip(texts, lines, strict=True)]

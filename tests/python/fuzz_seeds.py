"""Writes each fuzzer's first inputs and its dictionary. Usage: fuzz_seeds.py FOLDER"""

import base64
import json
import re
import struct
import sys
from pathlib import Path

from llama_cpp_sources import published_models
from program import CHECKPOINTS, ROOT
from template_cases import EXPRESSIONS
from vocabularies import PATTERNS

# The folders whose string literals make a target's dictionary.
SOURCES = {
    "config": ["checkpoint", "models"],
    "reply": ["text/reply"],
    "request": ["server", "text/grammar"],
    "safetensors": ["checkpoint"],
    "schema": ["text/grammar"],
    "template": ["text/template"],
    "tokenizer": ["text/tokenizer"],
}
SCHEMAS = [
    {"type": "object", "properties": {"a": {"type": "integer", "minimum": -5, "maximum": 99}}, "required": ["a"]},
    {"type": "array", "prefixItems": [{"enum": [1, "é", None]}], "items": {"$ref": "#"}, "minItems": 1, "maxItems": 3},
    {"anyOf": [{"type": "string", "pattern": r"^(a|[^b-d\d]+){1,3}\.?$", "maxLength": 9}, {"format": "date-time"}]},
    {"oneOf": [{"const": {"a": [1]}}, {"type": "number", "exclusiveMinimum": 0.25, "exclusiveMaximum": 1e5}]},
    {"allOf": [{"$ref": "#/$defs/a"}, {"nullable": True}], "$defs": {"a": {"additionalProperties": {"minLength": 2}}}},
    {"patternProperties": {"^(?!b).$": {"multipleOf": 0.5}}, "propertyNames": {"maxLength": 2}, "minProperties": 1},
    {"if": {"required": ["a"]}, "then": {"not": {"enum": [1]}}, "dependentRequired": {"a": ["b"]}},
    {"items": {"type": "string"}, "uniqueItems": True, "oneOf": [{"minItems": 2}, {"maxItems": 2}]},
]


def configs():
    from tiny_models import FAMILIES, tf

    for file in sorted(CHECKPOINTS.glob("*/config.json")):
        yield json.loads(file.read_text()) | {"_weights": file.parent.name}
        yield json.loads(file.read_text())
    for name, settings in FAMILIES.values():
        yield json.loads(getattr(tf, name).config_class(**settings).to_json_string()) | {"architectures": [name]}


def headers():
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [0, 16]},
        "b": {"dtype": "F4", "shape": [8], "data_offsets": [16, 20]},
    }
    text = json.dumps(header).encode()
    return [header, struct.pack("<Q", len(text)) + text + bytes(20)]


def tokenizers():
    plain = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    bos = {
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [259]}},
    }
    for patterns in PATTERNS.values():
        splits = [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} for pattern in patterns]
        yield {
            "added_tokens": [{"id": 259, "content": "<s>", "special": True, "lstrip": True, "normalized": False}],
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, {"type": "Digits"}, plain]},
            "post_processor": {"type": "TemplateProcessing"} | bos,
            "decoder": {"type": "ByteLevel"},
            "model": {
                "type": "BPE",
                "vocab": {"ab": 256, "abc": 257, "Ġa": 258},
                "merges": ["a b", ["ab", "c"], "Ġ a"],
            },
        }
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab", b"abc"]
    yield b"".join(b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))


def templates():
    yield from (f"{{{{ {line} }}}}".encode() for line in EXPRESSIONS)
    files = sorted((published_models() / "templates").glob("*.jinja"))
    yield from (file.read_bytes() for file in files if file.stat().st_size < 5000)


def replies():
    call = b'{"name": "f", "arguments": {"s": "\\u00e9", "l": [1]}}'
    mark = b"]<]minimax[>["
    texts = [
        b"\x8dHm.\x8eYes \x91" + call + b"\x92STOP",
        b"\x81analysis\x82Hm.\x83\x80assistant\x81commentary to=functions.f \x84json\x82{}\x85",
        b"<tool_call><function=f><parameter=n>\n1\n</parameter><parameter=s>a</parameter></function></tool_call>",
        b"\x88\x8afunctions.f:0\x8b{}\x8c\x89",
        b"\x87" + call + b"; [" + call + b"]",
        b"\x94thought\nHm.\x95\x96call:f{s:\x98a\x98,l:[{n:1}]}\x97",
        mark.join([b"", b"<tool_call>", b'<invoke name="f">', b"<l>", b"<item>1", b"</item>", b"</l>", b"</invoke>"]),
        b'[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS][' + call + b"]",
        b"<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>",
        b"[f(s='a', l=[{'n': None}])]",
    ]
    return [bytes([choice, tools]) + text for tools in range(23) for choice in [tools % 12, 224] for text in texts]


def requests():
    function = {"name": "f", "parameters": SCHEMAS[0], "strict": True}
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "b", "reasoning": "c", "tool_calls": [call]},
        {"role": "tool", "content": "{}"},
    ]
    chat = {"messages": messages, "tools": [{"type": "function", "function": function}], "reasoning_effort": "low"}
    items = [{"role": "user", "content": "a"}, {"type": "function_call", "call_id": "1"} | call["function"]]
    said = [{"type": "thinking", "thinking": "c"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "d"}]}
    turns = {
        "system": "a",
        "messages": [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}],
        "tools": [{"name": "f", "input_schema": SCHEMAS[0]}],
        "tool_choice": {"type": "any"},
    }
    tag = {"begin": "<a", "content": {"type": "json_schema", "json_schema": SCHEMAS[1]}, "end": ">"}
    tags = {"type": "triggered_tags", "triggers": ["<"], "tags": [tag], "at_least_one": True}
    bodies = [
        (0, {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 2, "n": 2, "stop": ["x"], "logit_bias": {"3": 1}}),
        (0, {"prompt": "a", "max_tokens": 3, "seed": 1, "truncate_prompt_tokens": -1, "guided_choice": ["a", "b"]}),
        (0, {"prompt": "a", "guided_regex": "(?i)[a-é]+|b{2}", "bad_words": ["ab"], "allowed_token_ids": [97, 98]}),
        (0, {"prompt": "a", "guided_grammar": 'root ::= x* "\\x61"{1,2}\nx ::= root [^b] | .'}),
        (0, {"prompt": "a", "guided_grammar": 'start: start ["a"i] | A~2\nA: /b+/\n%import common.WS\n%ignore WS'}),
        (0, {"prompt": "a", "response_format": {"type": "structural_tag", "format": tags}}),
        (1, chat | {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": chat["tools"]}}}),
        (1, chat | {"tool_choice": "required", "logprobs": True, "stream_options": {"include_usage": True}}),
        (1, chat | {"continue_final_message": True, "response_format": {"type": "json_object"}}),
        (2, {"input": items, "tools": [{"type": "function"} | function], "instructions": "a", "max_output_tokens": 9}),
        (3, {"text": ["a"], "return_logprob": True, "logprob_start_len": 0, "sampling_params": {"max_new_tokens": 2}}),
        (4, chat | {"template": "{{ messages }}", "prompt_logprobs": 1}),
        (5, turns | {"max_tokens": 9, "thinking": {"type": "enabled", "budget_tokens": 2}, "stop_sequences": ["x"]}),
        (6, chat | {"return_token_strs": True}),
        (7, {"tokens": [1, 300]}),
        (8, turns),
    ]
    return [body | {"_route": route + 9 * (i % 2), "stream": i > 1} for route, body in bodies for i in range(4)]


def write_seeds(folder):
    seeds = {"config": configs(), "reply": replies(), "request": requests(), "safetensors": headers()}
    seeds |= {"schema": SCHEMAS, "template": templates(), "tokenizer": tokenizers()}
    for name, inputs in seeds.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(inputs):
            data = seed if isinstance(seed, bytes) else json.dumps(seed, separators=",:").encode()
            (folder / name / f"seed-{index}").write_bytes(data)
        text = "".join(file.read_text() for part in SOURCES[name] for file in (ROOT / "src" / part).rglob("*.cpp"))
        words = sorted(set(re.findall(r'"[!#-\[\]-~]{2,40}"', text, re.ASCII)))
        (folder / f"{name}.dict").write_text("\n".join(words))


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))

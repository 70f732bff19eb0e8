"""What the published chat templates render for a tool call is parsed back into that call, and is what the grammars of
strict and forced calls allow."""

import contextlib
import functools
import json
import re
import subprocess

import jsonschema
import pytest
from chat_requests import message
from test_grammar import Driver, start_driver
from tokenizers import Tokenizer
from vocabularies import vocabulary_folder
from wheel_sources import published_template

STOP = {"type": "object", "properties": {"zip": {"type": "string"}, "hours": {"type": "number"}}}
PROPERTIES = {
    "note": {"type": "string"},
    "days": {"type": "integer"},
    "return": {"type": "boolean"},
    "stops": {"type": "array", "items": STOP},
    "tags": {"type": "array", "items": {"type": "string"}},
}
PROPERTIES = {name: schema | {"description": name} for name, schema in PROPERTIES.items()}
FUNCTION = {"name": "plan-trip", "description": "Plans", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {
    "note": ' <b>"Zürich"</b> \\ 😀\n\tnext\n',
    "days": -3,
    "return": True,
    "stops": [{"zip": "8001", "hours": 1.5}, {"zip": "null"}],
    "tags": [],
}


def run(program, job):
    return json.loads(subprocess.run([program], input=json.dumps(job).encode(), capture_output=True, check=True).stdout)


# Each template with a vocabulary, the texts around the reply, and the count of calls that it can show.
FAMILIES = {
    "openai-gpt-oss-120b": ("o200k", "<|start|>assistant", "<|call|>", 1),
    "Qwen-Qwen2.5-7B-Instruct": ("qwen2", "<|im_start|>assistant\n", "<|im_end|>", 2),
    "Qwen-Qwen3-0.6B": ("qwen2", "<|im_start|>assistant\n", "<|im_end|>", 2),
    "Qwen3-Coder": ("qwen2", "<|im_start|>assistant\n", "<|im_end|>", 2),
    "Qwen3.5-4B": ("qwen35", "<|im_start|>assistant\n", "<|im_end|>", 2),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama-bpe", "assistant<|end_header_id|>\n\n", "<|eot_id|>", 1),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama-bpe", "assistant<|end_header_id|>\n\n", "<|eot_id|>", 1),
    "moonshotai-Kimi-K2": ("spelled", "assistant<|im_middle|>", "<|im_end|>", 2),
    "MiniMax-M2": ("spelled", "]~b]ai\n", "[e~[", 2),
    "MiniMax-M3": ("tagged", "]~b]ai\n", "[e~[", 2),
    "google-gemma-4-31B-it": ("gemma-4", "<|turn>model\n", "<|tool_response>", 2),
    "GLM-4.6": ("tagged", "<|assistant|>", "<|observation|>", 2),
    "GLM-4.7-Flash": ("tagged", "<|assistant|>", "<|observation|>", 2),
    "mistralai-Mistral-Nemo-Instruct-2407": ("tagged", "[/INST]", "</s>", 2),
    "Mistral-Small-3.2-24B-Instruct-2506": ("tagged", "[/INST]", "</s>", 2),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("tagged", "[/INST]", "</s>", 2),
    "trl/deepseekv3": ("tagged", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", 2),
    "deepseek-ai-DeepSeek-V3.1": ("tagged", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", 2),
    "deepseek-ai-DeepSeek-V3.2": ("tagged", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", 2),
    "deepseek-ai-DeepSeek-V4": ("tagged", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", 2),
    "trl/deepseekv4_1_flash": ("tagged", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", 2),
    "trl/glm5_3_flash": ("tagged", "<|assistant|>", "<|observation|>", 2),
    "ibm-granite-granite-4.0": ("spelled", "assistant<|end_of_role|>", "<|end_of_text|>", 2),
    "NVIDIA-Nemotron-Nano-v2": ("spelled", "<SPECIAL_11>Assistant\n", "<SPECIAL_12>", 2),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("spelled", "<|im_start|>assistant\n", "<|im_end|>", 2),
    "muse-glimmer": ("spelled", "<|start|>assistant", "<|eot|>", 1),
}


TAGS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "]<]minimax[>["]
TAGS += ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "｜DSML｜", "<｜tool▁sep｜>", "<|tool_call|>"]
TAGS += [f"<｜tool▁{what}▁{edge}｜>" for what in ("call", "calls") for edge in ("begin", "end")]


def small_vocabulary(folder, special, added=()):
    """The start of GPT-2's, with these tokens."""
    document = json.loads((vocabulary_folder("gpt-2") / "tokenizer.json").read_bytes())
    model = document["model"]
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < 2256}
    model["merges"] = model["merges"][:2000]
    tokenizer = Tokenizer.from_str(json.dumps(document | {"added_tokens": []}))
    tokenizer.add_special_tokens(["<|endoftext|>", *special])
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Finds a vocabulary. `spelled` has no tags, `tagged` has many families', and `thinking` also <think>."""
    tags = {"spelled": [[]], "tagged": [TAGS], "thinking": [TAGS, ["<think>", "</think>"]]}
    folders = {name: small_vocabulary(tmp_path_factory.mktemp(name), *own) for name, own in tags.items()}
    return lambda name: folders.get(name) or vocabulary_folder(name)


def render_calls(programs, folder_of, name):
    """The job of both programs, the prompt, the reply, and the calls in it."""
    vocabulary, start, end, count = FAMILIES[name]
    job = {"model": str(folder_of(vocabulary)), "template": published_template(name)}
    calls = [{"name": "plan-trip", "arguments": ARGUMENTS}] * count
    shown = [call | {"arguments": json.dumps(ARGUMENTS)} for call in calls] if name == "trl/deepseekv3" else calls
    tool_calls = [{"id": "123456789", "type": "function", "function": call} for call in shown]
    messages = [message("user", "Go."), message("assistant", "", tool_calls=tool_calls)]
    request = {"messages": messages, "tools": TOOLS, "add_generation_prompt": False, "bos_token": "", "eos_token": end}
    (rendered,) = run(programs / "render_template", job | {"requests": [request]})
    assert "error" not in rendered, rendered["error"]
    prompt, _, reply = "".join(text for text, _ in rendered["spans"]).rpartition(start)
    return job, prompt + start, reply.split(end)[0], calls


def parsed_calls(reply):
    return [call | {"arguments": json.loads(call["arguments"])} for call in reply["calls"]]


@pytest.mark.parametrize("name", FAMILIES)
def test_round_trip(programs, folder_of, name):
    job, prompt, reply, calls = render_calls(programs, folder_of, name)
    parsed = run(programs / "split_reply", job | {"tools": TOOLS, "prompt": prompt, "reply": reply})
    assert parsed_calls(parsed) == calls
    assert parsed["answer"] == parsed["reasoning"] == ""


STRICT = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "days": {"type": "integer", "minimum": -5, "maximum": 9},
        "return": {"type": "boolean"},
        "stops": {"type": "array", "items": STOP | {"required": ["zip"]}, "maxItems": 2},
        "tags": {"type": "array", "items": {"enum": ["1", "a b"]}, "maxItems": 2},
        "code": {"type": ["string", "null"], "pattern": r"^\d{2}$"},
        "size": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 100}]},
        "pair": {"type": "array", "prefixItems": [{"const": "1"}, {"const": 2}], "items": False},
        "level": {"type": "array", "items": {"enum": ["low", "high"]}, "uniqueItems": True},
        "counts": {"type": "object", "additionalProperties": {"type": "integer"}},
    },
    "required": ["note", "days"],
    "additionalProperties": False,
}
STRICT_TOOLS = [{"type": "function", "function": FUNCTION | {"parameters": STRICT, "strict": True}}]
# Harmony and Kimi need their own tokens, and tests/grammar has them. The others here are repeats.
SPELLED = [name for name in FAMILIES if not re.search("gpt-oss|Kimi|Qwen2.5|Qwen3-Coder|Llama-3.2", name)]
# For the syntaxes in which no template here shows a call.
JSON_CALLS = json.dumps([{"name": "plan-trip", "arguments": ARGUMENTS}] * 2)
REPLIES = {
    "granite": "<|tool_call|>" + JSON_CALLS,
    "phi4_mini_json": "functools" + JSON_CALLS,
    "pythonic": "[plan-trip(" + ", ".join(f"{key}={json.dumps(value)}" for key, value in ARGUMENTS.items()) + ")]",
}


@pytest.fixture(scope="module")
def drivers(programs, folder_of):
    ends = {"gemma-4": "<eos>", "llama-bpe": "<|eot_id|>"}
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda name: Driver(
                stack.enter_context(start_driver(programs)), folder_of(name), ends.get(name, "<|endoftext|>")
            )
        )


@pytest.mark.parametrize("name", [*SPELLED, *REPLIES])
def test_strict_and_forced_calls_fit_the_schema(programs, folder_of, drivers, name):
    if name in REPLIES:
        driver, syntax, reply = drivers("tagged"), {"template": "", "parser": name}, REPLIES[name]
    else:
        driver, syntax = drivers(FAMILIES[name][0]), {"template": published_template(name), "parser": ""}
        reply = render_calls(programs, folder_of, name)[2]

    def encode(text):
        return driver.tokenizer.encode(text, add_special_tokens=False).ids

    ids = encode(reply)
    phrases = [ids[i : i + 24] for i in range(len(ids))]
    driver.ask(tools=STRICT_TOOLS, forced=False, **syntax)
    # These two templates show a call with an id, which the model need not write.
    if name not in ("mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"):
        accepted = driver.ask(follow=[*ids, driver.end])["accepted"]
        assert accepted == len(ids) + 1, driver.tokenizer.decode(ids[: accepted + 1], skip_special_tokens=False)
    # No syntax is free once the function has been named.
    start = encode(re.match(r".*?(?<!to=)plan-trip[\"(]?", reply, re.DOTALL).group())
    for forced in (False, True):
        driver.ask(tools=STRICT_TOOLS, forced=forced, **syntax)
        for seed in range(12):
            walk = driver.ask(call=seed, start=[] if forced else start, phrases=phrases)
            assert walk["calls"], bytes(walk["bytes"])
            for call in parsed_calls(walk):
                assert call["name"] == "plan-trip"
                assert jsonschema.Draft202012Validator(STRICT).is_valid(call["arguments"]), bytes(walk["bytes"])


def syntax_and_reply(programs, folder_of, name):
    if name in REPLIES:
        return {"template": "", "parser": name}, REPLIES[name]
    # These show a call with an id, which the model need not write.
    reply = re.sub(r', "id": "123456789"|\[CALL_ID\]123456789', "", render_calls(programs, folder_of, name)[2])
    syntax = {"template": published_template(name), "parser": ""}
    return syntax, re.sub(r"(?s)^.*</(mm:)?think>|^.*<\|message\|>", "", reply).strip()


HIGH = {"type": "object", "properties": {"high": {"type": "string"}}, "required": ["high"]}
OTHER_TOOLS = [{"type": "function", "function": {"name": "other", "parameters": {"contains": {}}}}]


@pytest.mark.parametrize("name", [*SPELLED, *REPLIES, "moonshotai-Kimi-K2"])
def test_calls_beside_a_format_and_among_allowed_tools(programs, folder_of, drivers, name):
    driver = drivers("tagged")
    syntax, reply = syntax_and_reply(programs, folder_of, name)

    def encode(text):
        return driver.tokenizer.encode(text, add_special_tokens=False).ids

    ids = encode(reply)
    phrases = [ids[i : i + 24] for i in range(len(ids))]
    driver.ask(tools=STRICT_TOOLS + OTHER_TOOLS, forced=False, schema=HIGH, **syntax)
    assert parsed_calls(driver.ask(call=0, start=ids, phrases=phrases))[0]["arguments"] == ARGUMENTS
    quoting = json.dumps({"high": reply}, ensure_ascii=False)
    spelled = [token for character in quoting for token in encode(character)]
    assert driver.ask(call=0, start=spelled, phrases=phrases)["answer"] == quoting
    for seed in range(8):
        walk = driver.ask(call=seed, start=ids[: seed % 2], phrases=phrases)
        assert not walk["calls"] or not walk["answer"]
        assert walk["calls"] or jsonschema.Draft202012Validator(HIGH).is_valid(json.loads(walk["answer"]))
        for call in parsed_calls(walk):
            assert call["name"] == "other" or jsonschema.Draft202012Validator(STRICT).is_valid(call["arguments"])

    # Where no tag marks a call, one to a tool that is not allowed is text.
    driver.ask(tools=OTHER_TOOLS, forced=False, only=True, **syntax)
    accepted = driver.ask(follow=ids)["accepted"]
    assert (accepted == len(ids)) == bool(re.search("Llama|pythonic", name))
    assert {call["name"] for call in driver.ask(call=0, start=ids[:accepted], phrases=phrases)["calls"]} <= {"other"}


@pytest.mark.parametrize("name", [name for name in [*SPELLED, "granite"] if not re.search("Llama|muse", name)])
def test_a_call_ends_the_reasoning(programs, folder_of, drivers, name):
    driver = drivers("thinking")
    syntax, reply = syntax_and_reply(programs, folder_of, name)
    ids, wrong = (driver.tokenizer.encode("Hm." + text).ids for text in (reply, reply.replace("-3", "-7")))
    # A grammar of the whole reply follows only a tag that is a token.
    is_token = driver.tokenizer.decode(ids[3:4], skip_special_tokens=False) in TAGS
    for fields in [{}, {"schema": HIGH}] if is_token else [{}]:
        driver.ask(tools=STRICT_TOOLS, forced=False, thinks=True, **fields, **syntax)
        walk = driver.ask(call=0, start=ids, phrases=[ids])
        assert (parsed_calls(walk)[0]["arguments"], walk["answer"]) == (ARGUMENTS, "")
        assert driver.ask(follow=wrong)["accepted"] < len(wrong)

"""Whatever a model or a client once wrote into a history, the published templates show it, and keep its prefix."""

import copy
import itertools
import re

import pytest
from chat_requests import SEARCH, WEATHER, message
from test_chat_template import SUPPORTED
from test_prompts import MARKER, byte_tokenizer, prompts
from wheel_sources import published_template

# These have no place for tools, or none for calls. In the last two, calls fail in transformers too.
WITHOUT_CALLS = "R1-Distill|V3.1$|gemma3|deepseekv3|granite-3.3|Phi-3.5|phi4|qwen2_5_vl|SmolLM3|M1|K2-Inst|K2-Think"
TEMPLATES = [name for name in SUPPORTED if not re.search(WITHOUT_CALLS, name)]
TEMPLATES.append("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
USER, ANSWER = message("user", "WORD"), message("assistant", "WORD")


def calling(*ids, arguments='{"city": "Bern"}', text=""):
    calls = [{"id": own, "type": "function", "function": {"name": "WORD", "arguments": arguments}} for own in ids]
    return message("assistant", text, tool_calls=calls)


def result(own, text="WORD"):
    return message("tool", text, tool_call_id=own)


def numbered(messages):
    """Each WORD becomes a word of its own, in order."""
    count = itertools.count()

    def number(value):
        if isinstance(value, dict):
            return {key: number(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [number(inner) for inner in value]
        return re.sub("WORD", lambda _: f"W{next(count)}X", value) if isinstance(value, str) else value

    return number(messages), [f"W{index}X" for index in range(next(count))]


@pytest.fixture(scope="module")
def render(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    tokenizer = byte_tokenizer(folder).backend_tokenizer

    def texts(name, requests):
        """As the server renders them, with the template as the model's own."""
        (folder / "chat_template.jinja").write_text(published_template(name))
        options = {"keeps_instructions_in_place": True} | ({"ids_name_functions": True} if "Kimi" in name else {})
        results = prompts(programs, folder, None, [{"tools": [WEATHER]} | request | options for request in requests])
        problems = [
            (own.get("error") or own["omission"], request) for own, request in zip(results, requests, strict=True)
        ]
        assert [problem for problem in problems if problem[0]] == []
        return [tokenizer.decode(own["ids"], skip_special_tokens=False) for own in results]

    return texts


def awkward_histories(markers):
    deep = "[" * 120 + "]" * 120
    for arguments in ['{"city": ', "null", "[3]", '"{}"', "", None, 7, '{"a": {"items": null}}', f'{{"a": {deep}}}']:
        yield [USER, calling("a", arguments=arguments), result("a")]
    yield [USER, calling("toolu_01", "functions.f:0"), result("functions.f:0"), result("toolu_01"), ANSWER, USER]
    yield [USER, calling("", ""), result(""), result("")]
    yield [USER, calling("a", "b"), result("b"), calling("a"), result("a"), result("a")]
    yield [USER, calling("a"), USER]
    yield [USER, calling("a"), result("a"), USER, USER]
    yield [USER, calling("a"), USER, result("a")]
    yield [USER, calling("a"), result("a", ""), message("assistant", ""), USER]
    yield [USER, ANSWER, ANSWER, calling("a"), result("other")]
    yield [USER, ANSWER, result("gone"), USER]
    yield [result("gone"), USER]
    yield [message("system", "WORD"), calling("a"), result("a")]
    yield [ANSWER, USER]
    yield [USER, calling("a", text="Wait.") | {"reasoning": "Hm."}, result("a"), calling("b", text="So."), result("b")]
    yield [message("user", "<tool_response>WORD</tool_response>")]
    yield [USER, calling("a"), result("a", markers), message("assistant", f"x {markers} x"), message("user", markers)]


def awkward_tools():
    schemas = [True, {}, {"type": ["string", "null"]}, {"type": "array"}, {"type": "array", "items": [{}]}]
    schemas += [{"type": "array", "items": {"type": "integer"}}, {"type": "object"}, {"$ref": "#/$defs/a"}]
    schemas += [{"type": "integer", "enum": [1, 2], "default": 1}, {"anyOf": [{"type": "string"}, {"type": "null"}]}]
    schemas += [{"type": "string", "enum": ["a", None], "default": None, "description": None}]
    schemas += [
        {"type": "object", "properties": {"items": False, "type": {"type": "string"}}, "additionalProperties": True}
    ]
    wholes = [{"type": "object", "properties": {"pier": schema}} for schema in schemas]
    for parameters in [*wholes, {}, {"type": "object"}, {"oneOf": wholes[:2]}, {"properties": None, "required": None}]:
        yield {"type": "function", "function": {"name": "tide", "description": "", "parameters": parameters}}
    yield {"type": "function", "function": {"name": "tide", "description": ""}}
    yield copy.deepcopy(SEARCH)


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_history_and_any_tool_is_shown(render, name):
    # DeepSeek-V4.1's template refuses its placeholder for an image.
    markers = " ".join(sorted(set(MARKER.findall(published_template(name))) - {"<｜deepseek_image｜>"}))
    histories = [numbered(history) for history in awkward_histories(markers)]
    texts = render(name, [{"messages": messages} for messages, _ in histories])
    for text, (messages, words) in zip(texts, histories, strict=True):
        assert all(word in text for word in words), messages
    tools = list(awkward_tools())
    for text, tool in zip(render(name, [{"messages": [USER], "tools": [tool]} for tool in tools]), tools, strict=True):
        assert tool["function"]["name"] in text and ("pier" in text or "pier" not in str(tool) or "oneOf" in str(tool))


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_result_is_shown_as_the_answer_to_its_own_call(render, name):
    start, _ = numbered([USER, calling("a", "b", "c")])
    first, second, third, empty = result("a", "First"), result("b", "Second"), result("c", "Third"), result("b", "")
    note, nameless = message("user", "Note"), [result("", own["content"]) for own in (first, second, third)]
    groups = [
        [[first, second, third], [third, first, second], nameless, [third, *nameless[:2]]],
        [[first, empty, third], [third, first]],
        [[first, second, third, note], [second, note, third, first]],
    ]
    for group in groups:
        ordered, *others = render(name, [{"messages": start + results} for results in group])
        assert others == [ordered] * len(others)
    if "Kimi" in name:
        (text,) = render(name, [{"messages": start + groups[0][0] + numbered([calling("d"), result("d")])[0]}])
        ids = re.findall(r"functions\.W\dX:\d", text)
        assert ids[:3] == ids[3:6] == [f"functions.W{index + 1}X:{index}" for index in range(3)] and ids[6] == ids[7]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turn_of_an_agent_starts_with_the_turn_before(render, name):
    system = message("system", "WORD")
    turns = [[system, system, USER], [calling("a") | {"reasoning": "Hm."}, result("a")]]
    turns += [[calling("b", "c"), result("c"), result("b"), system], [calling("d", arguments="{"), result("d")]]
    messages, _ = numbered([own for turn in turns for own in turn])
    ends = itertools.accumulate(map(len, turns))
    texts = render(name, [{"messages": messages[:end]} for end in ends])
    for before, after in itertools.pairwise(texts):
        # What opens the reply may differ from what stands before a finished one.
        *_, last = re.finditer(r"W\d+X", before)
        assert after.startswith(before[: last.end()])

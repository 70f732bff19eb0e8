"""Conversations for the tests of chat templates."""

import json
import random
from typing import Any

Request = dict[str, Any]

ODD_TEXT = " \n\t\u00a0Ünï ß 世界 😀 e\u0301 'single' \"double\" \\ <b>&</b> {{ x }} \x00\x7f\u2028 end\r\n\u3000 \n"

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a <city>, in °C.\nDon't guess.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": 'Such as "Zürich"'},
                "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "The unit"},
                "days": {"type": "integer", "minimum": -1, "maximum": 2**64 - 1, "description": "How far ahead"},
            },
            "required": ["city"],
        },
    },
}
SEARCH = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Searches.",
        "parameters": {
            "type": "object",
            "properties": {
                "terms": {"type": "array", "items": {"type": "string"}, "description": "Words"},
                "anything": {"type": "array", "description": "A list with no item type"},
                "weight": {"type": ["number", "null"], "default": 1e-05, "nullable": True},
                "filter": {"type": "object", "properties": {"items": {"type": "boolean"}}, "required": ["items"]},
                "either": {"oneOf": [{"type": "string", "description": "A name"}, {"type": "number", "default": 2.0}]},
            },
            "additionalProperties": False,
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
}
ARGUMENTS = {"city": "Zü\"rich'\n", "days": 3, "exact": True, "unit": None, "near": [1.5, "a'b", {"k": []}]}


def message(role: str, content: Any, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def call(number: int, arguments: Any = ARGUMENTS) -> dict[str, Any]:
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}


def result(number: int, content: Any) -> dict[str, Any]:
    return message("tool", content, tool_call_id=f"call{number:05}", name="get_weather")


def parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def chosen_requests() -> list[Request]:
    system, question, answer = message("system", "Be brief."), message("user", "Why?"), message("assistant", "So.")
    thought = message("assistant", "So.", reasoning_content="\nLet me see.\n")
    calling = message("assistant", "", tool_calls=[call(1)])
    conversations = [
        [question],
        [system, question],
        [message("developer", "Be kind."), question],
        [system, question, answer, question],
        [question, answer],
        [message("system", ODD_TEXT), message("user", ODD_TEXT), message("assistant", ODD_TEXT), question],
        [message("system", ""), message("user", ""), message("assistant", ""), message("user", " ")],
        [question, thought, question, thought],
        [question, message("assistant", "So.", thinking="Hm."), question, message("assistant", "So.", reasoning="Ah.")],
        [question, message("assistant", "<think>\nHm.\n</think>\n\nSo."), question],
        [question, message("assistant", "<think>Hm.</think>So.")],
        [message("system", parts("Be ", "brief.")), message("user", parts("Why", ODD_TEXT))],
        [question, message("assistant", parts("So.")), message("user", [{"type": "other"}, *parts("This?")])],
        [question, message("assistant", None), question],
        [question, calling],
        [system, question, calling, result(1, "Sunny"), answer, question],
        [question, message("assistant", None, tool_calls=[call(1)]), result(1, ODD_TEXT)],
        [question, {**thought, "tool_calls": [call(1), call(2, {})]}, result(1, "1"), result(2, "2")],
        [question, message("assistant", "", tool_calls=[call(1, json.dumps(ARGUMENTS))]), result(1, "{}")],
        [question, calling, result(1, {"sky": "blue", "wind": [1, None]})],
        [question, calling, result(1, parts("Sunny", "Warm"))],
        [question, message("assistant", "So.", tool_calls=[]), message("user", "<tool_response>1</tool_response>")],
        [question, message("narrator", "Meanwhile.", name="Voice")],
    ]
    options: list[Request] = [
        {},
        {"add_generation_prompt": False},
        {"tools": [WEATHER]},
        {"tools": [WEATHER, SEARCH, CLOCK], "enable_thinking": True, "thinking": True},
        {"tools": [], "enable_thinking": False, "reasoning_effort": "high"},
        {"builtin_tools": ["browser", "python", "code_interpreter"], "documents": [{"title": "A", "text": "B"}]},
    ]
    return [{"messages": messages, **option} for messages in conversations for option in options]


def random_requests(count: int) -> list[Request]:
    generator = random.Random(1)
    pieces = [*ODD_TEXT, "word", "\n\n", "<think>", "</think>", "<tool_response>", "</tool_response>", "/no_think"]

    def text() -> str:
        return "".join(generator.choices(pieces, k=generator.randrange(8)))

    def conversation() -> list[dict[str, Any]]:
        messages = [message("system", text())] * generator.randrange(2)
        for turn in range(generator.randint(1, 4)):
            messages.append(message("user", text()))
            if generator.random() < 0.4:
                messages += [message("assistant", "", tool_calls=[call(turn, {text(): text()})]), result(turn, text())]
            messages.append(message("assistant", text(), reasoning_content=generator.choice([None, text()])))
        return messages[: len(messages) - generator.randrange(2)]

    return [{"messages": conversation(), "tools": generator.choice([None, [WEATHER]])} for _ in range(count)]

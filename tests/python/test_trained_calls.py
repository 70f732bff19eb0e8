"""A trained model that calls tools, Granite 4.0 350M, behind the server and OpenAI's client."""

import functools
import json
import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from serving import Server
from test_tokenizer import Pair, random_texts, start_driver

CITY = {"type": "string", "description": "Name of the city"}
QUESTION = [{"role": "user", "content": "What's the weather like in Boston right now?"}]


def weather_tool(city=CITY, **fields):
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The current weather in a city.", "parameters": parameters}
    return [{"type": "function", "function": function | fields}]


@pytest.fixture(scope="module")
def granite():
    return Path(
        snapshot_download("ibm-granite/granite-4.0-350m", allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    )


@pytest.fixture(scope="module")
def chat(nybble, granite):
    with Server(nybble, granite, "--max-model-len", 1024) as server:
        yield functools.partial(server.client.chat.completions.create, model="", temperature=0, max_tokens=48)


def test_a_call_and_its_result(chat):
    (choice,) = chat(messages=QUESTION, tools=weather_tool()).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Boston"}

    chunks = chat(messages=QUESTION, tools=weather_tool(), stream=True)
    deltas = [delta.function for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or []]
    assert "".join(delta.arguments or "" for delta in deltas) == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "foggy"}'}
    (choice,) = chat(messages=[*QUESTION, choice.message, result], tools=weather_tool()).choices
    assert not choice.message.tool_calls
    assert "17" in choice.message.content


def test_a_strict_tool_overrules_the_model(chat):
    tools = weather_tool(CITY | {"pattern": "^[A-Z]{3}$"}, strict=True)
    (call,) = chat(messages=QUESTION, tools=tools).choices[0].message.tool_calls
    assert re.fullmatch("[A-Z]{3}", json.loads(call.function.arguments)["city"])


def test_its_tokenizer(programs, granite):
    with start_driver(programs) as driver:
        pair = Pair(driver, granite)
        pair.check(random_texts(500, pair.added))

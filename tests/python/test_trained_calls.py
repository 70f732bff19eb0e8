"""A trained model that calls tools, Granite 4.0 350M, behind the server and OpenAI's and Anthropic's clients."""

import functools
import json
import re
from pathlib import Path

import anthropic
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
def server(nybble, granite):
    with Server(nybble, granite, "--max-model-len", 1024) as running:
        yield running


@pytest.fixture(scope="module")
def chat(server):
    return functools.partial(server.client.chat.completions.create, model="", temperature=0, max_tokens=48)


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


def test_a_call_and_its_result_in_messages(server):
    function = weather_tool()[0]["function"]
    tool = {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    fields = {"model": "", "max_tokens": 48, "tools": [tool], "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.url, api_key="EMPTY", max_retries=0) as client:
        with client.messages.stream(messages=QUESTION, **fields) as stream:
            first = stream.get_final_message()
        (call,) = first.content
        assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Boston"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": '{"celsius": 17, "sky": "foggy"}'}
        history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = client.messages.create(messages=history, **fields)
    assert "17" in second.content[0].text
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.cache_read_input_tokens - 32


def test_a_call_and_its_result_in_responses(server):
    tools = [{"type": "function", **weather_tool()[0]["function"]}]
    create = functools.partial(
        server.client.responses.create, model="", temperature=0, max_output_tokens=48, tools=tools
    )
    first = create(input=QUESTION)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": '{"celsius": 17, "sky": "foggy"}'}
    assert "17" in create(input=[result], previous_response_id=first.id).output_text


def test_a_strict_tool_overrules_the_model(chat):
    tools = weather_tool(CITY | {"pattern": "^[A-Z]{3}$"}, strict=True)
    (call,) = chat(messages=QUESTION, tools=tools).choices[0].message.tool_calls
    assert re.fullmatch("[A-Z]{3}", json.loads(call.function.arguments)["city"])


def test_its_tokenizer(programs, granite):
    with start_driver(programs) as driver:
        pair = Pair(driver, granite)
        pair.check(random_texts(500, pair.added))

"""Anthropic's Messages API, through its own SDK, with models that recite one reply."""

import anthropic
import pytest
from pydantic import BaseModel
from reciters import agent
from serving import Server

WHY = [{"role": "user", "content": "Why?"}]
ASK = {"model": "local", "max_tokens": 32000, "messages": WHY, "extra_body": {"temperature": 0}}
SCHEMA = {"type": "object", "properties": {"pier": {"enum": [3]}}, "required": ["pier"]}
TOOLS = [{"name": name, "description": "At a pier.", "input_schema": SCHEMA} for name in ["tide", "wind"]]
THOUGHT, TEXT = {"type": "thinking", "thinking": "Hmm."}, {"type": "text", "text": "Wait.More."}
CALL = {"type": "tool_use", "name": "tide", "input": {"pier": 3}}


def client_of(server, **options):
    options = options or {"api_key": "EMPTY"}
    return anthropic.Anthropic(
        base_url=server.url, max_retries=0, timeout=120, _strict_response_validation=True, **options
    )


@pytest.fixture(scope="module")
def server(nybble, tmp_path_factory):
    with Server(nybble, *agent(tmp_path_factory.mktemp("model"), "tide", '{"pier": 3}')) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as opened:
        yield opened


def reply(client, **fields):
    """The blocks and how the reply ended, which must be the same streamed and whole."""

    def summary(message):
        keys = {"type", "thinking", "text", "name", "input"}
        assert all(block.signature for block in message.content if block.type == "thinking")
        return [block.model_dump(include=keys) for block in message.content], message.stop_reason, message.stop_sequence

    whole = client.messages.create(**ASK | fields)
    with client.messages.stream(**ASK | fields) as stream:
        streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole) and streamed.usage.output_tokens == whole.usage.output_tokens
    return summary(whole)


def test_blocks_and_stop_reasons(client):
    assert reply(client, tools=TOOLS) == ([THOUGHT, TEXT, CALL], "tool_use", None)
    assert reply(client, max_tokens=4) == ([THOUGHT, TEXT | {"text": "Wait."}], "max_tokens", None)
    assert reply(client, stop_sequences=["More"]) == ([THOUGHT, TEXT | {"text": "Wait."}], "stop_sequence", "More")
    assert reply(client, tools=TOOLS, tool_choice={"type": "none"})[1] == "end_turn"


def test_the_order_of_events(client):
    events = [event.type for event in client.messages.create(**ASK, tools=TOOLS, stream=True)]
    block = ["content_block_start", "content_block_delta", "content_block_delta", "content_block_stop"]
    assert events == ["message_start", *block, *block, *block[:2], block[3], "message_delta", "message_stop"]


def test_thinking(client):
    assert reply(client, thinking={"type": "adaptive"})[0][0] == THOUGHT
    assert reply(client, thinking={"type": "disabled"}, tools=TOOLS)[0] == [TEXT, CALL]
    assert reply(client, thinking={"type": "enabled", "budget_tokens": 0}, tools=TOOLS)[0] == [TEXT, CALL]


def test_forced_calls_and_formats(client):
    class Pier(BaseModel):
        is_open: bool

    blocks, reason, _ = reply(client, tools=TOOLS, tool_choice={"type": "tool", "name": "wind"})
    assert (blocks[-1], reason) == (CALL | {"name": "wind"}, "tool_use")
    blocks, reason, _ = reply(client, tools=TOOLS[1:], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert (blocks, reason) == ([THOUGHT, CALL | {"name": "wind"}], "tool_use")
    assert isinstance(client.messages.parse(**ASK, output_format=Pier).parsed_output, Pier)


def test_a_call_that_is_cut_off_is_still_an_object(nybble, tmp_path):
    with Server(nybble, *agent(tmp_path, "tide", '{"pier": ', "3}")) as server, client_of(server) as client:
        blocks, reason, _ = reply(client, tools=TOOLS, max_tokens=8)
        assert (blocks[-1]["input"]["invalid_json"].strip(), reason) == ('{"pier":', "max_tokens")


def test_a_turn_with_a_call_has_the_prompt_of_the_same_chat(server, client):
    system = [{"type": "text", "text": text} for text in ["x-anthropic-billing-header: 17", "Be brief.", "Be kind."]]
    fields = {"system": system, "tools": TOOLS}
    first = client.messages.create(**ASK | fields)
    call = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "High."}]}
    history = [
        *WHY,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result | {"is_error": True}, {"type": "text", "text": "So?"}]},
        {"role": "user", "content": "Well?"},
        {"role": "system", "content": "Go on."},
    ]
    made = {"id": call.id, "type": "function", "function": {"name": "tide", "arguments": '{"pier": 3}'}}
    chat = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        *WHY,
        {"role": "assistant", "content": "Wait.More.", "reasoning": "Hmm.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": call.id, "content": "Error: High."},
        {"role": "user", "content": "So?\nWell?"},
        {"role": "system", "content": "Go on."},
    ]
    functions = [{"name": tool["name"], "description": "At a pier.", "parameters": SCHEMA} for tool in TOOLS]
    tools = [{"type": "function", "function": function} for function in functions]
    count = server.client.chat.completions.create(
        model="", messages=chat, tools=tools, max_tokens=1
    ).usage.prompt_tokens
    assert client.messages.count_tokens(model="local", messages=history, **fields).input_tokens == count
    # Only the same tokens find that prompt's pages in the cache.
    with client.messages.stream(**ASK | fields | {"messages": history}) as stream:
        usage = stream.get_final_message().usage
    assert usage.cache_read_input_tokens == (count - 1) // 32 * 32 == count - usage.input_tokens


def test_a_last_turn_of_the_assistant_is_continued(client):
    blocks, *_ = reply(client, messages=[*WHY, {"role": "assistant", "content": "Wait."}], tools=TOOLS)
    assert blocks == [TEXT | {"text": "More."}, CALL]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": 0}, "max_tokens must be from 1"),
        ({"messages": []}, "messages must be a list"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role must be"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "content[0] is image input, but only text is supported"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type is one of Anthropic's"),
        ({"tool_choice": {"type": "any"}}, "tool_choice needs tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "rain"}}, "names none of the tools"),
        ({"container": "a"}, "container is not supported"),
    ],
)
def test_errors(client, fields, words):
    for stream in [False, True]:
        with pytest.raises(anthropic.BadRequestError) as caught:
            client.messages.create(**ASK | fields, stream=stream)
        assert caught.value.body["type"] == "error" and caught.value.body["error"]["type"] == "invalid_request_error"
        assert words in caught.value.body["error"]["message"]


def test_a_full_context_and_an_unknown_model(client):
    long = [{"role": "user", "content": "a" * 5000}]
    assert client.messages.count_tokens(model="local", messages=long).input_tokens > 5000
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**ASK | {"messages": long})
    assert caught.value.body["error"]["message"].startswith("This model's maximum context length is")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(**ASK | {"model": "other"})


def test_a_body_that_is_too_large_is_refused_in_this_shape_too(server):
    response = server.request("/v1/messages", b"", {"Content-Length": str(1 << 30)})
    assert response.status == 413 and '"type":"request_too_large"' in response.text


def test_no_value_is_a_server_error(server):
    values = [None, True, -1, 0.5, "", [], [None], [[]], [{}], ["a", 1], {}, {"type": 1}, {"type": "tool"}]
    names = ["system", "messages", "tools", "tool_choice", "thinking", "output_config", "stop_sequences", "max_tokens"]
    bodies = [{name: value} for name in names for value in values]
    for role, kind in [
        ("user", "tool_result"),
        ("assistant", "tool_use"),
        ("assistant", "thinking"),
        ("system", "text"),
    ]:
        for value in values:
            block = {"type": kind, "id": "1", "name": "f", "tool_use_id": "1"}
            block |= dict.fromkeys(["content", "input", "thinking", "text"], value)
            bodies += [{"messages": [{"role": role, "content": content}]} for content in [value, [block]]]
    for body in bodies:
        response = server.request("/v1/messages?beta=true", {"messages": WHY, "max_tokens": 1} | body)
        assert response.status in (200, 400), (body, response.text)


def test_keys_and_pings(nybble, tmp_path):
    flags = ["--api-key", "secret", "--max-num-seqs", 1, "--stream-keep-alive", 0.01, "--max-model-len", "128K"]
    with Server(nybble, *agent(tmp_path, "tide", "{}"), *flags, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}) as server:
        for options in [{"api_key": "secret"}, {"auth_token": "secret"}]:
            with client_of(server, **options) as client:
                assert reply(client, max_tokens=1)[1] == "max_tokens"
        with client_of(server) as client, pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client.messages.create(**ASK)
        events = server.queued_events("/v1/messages", {"messages": WHY, "max_tokens": 4}, "ping", "secret")
        assert [event["type"] for event in events[:2]] == ["message_start", "ping"]
        assert events[-1] == {"type": "message_stop"}

"""The Responses API as agents use it, through OpenAI's SDK and Codex, with models that recite one reply."""

import json
import os
import subprocess

import openai
import pytest
from codex_cli_bin import bundled_codex_path
from reciters import agent
from serving import Server

ASK = {"model": "local", "input": "Why?", "temperature": 0}
TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object"}, "strict": False}
LONG = {"env": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}}


@pytest.fixture(scope="module")
def server(nybble, tmp_path_factory):
    model = agent(tmp_path_factory.mktemp("model"), "tide", '{"pier": 3}')
    with Server(nybble, *model, "--response-store-size", "32K") as running:
        yield running


def strict_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="EMPTY", max_retries=0, _strict_response_validation=True)


def assert_same_prompt(server, first, second):
    """Only the same tokens find all of a prompt's pages in the cache."""
    server.request("/reset_prefix_cache", {})
    count = server.client.responses.create(**ASK | first).usage.input_tokens
    usage = server.client.responses.create(**ASK | second).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (count, (count - 1) // 32 * 32)


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "ebb"'}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
SPACE = {"type": "namespace", "name": "sea", "description": "", "tools": [TIDE]}


@pytest.mark.parametrize(
    ("tool", "written", "item", "result"),
    [
        (
            SPACE,
            ("sea__tide", "{}"),
            {"type": "function_call", "namespace": "sea", "name": "tide", "arguments": "{}"},
            {"type": "function_call_output", "output": "High."},
        ),
        (
            {"type": "custom", "name": "patch", "format": GRAMMAR},
            ("patch", '{"input": "e\\nbb"}'),
            {"type": "custom_tool_call", "name": "patch", "input": "e\nbb"},
            {"type": "custom_tool_call_output", "output": "High."},
        ),
        (
            SEARCH,
            ("tool_search", '{"query": "sea"}'),
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "sea"}},
            {"type": "tool_search_output", "tools": []},
        ),
    ],
)
def test_each_kind_of_tool(nybble, tmp_path, tool, written, item, result):
    tools = {"tools": [{"type": "web_search"}, tool]}
    with Server(nybble, *agent(tmp_path, *written)) as server, strict_client(server) as client:
        events = list(client.responses.create(**ASK | tools, stream=True))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        whole = client.responses.create(**ASK | tools).output
        for call in [done[-1], events[-1].response.output[-1], whole[-1]]:
            assert call.model_dump(include=set(item)) == item
        # The model sees its call again as it wrote it.
        own, result = whole[-1].model_dump(exclude_none=True), result | {"call_id": whole[-1].call_id}
        plain = {"type": "function_call", "call_id": own["call_id"], "name": written[0], "arguments": written[1]}
        assert_same_prompt(server, tools | {"input": [own, result]}, tools | {"input": [plain, result]})


def test_tools_among_the_items(server):
    why = {"role": "user", "content": "Why?"}
    added = {"type": "additional_tools", "tools": [TIDE]}
    assert_same_prompt(server, {"tools": [TIDE]}, {"input": [added, why, added]})
    search = {"type": "tool_search_call", "call_id": "1", "arguments": {}}
    found = {"type": "tool_search_output", "call_id": "1", "tools": [SPACE]}
    listed = {"type": "function_call_output", "call_id": "1", "output": '{"new_tools":["sea__tide"]}'}
    assert_same_prompt(
        server, {"tools": [SEARCH], "input": [search, found]}, {"tools": [SEARCH, SPACE], "input": [search, listed]}
    )
    server.json("/v1/responses", ASK | {"tools": [SPACE | {"name": "a" * 256}]})
    for tools, words in [
        ([SPACE | {"name": "a" * 257}], "is in a namespace of over 256 bytes"),
        ([{"type": "code_interpreter"}], "tools[0].type must be function, custom"),
        ([{"type": "tool_search"}], "tools[0].execution must be client"),
        ([SPACE, TIDE | {"name": "sea__tide"}], "tools[1] has the name 'sea__tide', as another tool does"),
    ]:
        assert words in server.error("/v1/responses", ASK | {"tools": tools})


def test_a_conversation_by_previous_response_id(server):
    responses, tools = server.client.responses, {"tools": [TIDE]}
    first = responses.create(**ASK | tools, instructions="Only now.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "High."}
    with responses.stream(**ASK | tools | {"input": [result]}, previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    assert (second.output_text, second.previous_response_id) == ("Done.", first.id)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    said = {"role": "assistant", "content": "Done."}
    history = [{"role": "user", "content": "Why?"}, *first.output, result, said, {"role": "user", "content": "So?"}]
    assert_same_prompt(server, tools | {"input": history}, tools | {"input": "So?", "previous_response_id": second.id})
    with pytest.raises(openai.NotFoundError, match="is stored"):
        responses.create(**ASK, previous_response_id=first.id)
    assert "GET, DELETE" in server.error(f"/v1/responses/{second.id}", {}, status=405)


def test_the_store_is_bounded_and_optional(server):
    def is_stored(response):
        return server.request(f"/v1/responses/{response['id']}").status == 200

    made = [server.json("/v1/responses", ASK) for _ in range(40)]
    kept = [is_stored(response) for response in made]
    assert kept == sorted(kept) and 5 < sum(kept) < 30 and made[-1]["store"]
    for fields in [{"store": False}, {"request_id": "mine"}]:
        response = server.json("/v1/responses", ASK | fields)
        assert not response["store"] and not is_stored(response)
    assert not is_stored(server.json("/v1/responses", ASK | {"metadata": {"a": "b" * 9000}}))
    assert is_stored(made[-1])


def test_the_store_may_be_off(nybble, tmp_path):
    with Server(nybble, *agent(tmp_path, "tide", "{}"), "--response-store-size", 0) as server:
        response = server.json("/v1/responses", ASK)
        assert not response["store"] and "is stored" in server.error(f"/v1/responses/{response['id']}", status=404)


def test_a_cut_reply_and_a_full_context(server):
    with strict_client(server) as client:
        *_, last = client.responses.create(**ASK, max_output_tokens=2, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.responses.create(**ASK | {"input": "a" * 5000})
    assert caught.value.code == "context_length_exceeded"


def test_a_stream_that_waits_is_kept_alive(nybble, tmp_path):
    flags = ["--max-num-seqs", 1, "--stream-keep-alive", 0.01, "--max-model-len", "128K"]
    with Server(nybble, *agent(tmp_path, "tide", "{}"), *flags, **LONG) as server:
        events = server.queued_events("/v1/responses", ASK, "response.in_progress", "EMPTY")
    assert [event["type"] for event in events[1:3]] == ["response.in_progress"] * 2
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == "response.completed"


def test_codex_finishes_a_turn_with_a_call(nybble, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "short.md").write_text("Be brief.")  # this model has a token for each byte
    model = agent(tmp_path, "exec_command", '{"cmd": "echo $((6 * 7))"}')
    with Server(
        nybble, *model, "--max-model-len", "64K", "--override-generation-config.temperature", 0, **LONG
    ) as server:
        (home / "config.toml").write_text(
            f"""
            model = "local"
            model_provider = "nybble"
            model_context_window = 65536
            model_instructions_file = "short.md"
            model_providers.nybble = {{name="nybble", base_url="{server.url}/v1", wire_api="responses"}}
            check_for_update_on_startup = false
            analytics.enabled = false
            features = {{plugins=false, apps=false}}
            """
        )
        command = [bundled_codex_path(), "exec", "--skip-git-repo-check", "--json", "Why?"]
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)}
        done = subprocess.run(command, cwd=home, env=env, input="", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    events = [json.loads(line) for line in done.stdout.splitlines()]
    said = [event["item"]["text"] for event in events if event.get("item", {}).get("type") == "agent_message"]
    # The model says the last only once a tool has answered, whether or not Codex's sandbox can run a command here.
    assert said == ["Wait.More.", "Done."]
    assert events[-1]["type"] == "turn.completed" and events[-1]["usage"]["cached_input_tokens"] > 0

"""Two servers behind vLLM's own router, as docs/replicas.md sets them up."""

import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager

import anthropic
import openai
import pytest
from reciters import agent
from serving import Server, wait_for
from wheel_sources import unpacked_wheel

# What the program vllm-router does, without the web framework that it imports for another mode.
LAUNCH = """
import argparse
from vllm_router.router import Router, RouterArgs
RouterArgs.add_cli_args(parser := argparse.ArgumentParser())
Router.from_args(RouterArgs.from_cli_args(parser.parse_args())).start()
"""
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def router(servers, *flags):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
        *flags,
    ]
    flags += ["--worker-urls", *(server.url for server in servers), "--log-level", "error"]
    process = subprocess.Popen(
        [sys.executable, "-c", LAUNCH, *map(str, flags)], cwd=unpacked_wheel("vllm-router==0.1.17")
    )

    def is_up():
        assert process.poll() is None
        try:
            return urllib.request.urlopen(f"{url}/health").status == 200
        except OSError:
            return False

    try:
        wait_for(is_up)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="EMPTY", max_retries=0) as client:
            yield url, client
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def servers(nybble, tmp_path_factory):
    model = agent(tmp_path_factory.mktemp("model"), "tide", '{"pier": 3}')
    with ExitStack() as stack:
        yield [stack.enter_context(Server(nybble, *model, "-dp", 2)) for _ in range(2)]


def generated(servers):
    return [server.metric("generation_tokens_total", engine=engine) for server in servers for engine in "01"]


def test_every_protocol_passes_and_every_replica_works(servers):
    ask = {"model": "local", "temperature": 0}
    chat = ask | {"messages": [{"role": "user", "content": "Why?"}]}
    with router(servers, "--policy", "round_robin") as (url, client):
        assert [model.id for model in client.models.list()] == ["local"]
        before = generated(servers)
        for number in range(4):
            reply = client.chat.completions.create(**chat, tools=[TOOL], extra_body={"cache_salt": str(number)})
            assert reply.choices[0].message.tool_calls[0].function.arguments == '{"pier": 3}'
        assert all(now > then for now, then in zip(generated(servers), before, strict=True))
        events = client.chat.completions.create(**chat, tools=[TOOL], stream=True)
        assert "".join(event.choices[0].delta.content or "" for event in events) == "Wait.More."
        assert client.completions.create(**ask, prompt="Wait.", max_tokens=1).choices[0].text == "More."
        assert client.responses.create(**ask, input="Why?").output_text.startswith("Wait.More.")
        with anthropic.Anthropic(base_url=url, api_key="EMPTY", max_retries=0) as other:
            message = other.messages.create(model="local", messages=chat["messages"], max_tokens=50, extra_body=ask)
            assert message.content[-1].text.startswith("Wait.More.")


@pytest.mark.parametrize("flags", [[], ["--intra-node-data-parallel-size", 2]], ids=["by server", "by replica"])
def test_a_session_finds_its_cache(servers, flags):
    with router(servers, "--policy", "consistent_hash", *flags) as (_, client):
        for session in range(6):
            messages, known = [], 0
            for _ in range(3):
                messages.append({"role": "user", "content": f"{len(flags)} {session} " * 40})
                reply = client.chat.completions.create(
                    model="local", messages=messages, max_tokens=2, extra_headers={"X-Session-ID": str(session)}
                )
                assert reply.usage.prompt_tokens_details.cached_tokens >= (known - 1) // 32 * 32
                known = reply.usage.prompt_tokens

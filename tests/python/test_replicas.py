"""--data-parallel-size: where requests go, what a client sees of several engines, and what happens when one dies."""

import json
import os
import random
import re
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest
from certificates import Identity
from program import CHECKPOINTS, EMULATION
from prometheus_client.parser import text_string_to_metric_families
from reciters import reciter
from serving import Server, events_of, followers_of, read_all, wait_for

MODEL = CHECKPOINTS / "qwen2-awq-gemm"
ROUTE = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 4, "temperature": 0}
ENDLESS = SHORT | {"max_tokens": 100_000}
LONG = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}


def on(replica):
    return {"X-data-parallel-rank": str(replica)}


def start(nybble, model, *flags, **options):
    return Server(
        nybble, model, "--device", "cpu", "--threads", 1, "--max-model-len", "128K", *flags, env=LONG, **options
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It says "Tick.Tock." without end."""
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}Tock."
    return reciter(tmp_path_factory.mktemp("model"), ["Tock.", "Tick.", "Tock."], template, [])


@pytest.fixture(scope="module")
def shared_server(nybble, model):
    with start(nybble, model, "-dp", 2, "--served-model-name", "local") as running:
        yield running


@pytest.fixture
def server(shared_server):
    wait_for(lambda: samples(shared_server, "nybble:replica_ready") == [1, 1] and running(shared_server) == [0, 0])
    return shared_server


def samples(server, name):
    """By replica; None for one that reports none."""
    families = text_string_to_metric_families(server.request("/metrics").text)
    found = {s.labels["engine"]: s.value for family in families for s in family.samples if s.name == name}
    return [found.get("0"), found.get("1")]


def running(server):
    return samples(server, "vllm:num_requests_running")


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_a_client_cannot_tell_replicas_from_one_server(nybble, model, server):
    draw = random.Random(0)
    chat = {"messages": [{"role": "user", "content": "é\ud800"}], "max_tokens": 5, "seed": 1}
    asked = [
        ("GET", path, None) for path in ["/", "/page/main.js", "/version", "/ping", "/none", ROUTE, "/v1/responses/x"]
    ]
    asked += [
        ("HEAD", "/version", None),
        ("POST", "/health", {}),
        ("PUT", "/metrics", {}),
        ("POST", "/flush_cache", {}),
    ]
    asked += [
        ("POST", "/tokenize", {"prompt": "abc"}),
        ("POST", "/none", bytes(3 << 20)),
        ("POST", ROUTE, b"{"),
        ("POST", ROUTE, b"[]"),
    ]
    asked += [("POST", ROUTE, SHORT | odd) for odd in [{"model": "other"}, {"prompt": [-1, {}]}, {"top_p": 7}]]
    asked += [("POST", "/v1/responses", {"input": "a", "previous_response_id": id}) for id in ["resp_x", 7]]
    for path, body in [(ROUTE, SHORT | {"logprobs": 20, "max_tokens": 300}), ("/v1/chat/completions", chat)]:
        for stream in [False, True]:
            asked.append(
                ("POST", path, body | {"stream": stream, "request_id": "same", "cache_salt": str(draw.random())})
            )

    def seen_at(server):
        for method, path, body in asked:
            response = server.request(path, body, {"X-Request-Id": "7"}, method)
            # One server refuses a wrong route before it has read the body, and so closes the connection.
            headers = sorted(header for header in response.getheaders() if header[0] != "Connection")
            yield path, response.status, headers, re.sub(r'"created":\d+', "", response.text)

    with start(nybble, model, "--served-model-name", "local") as alone:
        for ours, expected in zip(seen_at(server), seen_at(alone), strict=True):
            assert ours == expected


def test_chats_keep_their_cache_and_use_both_replicas(server):
    system, before = "Be brief. " * 30, samples(server, "vllm:generation_tokens_total")

    def chat(number):
        messages, lost, history = [{"role": "system", "content": system}], 0, 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"Chat {number}, turn {turn}. " * 5})
            reply = server.client.chat.completions.create(
                model="local", messages=messages, max_tokens=40, temperature=0
            )
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            lost += reply.usage.prompt_tokens_details.cached_tokens < (history - 1) // 32 * 32
            history = reply.usage.prompt_tokens
        return lost

    # With one request always open, new chats go to the other replica too. Three at once can overload none.
    held = {"messages": [{"role": "system", "content": system}, {"role": "user", "content": "?"}], "temperature": 0}
    with server.begin("/v1/chat/completions", held), ThreadPoolExecutor(3) as pool:
        wait_for(lambda: 1 in running(server))
        assert sum(pool.map(chat, range(9))) == 0
    assert all(now > then for now, then in zip(samples(server, "vllm:generation_tokens_total"), before, strict=True))


def test_work_is_spread_and_ends_when_clients_leave(server):
    connections = [server.begin(ROUTE, ENDLESS | {"stream": number % 2 == 0}) for number in range(8)]
    wait_for(lambda: running(server) == [4, 4])
    for connection in connections:
        connection.close()
    wait_for(lambda: running(server) == [0, 0])


def test_the_header_of_routers_chooses_and_a_reset_reaches_all(server):
    def cached():
        replies = [server.request(ROUTE, SHORT | {"prompt": "b" * 70}, on(replica)) for replica in [0, 1]]
        return [json.loads(reply.text)["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

    assert (cached(), cached()) == ([0, 0], [64, 64])
    assert server.request("/reset_prefix_cache", {}).status == 200
    assert cached() == [0, 0]
    wait_for(lambda: len(re.findall(r"status=200 prompt_tokens=70 .* replica=1\n", server.log())) == 3)
    assert server.log().count("prompt_tokens=70 ") == 6
    for wrong in ["2", "-1", "1x", "9" * 30]:
        assert "from 0 to 1" in server.error(ROUTE, SHORT, headers=on(wrong))


@pytest.mark.parametrize("replica", [0, 1])
def test_a_stored_response_is_found_on_its_replica(server, replica):
    responses, ask = server.client.responses, {"model": "local", "input": "Why?", "max_output_tokens": 3}
    whole = responses.create(**ask, extra_headers=on(replica))
    *_, last = responses.create(**ask, extra_headers=on(replica), stream=True)
    for first in [whole, last.response]:
        for _ in range(2):
            assert responses.retrieve(first.id).id == first.id
            assert responses.create(**ask, previous_response_id=first.id).usage.input_tokens > first.usage.input_tokens
        responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(first.id)


def test_a_death_fails_only_its_own_requests_in_each_protocols_words(server):
    ask = {"model": "local", "stream": True, "extra_headers": on(1), "extra_body": {"temperature": 0}}
    chat = {"messages": [{"role": "user", "content": "Why?"}], "max_tokens": 100_000}
    spared = server.client.completions.create(prompt="a", max_tokens=100_000, **ask | {"extra_headers": on(0)})
    completion = server.client.chat.completions.create(**chat, **ask)
    response = server.client.responses.create(input="Why?", **ask)
    with (
        anthropic.Anthropic(base_url=server.url, api_key="EMPTY", max_retries=0) as client,
        ThreadPoolExecutor() as pool,
    ):
        message = client.messages.create(**chat, **ask)
        whole = pool.submit(server.error, ROUTE, ENDLESS, status=503, headers=on(1))
        wait_for(lambda: running(server) == [1, 4])
        os.kill(followers_of(server.process.pid)[1], signal.SIGKILL)
        assert whole.result() == "replica 1 has stopped"
        with pytest.raises(anthropic.APIStatusError, match="replica 1 has stopped"):
            list(message)
    with pytest.raises(openai.APIError, match="replica 1 has stopped"):
        list(completion)
    first, *events, last = response
    assert (last.type, last.response.id, last.sequence_number) == (
        "response.failed",
        first.response.id,
        len(events) + 1,
    )

    assert [server.request(path, body).status for path, body in [("/health", None), *[(ROUTE, SHORT)] * 4]] == [200] * 5
    wait_for(lambda: "replica 1 is ready again" in server.log())
    assert "error: replica 1 died of signal 9 (Killed); it starts again in 0 s" in server.log()
    assert server.request(ROUTE, SHORT, on(1)).status == 200
    assert (running(server), samples(server, "nybble:replica_restarts_total")) == ([1, 0], [0, 1])
    spared.close()


def test_a_stalled_replica_is_replaced_and_one_that_cannot_start_is_tried_again(nybble, tmp_path):
    (link := tmp_path / "model").symlink_to(MODEL)
    flags = ["-dp", 2, *EMULATION, "--max-num-batched-tokens", 16384, "--stall-timeout", 0.5]
    with start(nybble, link, *flags) as server:
        link.unlink()
        ids = SHORT | {"prompt": [1] * 16_000}
        assert "stalled" in server.error(ROUTE, ids, status=503, headers=on(0))
        wait_for(lambda: "replica 0 is not healthy, and is ended" in server.log())
        for replica in followers_of(server.process.pid).values():
            os.kill(replica, signal.SIGKILL)
        wait_for(lambda: re.search("replica 1 failed: .*model.*; it starts again in 1 s", server.log()))
        assert server.error("/health", status=503) == server.error(ROUTE, ids, status=503) == "no replica is ready"
        link.symlink_to(MODEL)
        wait_for(lambda: samples(server, "nybble:replica_ready") == [1, 1])


def test_ranks_seeds_keys_and_tls_and_nothing_outlives_the_front(nybble, tmp_path):
    own = Identity(tmp_path, "server")
    flags = [
        "-dp",
        2,
        "-tp",
        2,
        "--seed",
        1,
        "--api-key",
        "k",
        "--ssl-certfile",
        own.certificate,
        "--ssl-keyfile",
        own.key,
    ]
    tls = ssl.create_default_context(cafile=own.certificate)
    with start(nybble, MODEL, *flags, tls=tls, status=-signal.SIGKILL) as server:

        def tokens(replica, **fields):
            body = {"prompt": [1, 2, 3], "max_tokens": 12, "ignore_eos": True} | fields
            reply = server.request(ROUTE, body, on(replica) | {"x-api-key": "k"})
            return json.loads(reply.text)["choices"][0]["token_ids"]

        assert "no valid API key" in server.error(ROUTE, SHORT, status=401)
        assert tokens(0) != tokens(1)
        seeded = tokens(0, seed=5)
        os.kill(followers_of(followers_of(server.process.pid)[1])[1], signal.SIGKILL)
        wait_for(lambda: "replica 1 is ready again" in server.log())
        assert "replica 1 failed: rank 1 died of signal 9" in server.log()
        assert tokens(1, seed=5) == seeded
        replicas = list(followers_of(server.process.pid).values())
        processes = replicas + [followers_of(replica)[1] for replica in replicas]
        server.process.kill()
        wait_for(lambda: all(map(is_gone, processes)))


def test_sigterm_drains(nybble, model):
    with start(nybble, model, "-dp", 2, "--drain-timeout", 600) as server:
        replicas = followers_of(server.process.pid).values()
        endless = server.begin(ROUTE, ENDLESS | {"stream": True})
        finite = server.begin(ROUTE, SHORT | {"max_tokens": 1000, "stream": True})
        assert finite.recv(1) and endless.recv(1)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.request("/health").status == 503)
        assert "shutting down" in server.error(ROUTE, SHORT, status=503)
        assert events_of(read_all(finite).partition("\r\n\r\n")[2])[-1]["choices"][0]["finish_reason"] == "length"
        server.process.send_signal(signal.SIGTERM)
        assert "shut down" in events_of(read_all(endless).partition("\r\n\r\n")[2])[-1]["error"]["message"]
        server.process.wait(60)
        assert all(map(is_gone, replicas)) and "error:" not in server.log()


def test_replicas_on_each_device_divide_its_memory(nybble, device):
    with Server(nybble, MODEL, "--device", device, "-dp", 2) as server:
        body = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "ignore_eos": True}
        first, second = (json.loads(server.request(ROUTE, body, on(replica)).text)["choices"] for replica in [0, 1])
        assert first == second
        share = server.json("/explain")["memory"]["available"]
    assert share <= 0.55 * nybble.json("explain", MODEL, "--device", device)["memory"]["available"]


def test_what_stops_the_start_is_said_once(nybble, tmp_path):
    import nybble as library

    assert "config.json" in nybble.error("serve", tmp_path, "-dp", 3, "--port", 0, "--device", "cpu")
    assert "opencl" in nybble.error("serve", MODEL, "-dp", 2, "--device", "opencl:99").lower()
    for count in [0, 257]:
        assert "--data-parallel-size" in nybble.error("serve", MODEL, "-dp", count, status=2)
    assert "not by hand" in nybble.error("replica", 0)
    with pytest.raises(ValueError, match="only `nybble serve` has replicas"):
        library.LLM(str(MODEL), data_parallel_size=2)

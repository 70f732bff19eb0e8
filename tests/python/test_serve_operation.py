"""Limits, keys, load, failures and shutdown, on a small model that takes token ids."""

import json
import random
import re
import signal
import socket
from pathlib import Path

import pytest
from program import CHECKPOINTS, EMULATION, Copy
from serving import Server, events_of, read_all, wait_for

MODEL = CHECKPOINTS / "qwen2-awq-gemm"
ROUTE = "/v1/completions"
SHORT = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 100_000}


def roomy_server(nybble, *flags):
    return Server(nybble, MODEL, "--max-model-len", "128K", *flags, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"})


@pytest.fixture(scope="module")
def server(nybble, device):
    with roomy_server(nybble, "--device", device, "--header-timeout", 0.3) as running:
        yield running


def body_of(response):
    return response.split("\r\n\r\n", 1)[1]


def test_token_ids_alone(server):
    (choice,) = server.json(ROUTE, SHORT | {"model": "checkpoints/qwen2-awq-gemm", "best_of": 1, "unknown": 1})[
        "choices"
    ]
    assert (choice["text"], len(choice["token_ids"])) == ("", 4)
    assert "has no tokenizer" in server.error(ROUTE, {"prompt": "a"})
    assert "has no tokenizer" in server.error("/v1/chat/completions", {"messages": []})


def test_limits(server):
    assert "no route" in server.error("/v2", status=404)
    assert "takes POST" in server.error(ROUTE, status=405)
    assert "not valid JSON" in server.error(ROUTE, b'{"prompt": "\xff"}')
    assert "must be a JSON object" in server.error(ROUTE, b"[]")
    assert "levels deep" in server.error(ROUTE, b"[" * 100_000)
    assert "32 MiB" in server.error(ROUTE, b" " * (33 << 20), status=413)
    assert "64 KiB" in server.error("/health", headers={f"x-{i}": "a" * 1000 for i in range(70)}, status=431)
    assert "choices" in server.error(ROUTE, {"prompt": [[1]] * 100, "n": 100})
    for text, status in [(b"GET /health HTTP/1.1\r\nHost:", 408), (b"\x16\x03\x01 nonsense\r\n\r\n", 400)]:
        connection = server.connect()
        connection.sendall(text)
        assert json.loads(body_of(read_all(connection)))["error"]["code"] == status
    assert (
        server.request(ROUTE, b"\xef\xbb\xbf" + json.dumps(SHORT, indent=1).replace("\n", "\r\n").encode()).status
        == 200
    )


def test_pipelining_chunks_and_expect(server):
    data = json.dumps(SHORT | {"stream": True}).encode()
    connection = server.connect()
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n")
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(
        b"%x\r\n%b\r\n0\r\n\r\nGET /version?a=b HTTP/1.1\r\nConnection: close\r\nX-Request-Id: 7\r\n\r\n"
        % (len(data), data)
    )
    text = read_all(connection)
    assert text.count("HTTP/1.1 200 OK") == 2 and text.index("[DONE]") < text.index("X-Request-Id: 7")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work(server, stream):
    aborted = server.metric("request_success_total", finished_reason="abort")
    with server.begin(ROUTE, ENDLESS | {"stream": stream, "n": 2}):
        wait_for(lambda: server.metric("num_requests_running") == 2)
    wait_for(server.is_idle)
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 2


def test_a_thousand_streams_of_which_half_leave(server):
    def resident_kib():
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    chance = random.Random(1)
    sizes = []
    for _ in range(3):
        bodies = [
            SHORT | {"prompt": chance.choices(range(128), k=40), "max_tokens": 30, "stream": True} for _ in range(1000)
        ]
        connections = [server.begin(ROUTE, body) for body in bodies]
        chance.shuffle(connections)
        for connection in connections[:500]:
            connection.recv(chance.randrange(1, 2000))
            connection.close()
        assert server.request("/health").status == 200
        assert all(len(events_of(body_of(read_all(connection)))) == 30 for connection in connections[500:])
        wait_for(server.is_idle)
        sizes.append(resident_kib())
        server.request("/reset_prefix_cache", {})  # which may fill all the memory of the plan
    assert sizes[2] - sizes[1] < 8000, sizes


def test_the_prefix_cache_and_its_reset(server):
    def cached(**fields):
        return server.json(ROUTE, SHORT | {"prompt": [5] * 70} | fields)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    hits = server.metric("prefix_cache_hits_total")
    assert [cached(), cached(), cached(cache_salt="other")] == [0, 64, 0]
    assert server.metric("prefix_cache_hits_total") == server.metric("gpu_prefix_cache_hits_total") == hits + 64
    assert server.request("/flush_cache?timeout=1", b"").status == 200
    assert cached() == 0


def test_preemption_changes_no_bit(nybble):
    body = {
        "prompt": [[number] * (20 + number) for number in range(12)],
        "max_tokens": 60,
        "seed": 3,
        "logprobs": 1,
        "ignore_eos": True,
    }
    replies = []
    for flags in [["--no-enable-prefix-caching"], ["--num-gpu-blocks-override", 16]]:
        with Server(nybble, MODEL, "--device", "cpu", "--max-model-len", 128, *flags) as server:
            replies.append((server.json(ROUTE, body)["choices"], server.metric("num_preemptions_total") > 0))
    assert replies == [(replies[0][0], False), (replies[0][0], True)]


def test_defaults_come_from_the_generation_config_and_the_seed(nybble, tmp_path):
    model = Copy("qwen2-awq-gemm", tmp_path).save()
    (model / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 3}')

    def tokens(*flags):
        with Server(nybble, model, *flags) as server:
            return [server.json(ROUTE, SHORT | {"max_tokens": None})["choices"][0]["token_ids"] for _ in range(2)]

    first, second = tokens()
    assert first == second and len(first) == 3
    first, second = tokens("--generation-config", "vllm", "--seed", 4)
    assert first != second and [first, second] == tokens("--generation-config", "vllm", "--seed", 4)


def test_a_full_queue(nybble):
    with roomy_server(nybble, "--max-num-seqs", 1, "--max-queued", 1) as server:
        with server.begin(ROUTE, ENDLESS), server.begin(ROUTE, ENDLESS):
            wait_for(lambda: server.metric("num_requests_running") == server.metric("num_requests_waiting") == 1)
            assert "queue" in server.error(ROUTE, SHORT, status=429)
            assert server.request(ROUTE, SHORT).getheader("Retry-After") == "1"
        wait_for(server.is_idle)
        assert "the queue holds 2" in server.error(ROUTE, SHORT | {"n": 3})
        assert server.request(ROUTE, SHORT).status == 200


def test_a_stalled_step_fails_health_and_its_requests(nybble):
    flags = ["--device", "cpu", *EMULATION, "--threads", 1, "--max-num-batched-tokens", 4096, "--stall-timeout", 0.2]
    with roomy_server(nybble, *flags) as server:
        (event,) = server.events(ROUTE, SHORT | {"prompt": [1] * 4000})
        assert "stalled" in event["error"]["message"] and "stalled" in server.error("/health", status=503)
        wait_for(lambda: server.request("/health").status == 200, 600)  # TSan makes this step take over a minute


def test_non_finite_logits_fail_their_request_alone(nybble, tmp_path):
    copy = Copy("qwen3-fp16-yarn", tmp_path)
    dtype, shape, table = copy.tensors["model.embed_tokens.weight"]
    copy.tensors["model.embed_tokens.weight"] = (dtype, shape, b"\xff\x7f" + table[2:])
    with Server(nybble, copy.save()) as server:
        assert "not finite" in server.error(ROUTE, SHORT | {"prompt": [0]}, status=500)
        assert server.request(ROUTE, SHORT | {"logit_bias": {"0": -100}}).status == 200
        assert server.metric("corrupted_requests_total") == 1


def test_sigterm_drains(nybble):
    with roomy_server(nybble, "--device", "cpu", "--drain-timeout", 600) as server:
        endless = server.begin(ROUTE, ENDLESS | {"stream": True})
        finite = server.begin(ROUTE, SHORT | {"max_tokens": 2000, "stream": True})
        wait_for(lambda: server.metric("num_requests_running") == 2)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.request("/health").status == 503)
        assert "shutting down" in server.error(ROUTE, SHORT, status=503)
        assert events_of(body_of(read_all(finite)))[-1]["choices"][0]["finish_reason"] == "length"
        server.process.send_signal(signal.SIGTERM)
        assert "shut down" in events_of(body_of(read_all(endless)))[-1]["error"]["message"]
        server.process.wait(60)


def test_what_stops_start_up(nybble):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in nybble.error("serve", MODEL, "--port", taken.getsockname()[1])
    assert "--grpc" in nybble.error("serve", MODEL, "--grpc")
    assert "top_p" in nybble.error("serve", MODEL, "--port", 0, "--override-generation-config", '{"top_p": 2}')

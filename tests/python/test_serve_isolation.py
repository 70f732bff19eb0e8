"""No request hurts another: by its memory, its schema, or the time that it takes to read."""

import json
import re
import select
import signal
from pathlib import Path

import pytest
from program import CHECKPOINTS
from reciters import reciter
from serving import Server, events_of, read_all, wait_for

ROUTE = "/v1/completions"
SHORT = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True}
LONG_CONTEXT = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
# It renders for some seconds, and gives one token.
SLOW_TEMPLATE = "{% for i in range(3000) %}{% for j in range(3000) %}{% endfor %}{% endfor %}a"
HELLO = {"messages": [{"role": "user", "content": ""}], "max_tokens": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reciter(tmp_path_factory.mktemp("model"), ["Yes.", "<end>"], SLOW_TEMPLATE, ["<end>"])


def serve(nybble, model, *flags):
    return Server(nybble, model, "--device", "cpu", "--threads", 1, "--max-model-len", "32K", *flags, env=LONG_CONTEXT)


@pytest.fixture(scope="module")
def server(nybble, model):
    with serve(nybble, model) as running:
        yield running


@pytest.fixture(scope="module")
def tight(nybble, model):
    with serve(nybble, model, "--max-request-memory", "16M") as running:
        yield running


def claimed(server):
    return server.metric("request_memory_bytes")


def has_answered(connection):
    return bool(select.select([connection], [], [], 0)[0])


@pytest.mark.parametrize("flags", [[], ["--no-enable-prefix-caching"]])
def test_choices_share_a_prompt_and_its_logprobs(nybble, flags):
    def peak_mib():
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10

    body = {"prompt": [9] * 400, "prompt_logprobs": 20, "max_tokens": 1}
    with Server(nybble, CHECKPOINTS / "qwen2-awq-gemm", "--device", "cpu", *flags) as server:
        (alone,) = server.json(ROUTE, body)["choices"]
        before = peak_mib()
        text = server.request(ROUTE, body | {"n": 100}).text
        assert peak_mib() - before < 20 < len(text) >> 20
        assert text.count(json.dumps(alone["prompt_logprobs"], separators=(",", ":"))) == 100


def test_equal_prompts_each_have_all_their_logprobs(server):
    events = server.events(ROUTE, {"prompt": [[7] * 1500] * 2, "n": 2, "prompt_logprobs": 0, "max_tokens": 1})
    assert [len(event["choices"][0]["prompt_logprobs"]) for event in events] == [1500] * 4


def test_a_large_event_is_sent_whole(server):
    response = server.request(ROUTE, SHORT | {"prompt": [9] * 14000, "prompt_logprobs": 20, "stream": True})
    first, *rest = events_of(response.text)
    assert len(response.text) > 16 << 20 and len(first["choices"][0]["prompt_logprobs"]) == 14000 and len(rest) == 3


def test_the_stream_of_generate_is_linear_in_its_tokens(server):
    params = {"max_new_tokens": 4000, "ignore_eos": True, "temperature": 0}
    body = {"input_ids": [1], "return_logprob": True, "sampling_params": params, "stream": True}
    text = server.request("/generate", body).text
    counts = [len(event["meta_info"]["output_token_logprobs"]) for event in events_of(text)]
    assert counts[:50] == list(range(1, 51)) and counts[-1] == 4000 and len(text) < 4000 * 4200


def test_what_can_never_fit_is_refused_before_any_work(tight):
    tokens = tight.metric("prompt_tokens_total")
    for fields in [
        {"prompt": [9] * 400, "n": 100, "prompt_logprobs": 20},
        {"max_tokens": 30_000, "logprobs": 20},
        {"prompt": [9] * 8000, "n": 128},
        {"unknown": "a" * (200 << 10)},
        {"unknown": "a" * (9 << 20)},
    ]:
        assert "half of --max-request-memory" in tight.error(ROUTE, SHORT | fields)
    assert tight.metric("prompt_tokens_total") == tokens
    wait_for(lambda: claimed(tight) == 0)


def test_uploads_count_as_they_arrive_and_leave_room_for_small_requests(tight):
    def upload(sent):
        connection = tight.connect()
        connection.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: 30000000\r\n\r\n" + b" " * sent)
        return connection

    silent = [upload(0) for _ in range(5)]
    first = upload(7 << 20)
    wait_for(lambda: claimed(tight) == 7 << 20)
    second = read_all(upload(5 << 20))
    assert " 429 " in second and "Retry-After" in second
    assert tight.request(ROUTE, SHORT | {"prompt": [9] * 2000, "prompt_logprobs": 20}).status == 429
    assert tight.request(ROUTE, SHORT).status == 200
    for connection in [first, *silent]:
        connection.close()
    wait_for(lambda: claimed(tight) == 0)
    assert tight.request(ROUTE, SHORT | {"prompt": [9] * 2000, "prompt_logprobs": 20}).status == 200


def test_a_client_that_reads_nothing_is_told_when_its_events_no_longer_fit(tight):
    errors = tight.metric("request_success_total", finished_reason="error")
    connection = tight.begin(ROUTE, SHORT | {"max_tokens": 30_000, "n": 4, "logprobs": 20, "stream": True})
    wait_for(lambda: tight.metric("request_success_total", finished_reason="error") == errors + 4)
    last = json.loads(read_all(connection).rsplit("data: ", 2)[1])
    assert "the client has not read" in last["error"]["message"]
    wait_for(lambda: claimed(tight) == 0)


def test_slow_reading_holds_up_no_other_request_and_ends_when_its_client_leaves(server):
    slow = [server.begin("/v1/chat/completions", HELLO) for _ in range(12)]
    assert server.request(ROUTE, SHORT).status == 200
    assert not any(map(has_answered, slow))
    tokens = server.metric("prompt_tokens_total")
    for connection in slow:
        connection.close()
    wait_for(lambda: claimed(server) == 0)
    assert server.metric("prompt_tokens_total") == tokens


def test_slow_reading_does_not_hold_up_a_shutdown(nybble, model):
    with serve(nybble, model, "--drain-timeout", 0) as server:
        slow = [server.begin("/v1/chat/completions", HELLO) for _ in range(12)]
        assert server.request(ROUTE, SHORT).status == 200
        server.process.send_signal(signal.SIGTERM)
        assert all("the server has shut down" in read_all(connection) for connection in slow)
        server.process.wait(60)


def test_a_slow_schema_slows_only_its_own_request(nybble, smollm):
    def strings(count):
        return [{"type": "string", "pattern": "^.*e.{7}$", "maxLength": 99 + j} for j in range(count)]

    arrays = [{"type": "array", "minItems": 1, "maxItems": 9 + i, "items": {"anyOf": strings(12)}} for i in range(100)]
    fields = {"structured_outputs": {"json": {"anyOf": arrays}}, "max_tokens": 60, "temperature": 0}
    flags = ["--device", "cpu", "--threads", 1, "--load-format", "dummy", "--hf-overrides.num_hidden_layers", 1]
    with Server(nybble, smollm, *flags) as server:
        quote = server.json("/tokenize", {"prompt": '["'})["tokens"][0]
        slow = server.begin(ROUTE, fields | {"prompt": "a", "logit_bias": {quote: 100}})
        wait_for(lambda: server.metric("generation_tokens_total") > 0)
        before = server.metric("generation_tokens_total")
        assert server.json(ROUTE, SHORT | {"max_tokens": 40})["usage"]["completion_tokens"] == 40
        # In step with the other, it would have had 40 tokens too.
        assert server.metric("generation_tokens_total") - before < 40 + 20
        slow.close()
        wait_for(server.is_idle)

"""The server's line for each request, and /ping."""

import fcntl
import json
import os
import re
import subprocess

import pytest
from reciters import reciter
from serving import Server, wait_for

SECRET = "my private words " * 5
KEY = {"Authorization": "Bearer sesame"}
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = reciter(
        tmp_path_factory.mktemp("m"), ["<go>", "On ", "and on ", "On "], "{{ messages[0].content }}<go>", []
    )
    return [folder, "--device", "cpu", "--threads", "1", "--hf-overrides", '{"max_position_embeddings": 200000}']


@pytest.fixture(scope="module")
def server(nybble, model):
    with Server(nybble, *model, "--api-key", "sesame") as running:
        yield running


def lines_of(log):
    lines = (line.split()[1:] for line in log.splitlines() if line.startswith("request: "))
    return [{"route": f"{method} {path}"} | dict(field.split("=") for field in rest) for method, path, *rest in lines]


def logged(server, action):
    """What the action returns, and the one line that it adds."""
    before = len(lines_of(server.log()))
    result = action()
    (line,) = wait_for(lambda: lines_of(server.log())[before:])
    return result, line


def test_a_line_has_the_counts_of_the_reply_and_none_of_its_text(server):
    for cached in ("0", "64"):
        response, line = logged(server, lambda: server.request("/v1/chat/completions?private=1", CHAT, KEY))
        usage = json.loads(response.text)["usage"]
        assert 0 < float(line.pop("ttft_ms")) <= float(line.pop("duration_ms"))
        counts = {name: str(usage[name]) for name in ("prompt_tokens", "completion_tokens")}
        assert line == {"route": "POST /v1/chat/completions", "status": "200", "cached_tokens": cached} | counts
    _, line = logged(server, lambda: server.request("/v1/messages", CHAT | {"stream": True}, KEY))
    assert (line["route"], line["completion_tokens"], line["cached_tokens"]) == ("POST /v1/messages", "3", "64")
    assert not re.search("private|sesame|and on", server.log())


@pytest.mark.parametrize(
    "path, body, headers, route, status",
    [
        ("/v1/models", None, {}, "GET /v1/models", "401"),
        ("/v1/chat/completions", CHAT | {"model": SECRET}, KEY, "POST /v1/chat/completions", "404"),
        ("/v1/responses/resp_private", None, KEY, "GET /v1/responses/ID", "404"),
        ("/" + "x" * 1000, None, KEY, "GET /" + "x" * 127, "404"),
        ("/health", {}, {}, "POST /health", "405"),
    ],
)
def test_refusals_are_logged(server, path, body, headers, route, status):
    _, line = logged(server, lambda: server.request(path, body, headers))
    assert float(line.pop("duration_ms")) >= 0 and line == {"route": route, "status": status}
    assert "private" not in server.log()


def test_ping_needs_no_key_and_probes_are_not_logged(server):
    def probe():
        for method, path in [("GET", "/ping"), ("POST", "/ping"), ("GET", "/health")]:
            response = server.request(path, method=method)
            assert (response.status, response.text) == (200, "")
        server.request("/metrics")
        server.request("/version", headers=KEY)

    assert logged(server, probe)[1]["route"] == "GET /version"


def test_replies_that_end_early(nybble, model):
    endless = CHAT | {"max_tokens": 100_000}
    with Server(nybble, *model, "--drain-timeout", 0) as server:
        for streams, status in [(True, "200"), (False, "499")]:
            connection = server.begin("/v1/chat/completions", endless | {"stream": streams})
            wait_for(lambda: server.metric("num_requests_running"))
            _, line = logged(server, connection.close)
            assert (line["status"], line["disconnected"]) == (status, "true")
            wait_for(server.is_idle)
        with server.begin("/v1/chat/completions", endless | {"stream": True}) as connection:
            connection.recv(1)
            server.process.terminate()
            while connection.recv(1 << 20):
                pass
        assert server.process.wait(60) == 0
        assert lines_of(server.log())[-1]["stream_error"] == "503"


@pytest.mark.parametrize(
    "flags, routes",
    [(["--disable-uvicorn-access-log"], []), (["--disable-access-log-for-endpoints", "/version"], ["GET /ping"])],
)
def test_vllms_flags_quiet_it(nybble, model, flags, routes):
    with Server(nybble, *model, *flags) as server:
        for path in ("/ping", "/version", "/version"):
            server.request(path)
        assert [line["route"] for line in lines_of(server.log())] == routes


def test_a_log_that_nobody_reads_does_not_stop_the_server(nybble, model):
    server = Server(nybble, *model)
    with subprocess.Popen(server.command, stderr=subprocess.PIPE, bufsize=0) as process:
        try:
            server.port = int(next(line for line in process.stderr if b"listening" in line).rsplit(b":", 1)[1])
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            assert {server.request("/" + "x" * 127).status for _ in range(50)} == {404}
            server.request("/ping")  # by now the last of those has been dropped
            written = os.read(process.stderr.fileno(), 1 << 20).count(b"\n")
            server.request("/version")
            assert process.stderr.readline().startswith(b"request: GET /version")
            assert process.stderr.readline().startswith(b"note: %d earlier requests" % (50 - written))
        finally:
            process.terminate()

"""Who may use a server: keys, origins and hosts, and settings that an unset shell variable would leave empty."""

import re
from pathlib import Path

import pytest
from program import CHECKPOINTS
from prometheus_client.parser import text_string_to_metric_families
from serving import Server

MODEL = CHECKPOINTS / "qwen2-awq-gemm"
ROUTE = "/v1/completions"
SHORT = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True}
ALLOW_ORIGIN = "Access-Control-Allow-Origin"


def start(nybble, *flags, **options):
    return Server(nybble, MODEL, "--device", "cpu", "--threads", 1, *flags, **options)


@pytest.fixture(scope="module")
def server(nybble):
    with start(nybble) as running:
        yield running


def test_it_listens_on_loopback_alone(server):
    listening = [line.split()[1] for line in Path("/proc/net/tcp").read_text().splitlines() if line.split()[3] == "0A"]
    assert [address for address in listening if address.endswith(f":{server.port:04X}")] == [
        f"0100007F:{server.port:04X}"
    ]


def test_a_foreign_page_is_refused_before_any_work(server):
    own = f"127.0.0.1:{server.port}"
    tokens = server.metric("prompt_tokens_total")
    lookalikes = [f"http://{own}.other.test", f"http://{own}@other.test", f"ftp://{own}", own]
    for origin in ["https://other.test", "null", "http://localhost:3000", "http://127.0.0.1", *lookalikes]:
        # A page needs no preflight to post plain text.
        headers = {"Origin": origin, "Content-Type": "text/plain", "Sec-Fetch-Site": "cross-site"}
        for method, path in [("POST", ROUTE), ("OPTIONS", ROUTE), ("GET", "/metrics"), ("POST", "/flush_cache")]:
            assert "--allowed-origins" in server.error(path, SHORT, status=403, headers=headers, method=method)
        assert server.request(ROUTE, SHORT, {"Origin": origin}).getheader(ALLOW_ORIGIN) is None
    assert server.metric("prompt_tokens_total") == tokens


def test_a_foreign_host_is_refused_on_loopback(server):
    for host in ["other.test", "other.test:8000", "localhost.other.test", "127.0.0.1.other.test", "192.0.2.1", "[::1"]:
        # After DNS rebinding a browser takes the server for the page's own.
        for more in [{}, {"Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}]:
            for path, body in [(ROUTE, SHORT), ("/", None), ("/health", None)]:
                assert "--allowed-hosts" in server.error(path, body, status=403, headers={"Host": host} | more)


def test_local_clients_and_the_own_page_are_served(server):
    for host in [
        "localhost",
        "LocalHost.:9000",
        "app.localhost:1",
        "127.0.0.1:9000",
        "127.8.9.1",
        "[::1]:9",
        "0.0.0.0",
    ]:
        for more in [{}, {"Origin": f"http://{host}"}, {"Origin": f"https://{host}"}]:
            response = server.request(ROUTE, SHORT, {"Host": host} | more)
            assert (response.status, response.getheader(ALLOW_ORIGIN)) == (200, None), response.text
    # Through a TLS proxy that puts the server's address in Host, as nginx does by default.
    assert server.request(ROUTE, SHORT, {"Origin": "https://chat.test", "Sec-Fetch-Site": "same-origin"}).status == 200


def test_listed_origins_and_hosts(nybble):
    with start(
        nybble, "--allowed-origins", '["HTTP://App.test:80/"]', "--allowed-hosts", "Chat.test", "b.test"
    ) as server:
        for method in ["OPTIONS", "POST"]:
            response = server.request(ROUTE, SHORT, {"Origin": "http://app.test"}, method)
            assert (response.status, response.getheader(ALLOW_ORIGIN)) == (200, "http://app.test")
        for origin in ["https://app.test", "http://app.test:81", "null"]:
            assert "--allowed-origins" in server.error(ROUTE, SHORT, status=403, headers={"Origin": origin})
        for host in ["chat.test", "chat.test:443", "b.test:8443", "localhost"]:
            assert server.request(ROUTE, SHORT, {"Host": host, "Origin": f"https://{host}"}).status == 200
        assert "--allowed-hosts" in server.error("/", status=403, headers={"Host": "other.test"})


def test_stars_allow_all(nybble):
    with start(nybble, "--allowed-origins", '["*"]', "--allowed-hosts", "*") as server:
        for origin in ["https://other.test", "null"]:
            response = server.request(ROUTE, SHORT, {"Origin": origin, "Host": "any.test"})
            assert (response.status, response.getheader(ALLOW_ORIGIN)) == (200, "*")


def test_a_key_guards_all_but_health_and_metrics(nybble):
    name = 'a"b\\c\nd'
    with Server(
        nybble, MODEL, "--api-key", "one", "two", "--served-model-name", name, "--allowed-origins", '["http://a"]'
    ) as server:
        for path in ["/", "/v1/models", "/version", "/explain", "/tokenize", "/generate", "/flush_cache", "/nothing"]:
            for key in ["", "Bearer ", "Bearer on", "Bearer oneone", "one"]:
                assert "API key" in server.error(path, status=401, headers={"Authorization": key})
        assert server.request(ROUTE, SHORT, {"Authorization": "bearer two"}).status == 200
        assert server.request("/health").status == 200
        samples = [
            sample
            for family in text_string_to_metric_families(server.request("/metrics").text)
            for sample in family.samples
        ]
        assert {sample.labels["model_name"] for sample in samples} == {name}
        for origin, allowed in [("http://a", "http://a"), ("http://b", None)]:
            assert (
                server.request(ROUTE, method="OPTIONS", headers={"Origin": origin}).getheader(
                    "Access-Control-Allow-Origin"
                )
                == allowed
            )
        assert "two" not in server.log()


def test_an_empty_key_or_a_second_document_stops_start_up(nybble, tmp_path):
    serve = ["serve", MODEL, "--port", 0]
    assert "VLLM_API_KEY is empty" in nybble.error(*serve, env={"VLLM_API_KEY": ""}, status=2)
    for flag in ["--api-key", "--host", "--chat-template"]:
        assert f"{flag} is empty" in nybble.error(*serve, flag, "", status=2)
    (tmp_path / "c.yaml").write_text("seed: 3\n---\nserved-model-name: other\n")
    assert "second YAML document" in nybble.error(*serve, "--config", tmp_path / "c.yaml", status=2)


@pytest.mark.parametrize("command", ["run", "score", "explain", "verify", "quantize", "bench", "tune"])
def test_no_command_takes_an_empty_value_for_none(nybble, tmp_path, command):
    flags = set(re.findall(r"(?m)^ +(?:-\w, ?)?(--[\w-]+) [A-Z]+\b", nybble(command, "--help").stdout))
    assert {"--revision", "--hf-overrides", "--quantization"} <= flags
    needed = {"score": ["--ids", "ids.json"], "quantize": [tmp_path / "out", "-q", "int8"]}.get(command, [])
    for flag in flags - {"--system", "--stop"}:
        for words in [[flag, ""], [f"{flag}=", "--threads", 1]]:
            assert re.search(f"{flag}:? is empty", nybble.error(command, MODEL, *needed, *words, status=2))


@pytest.mark.parametrize("value", ["", "ture"])
def test_batch_invariance_is_not_turned_off_by_accident(nybble, value):
    assert "VLLM_BATCH_INVARIANT" in nybble.error("explain", MODEL, env={"VLLM_BATCH_INVARIANT": value}, status=2)

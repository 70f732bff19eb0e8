"""HTTPS by vLLM's --ssl-* flags, against Python's ssl module and OpenAI's client."""

import http.client
import json
import random
import socket
import ssl
import time
from types import SimpleNamespace

import openai
import pytest
from certificates import Identity, openssl
from program import CHECKPOINTS
from serving import Server, events_of, read_all, wait_for

MODEL = CHECKPOINTS / "qwen2-awq-gemm"
ROUTE = "/v1/completions"
SHORT = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True, "temperature": 0}
HEALTH = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    root = Identity(folder, "root", signs=True)
    middle = Identity(folder, "middle", root, signs=True)
    own = Identity(folder, "server", middle)
    chain = folder / "chain.pem"
    chain.write_text(own.certificate.read_text() + middle.certificate.read_text())
    flags = ["--ssl-certfile", chain, "--ssl-keyfile", own.key]
    client, stranger = Identity(folder, "client", root), Identity(folder, "stranger")
    return SimpleNamespace(root=root, own=own, chain=chain, flags=flags, client=client, stranger=stranger)


def trusting(pki, identity=None, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.create_default_context(cafile=pki.root.certificate)
    context.maximum_version = version
    if identity:
        context.load_cert_chain(identity.certificate, identity.key)
    return context


def start(nybble, *flags, tls):
    flags = ["--device", "cpu", "--threads", 1, "--max-model-len", 8192, *flags]
    return Server(nybble, MODEL, *flags, tls=tls, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"})


def is_served(server, context):
    try:
        connection = server.connect(context)
        connection.sendall(HEALTH)
        return read_all(connection).startswith("HTTP/1.1 200")
    except (ssl.SSLError, ConnectionError):
        return False


@pytest.fixture(scope="module")
def server(nybble, pki):
    with start(nybble, *pki.flags, tls=trusting(pki)) as running:
        yield running


@pytest.mark.parametrize("version", VERSIONS)
def test_openais_client_gets_replies_and_streams(server, pki, version):
    assert server.url.startswith("https://")
    transport = openai.DefaultHttpxClient(verify=trusting(pki, version=version))
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="EMPTY", http_client=transport) as client:
        asked = {"model": "", "prompt": [1, 2, 3], "max_tokens": 9, "seed": 1, "extra_body": {"ignore_eos": True}}
        whole = client.completions.create(**asked).choices[0].token_ids
        streamed = client.completions.create(**asked, stream=True)
        assert [token for event in streamed for token in event.choices[0].token_ids] == whole
        assert len(whole) == 9


@pytest.mark.parametrize("seed", range(6))
def test_requests_may_be_cut_into_records_anywhere(server, seed):
    draw = random.Random(seed)
    bodies = [json.dumps(SHORT).encode().ljust(draw.choice([0, 400, 20_000, 200_000])) for _ in range(6)]
    data = b"".join(b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (ROUTE.encode(), len(b), b) for b in bodies)
    data += HEALTH
    connection = server.connect()
    while data:
        data = data[connection.send(data[: draw.choice([1, 30, 600, 16_384, 50_000])]) :]
    replies = read_all(connection)
    assert replies.count("HTTP/1.1 200") == 7
    assert replies.count(json.dumps(server.json(ROUTE, SHORT)["choices"][0]["token_ids"]).replace(" ", "")) == 6


def test_a_reply_that_is_larger_than_the_socket_takes(server):
    body = SHORT | {"prompt": list(range(4, 104)), "prompt_logprobs": 20, "n": 100, "temperature": 1}
    connection = server.begin(ROUTE, body)
    time.sleep(0.3)
    reply = read_all(connection).partition("\r\n\r\n")[2]
    assert len(reply) > 8 << 20 and len(json.loads(reply)["choices"]) == 100


def test_a_stream_with_no_length_ends_with_tlss_own_mark(server):
    connection = server.begin(ROUTE, SHORT | {"stream": True})
    connection.suppress_ragged_eofs = False
    assert len(events_of(read_all(connection).partition("\r\n\r\n")[2])) >= 4


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_ends_its_work(server, streams):
    before = server.metric("request_success_total", finished_reason="abort")
    with server.begin(ROUTE, SHORT | {"max_tokens": 8000, "n": 16, "temperature": 1, "stream": streams}):
        wait_for(lambda: server.metric("num_requests_running"))
    wait_for(server.is_idle)
    assert server.metric("request_success_total", finished_reason="abort") == before + 16


def test_clients_that_speak_no_tls(server):
    plain = http.client.HTTPConnection("127.0.0.1", server.port)
    plain.request("POST", ROUTE, json.dumps(SHORT))
    response = plain.getresponse()
    assert response.status == 400 and "use https://" in json.load(response)["error"]["message"]
    # One is silent, one stops inside its first record, and one sends noise.
    others = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(3)]
    others[1].sendall(b"\x16\x03\x01\x02\x00\x01")
    others[2].sendall(random.Random(0).randbytes(999))
    assert server.request("/health").status == 200
    for other in others:
        other.close()


@pytest.mark.parametrize("level", [1, 2])
def test_clients_certificates(nybble, pki, level):
    flags = [*pki.flags, "--ssl-ca-certs", pki.root.certificate, "--ssl-cert-reqs", level]
    with start(nybble, *flags, tls=trusting(pki, pki.client)) as server:
        for version in VERSIONS:
            served = [is_served(server, trusting(pki, who, version)) for who in [pki.client, None, pki.stranger]]
            assert served == [True, level == 1, False]
        with server.connect() as first:
            first.sendall(HEALTH)
            first.recv(999)
            session = first.session
        with server.connect(session=session) as second:
            assert second.session_reused


def test_one_file_as_windows_saves_it_and_chosen_ciphers(nybble, pki, tmp_path):
    both, cipher = tmp_path / "both.pem", "ECDHE-ECDSA-CHACHA20-POLY1305"
    both.write_text(pki.own.key.read_text() + pki.chain.read_text(), "utf-8-sig", newline="\r\n")
    flags = ["--ssl-certfile", both, "--ssl-ciphers", cipher, "--header-timeout", 0.5]
    with start(nybble, *flags, tls=trusting(pki, version=VERSIONS[0])) as server:
        with server.connect() as connection:
            assert connection.cipher()[0] == cipher
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as silent:
            assert silent.recv(1) == b""


def test_renewed_files_serve_new_connections(nybble, pki, tmp_path):
    own, renewed = Identity(tmp_path, "old", pki.root), Identity(tmp_path, "new", pki.root)
    flags = ["--ssl-certfile", own.certificate, "--ssl-keyfile", own.key, "--enable-ssl-refresh"]

    def name():
        with server.connect() as connection:
            return connection.getpeercert()["subject"][0][0][1]

    with start(nybble, *flags, "--header-timeout", 60, tls=trusting(pki)) as server:
        earlier = server.connect()
        renewed.certificate.replace(own.certificate)
        wait_for(lambda: "the old ones stay in use" in server.log())
        assert name() == "old"
        renewed.key.replace(own.key)
        wait_for(lambda: "new connections use them" in server.log())
        assert name() == "new"
        earlier.sendall(HEALTH)
        assert read_all(earlier).startswith("HTTP/1.1 200")


def test_mistakes_stop_the_start_before_the_model_is_read(nybble, pki, tmp_path):
    locked, binary, other_kind = tmp_path / "locked.key", tmp_path / "der.crt", tmp_path / "ed25519.key"
    openssl("pkey", "-in", pki.own.key, "-aes128", "-passout", "pass:secret", "-out", locked)
    openssl("x509", "-in", pki.chain, "-outform", "DER", "-out", binary)
    openssl("genpkey", "-algorithm", "ed25519", "-out", other_kind)
    for flags, message in [
        (["--ssl-certfile", tmp_path / "absent"], "absent: No such file"),
        (["--ssl-certfile", binary], "der.crt: it holds none in PEM format"),
        (["--ssl-certfile", pki.chain], "it holds none in PEM format; --ssl-keyfile names"),
        ([*pki.flags, "--ssl-keyfile", tmp_path / "absent"], "absent: No such file"),
        ([*pki.flags, "--ssl-keyfile", locked], "it has a passphrase"),
        ([*pki.flags, "--ssl-keyfile", pki.client.key], "not the key of the certificate"),
        ([*pki.flags, "--ssl-keyfile", other_kind], "not the key of the certificate"),
        ([*pki.flags, "--ssl-ciphers", "ROT13"], "names no cipher"),
        ([*pki.flags, "--ssl-cert-reqs", 2, "--ssl-ca-certs", locked], "--ssl-ca-certs"),
    ]:
        assert message in nybble.error("serve", tmp_path / "no model", "--port", 0, *flags)
    for flags, message in [
        (["--ssl-keyfile", pki.own.key], "--ssl-keyfile needs --ssl-certfile"),
        (["--ssl-cert-reqs", 2], "--ssl-cert-reqs needs --ssl-certfile"),
        ([*pki.flags, "--ssl-cert-reqs", 2], "needs --ssl-ca-certs"),
        ([*pki.flags, "--ssl-cert-reqs", 3], "--ssl-cert-reqs"),
    ]:
        assert message in nybble.error("serve", tmp_path / "no model", "--port", 0, *flags, status=2)

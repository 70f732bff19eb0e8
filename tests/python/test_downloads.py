"""How bytes come from a mock hub: in ranges, over TLS, and through breaks, damage and retries."""

import os
import random
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from certificates import Identity, openssl
from hub_user import (
    CONFIGS,
    IN_RANGES,
    INDEX,
    SHARDS,
    SIZE,
    TEXT,
    WEIGHTS,
    User,
    change_content,
    cut_after,
    interrupt,
    shard,
)
from mock_hub import MODEL, MockHub


@pytest.mark.parametrize("name", [*sorted(TEXT), INDEX, *SHARDS])
def test_an_interrupted_download_is_incomplete_and_resumes(user, hub, name):
    shard(hub)
    if name not in CONFIGS:
        user.resolve(MODEL, "config")
    count = random.Random(name).randrange(1, len(hub.files[name]))
    interrupt(user, name, count)
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="Yes")
    assert hub.requests == []
    user.assert_holds(user.resolve(), {*TEXT, INDEX, *SHARDS})
    assert {request.headers["Range"] for request in hub.downloads(name)} == {f"bytes={count}-"}
    assert not list(user.cache.rglob("*.incomplete"))


def test_a_connection_that_keeps_breaking(user, hub):
    sizes = random.Random(1)
    change_content(hub, WEIGHTS, lambda *response: cut_after(sizes.randrange(1, SIZE // 10))(*response))
    user.assert_holds(user.resolve(), TEXT | {WEIGHTS})
    assert len(hub.downloads(WEIGHTS)) > 10


def meet(hub, parties, is_awaited):
    """Holds back the storage's replies to the first such requests until so many are open together."""
    barrier = threading.Barrier(parties, timeout=30)
    tickets = iter(range(parties))

    def tamper(request, *response):
        if request.server == "storage" and is_awaited(request) and next(tickets, None) is not None:
            barrier.wait()
        return response

    hub.tamper = tamper
    return barrier


def test_eight_ranges_come_at_once_and_the_hub_is_asked_once(user, hub):
    barrier = meet(hub, 8, lambda request: request.name == WEIGHTS and request.headers["Range"] != "bytes=0-9999")
    user.assert_holds(user.resolve(**IN_RANGES), TEXT | {WEIGHTS})
    assert not barrier.broken
    starts = [int(request.headers["Range"][6:].partition("-")[0]) for request in hub.downloads(WEIGHTS)]
    assert sorted(starts) == list(range(0, SIZE, 10_000))
    assert [request.method for request in hub.requests if (request.server, request.name) == ("hub", WEIGHTS)] == [
        "HEAD"
    ]


def test_shards_come_at_once(user, hub):
    shard(hub)
    barrier = meet(hub, 2, lambda request: request.name in SHARDS)
    user.assert_holds(user.resolve(), {*TEXT, INDEX, *SHARDS})
    assert not barrier.broken


@pytest.mark.parametrize("seed", range(8))
def test_ranges_that_break_stall_or_are_ignored(user, hub, seed):
    draw = random.Random(seed)
    shard(hub)
    hub.redirects = seed % 2 == 0
    faults = {}  # each request fails once at most, so that retries never run out

    def tamper(request, status, headers, body):
        key = (request.name, request.headers.get("Range"))
        if status != 206 or key in faults:
            return status, headers, body
        faults[key] = random.Random(f"{seed} {key}").choice(
            ["none"] * 6 + ["cut", "busy", "late", "whole"][: 3 + seed // 4]
        )
        time.sleep(0.02 if faults[key] == "late" else 0)
        return {
            "cut": cut_after(len(body) // 3)(status, headers, body),
            "busy": (503, {}, b""),
            "whole": (200, {}, hub.files[request.name]),
        }.get(faults[key], (status, headers, body))

    hub.tamper = tamper
    user.assert_holds(user.resolve(RANGE_BYTES=str(draw.randrange(3000, 30_000))), {*TEXT, INDEX, *SHARDS})
    assert "wrong hash" not in user.log


def test_a_server_that_knows_no_ranges_sends_the_file_once(user, hub):
    change_content(hub, WEIGHTS, lambda *_: (200, {}, hub.files[WEIGHTS]))
    user.assert_holds(user.resolve(**IN_RANGES), TEXT | {WEIGHTS})
    assert len(hub.downloads(WEIGHTS)) == 1


def test_a_failed_range_leaves_no_hole(user, hub):
    is_bad = lambda headers: headers.get("Content-Range", "").startswith("bytes 50000-")  # noqa: E731
    change_content(
        hub, WEIGHTS, lambda status, headers, body: (403, {}, b"") if is_bad(headers) else (status, headers, body)
    )
    assert "HTTP status 403" in user.error(**IN_RANGES)
    (partial,) = user.cache.rglob("*.incomplete")
    assert partial.read_bytes() == hub.files[WEIGHTS][:50_000]
    change_content(hub, WEIGHTS, lambda *response: response)
    hub.requests.clear()
    user.assert_holds(user.resolve(**IN_RANGES), TEXT | {WEIGHTS})
    assert hub.downloads(WEIGHTS)[0].headers["Range"] == "bytes=50000-59999"


def test_an_address_that_has_expired_is_asked_for_again(user, hub):
    hub.files["expired"] = b""

    def tamper(request, status, headers, body):
        if request.method == "HEAD" and request.name == WEIGHTS:
            return status, headers | {"Location": f"{hub.storage_url}/content/expired"}, body
        return (403, {}, b"") if request.name == "expired" else (status, headers, body)

    hub.tamper = tamper
    user.assert_holds(user.resolve(**IN_RANGES), TEXT | {WEIGHTS})
    assert 1 <= len(hub.downloads("expired")) <= 8


def test_a_file_for_xet_is_tried_in_ranges_and_else_left_to_one_command(user, hub):
    large = IN_RANGES | {"XET_BYTES": "1000"}
    user.assert_holds(user.resolve(**large), TEXT | {WEIGHTS})
    large["HF_HOME"] = str(user.home / "it's elsewhere")
    change_content(hub, WEIGHTS, lambda *_: (400, {}, b""))
    cause, _, command = user.error(**large).partition("start again: ")
    assert "only through Xet (HTTP status 400 for model.safetensors)" in cause
    change_content(hub, WEIGHTS, lambda *response: response)
    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]), "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    subprocess.run(command, shell=True, check=True, env=user.environment | path, capture_output=True)
    hub.requests.clear()
    user.assert_holds(user.resolve(**large), TEXT | {WEIGHTS})
    assert not hub.downloads(WEIGHTS)


def test_certificates_are_found_where_each_distribution_keeps_them(programs, tmp_path):
    authority = Identity(tmp_path, "authority", signs=True)
    own = Identity(tmp_path, "hub", authority)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(own.certificate, own.key)
    hub = MockHub({"config.json": b"{}"}, tls)
    user = User(programs / "hub_driver", tmp_path, hub)
    assert "set SSL_CERT_FILE" in user.error(MODEL, "config")
    assert "set SSL_CERT_FILE" in user.error(MODEL, "config", SSL_CERT_FILE="absent")
    settings = [{"SSL_CERT_FILE": str(authority.certificate)}, {"SSL_CERT_DIR": str(tmp_path)}]
    openssl("rehash", tmp_path)
    for name in [
        "ssl/certs/ca-certificates.crt",
        "pki/tls/certs/ca-bundle.crt",
        "pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    ]:
        root = tmp_path / Path(name).stem
        (root / "etc" / name).parent.mkdir(parents=True)
        (root / "etc" / name).symlink_to(authority.certificate)
        settings.append({"SYSTEM_ROOT": str(root)})
    for index, variables in enumerate(settings):
        user.assert_holds(user.resolve(MODEL, "config", HF_HOME=f"~/{index}", **variables), {"config.json"})
    hub.stop()


def test_a_server_that_cannot_resume(user, hub):
    interrupt(user, WEIGHTS, 1000)
    change_content(hub, WEIGHTS, lambda *_: (200, {}, hub.files[WEIGHTS]))
    user.assert_holds(user.resolve(), TEXT | {WEIGHTS})


@pytest.mark.parametrize(
    "response",
    [
        (200, {}, b"<html>Please log in</html>"),
        (200, {"Content-Length": None}, bytes(SIZE - 1)),
        (200, {"Content-Length": None}, bytes(SIZE + 1)),
        (206, {"Content-Range": f"bytes 2000-{SIZE - 1}/{SIZE}"}, bytes(SIZE - 2000)),
    ],
    ids=["log-in page", "short", "long", "other range"],
)
def test_bytes_of_the_wrong_size_are_not_kept(user, hub, response):
    interrupt(user, WEIGHTS, 1000)
    change_content(hub, WEIGHTS, lambda *_: response)
    assert f"other than the {SIZE} bytes of {WEIGHTS}" in user.error()
    change_content(hub, WEIGHTS, lambda *response: response)
    user.assert_holds(user.resolve(), TEXT | {WEIGHTS})


@pytest.mark.parametrize("name", ["config.json", WEIGHTS])
def test_bytes_with_the_wrong_hash_are_not_kept(user, hub, name):
    change_content(hub, name, lambda status, headers, body: (status, headers, body[:-1] + b"?"))
    assert f"{name} arrived twice with another hash than {hub.etag(name)}" in user.error()
    assert not list(user.cache.glob(f"*/blobs/{hub.etag(name)}*"))
    change_content(hub, name, lambda *response: response)
    user.assert_holds(user.resolve(), TEXT | {WEIGHTS})


@pytest.mark.parametrize("size", [1000, SIZE])
def test_a_damaged_start_is_downloaded_again(user, hub, size):
    interrupt(user, WEIGHTS, 1000)
    (partial,) = user.cache.rglob("*.incomplete")
    partial.write_bytes(bytes(size))
    user.assert_holds(user.resolve(), TEXT | {WEIGHTS})
    assert "has the wrong hash" in user.log


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_every_request_is_retried(user, hub, status):
    def refuse_five_times(request, *response):
        asked = [
            r for r in hub.requests if (r.server, r.method, r.name) == (request.server, request.method, request.name)
        ]
        return (status, {}, b"busy") if len(asked) <= 5 and request.server == "hub" else response

    hub.tamper = refuse_five_times
    user.assert_holds(user.resolve(), TEXT | {WEIGHTS})
    assert f"again in 0.016 s, after: HTTP status {status}" in user.log


@pytest.mark.parametrize("status, requests", [(503, 6), (403, 1)])
def test_retries_end(user, hub, status, requests):
    hub.tamper = lambda *_: (status, {}, b"")
    assert f"HTTP status {status}" in user.error()
    assert len(hub.requests) == requests


@pytest.mark.parametrize("headers", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_a_rate_limit_is_waited_out(user, hub, headers):
    times = []
    hub.tamper = lambda _, *response: times.append(time.monotonic()) or (response if times[1:] else (429, headers, b""))
    user.resolve()
    assert times[1] - times[0] >= 1

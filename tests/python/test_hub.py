"""Downloads from a mock hub, and the cache that we share with huggingface_hub."""

import json
import os
import random
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from certificates import Identity, openssl
from mock_hub import MODEL, MockHub

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
CONFIGS = {"config.json", "quantize_config.json"}
TEXT = CONFIGS | {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
UNWANTED = {"README.md", "pytorch_model.bin", "consolidated.safetensors"}
SIZE = 300_000
IN_RANGES = {"RANGE_BYTES": "10000"}


@pytest.fixture
def hub():
    files = {name: json.dumps({"name": name}).encode() for name in TEXT | UNWANTED}
    hub = MockHub(files | {WEIGHTS: random.Random(0).randbytes(SIZE)})
    yield hub
    hub.stop()


class User:
    """Somebody with an empty home folder, whose hub is the mock."""

    def __init__(self, driver, home, hub):
        self.driver, self.home, self.hub = driver, home, hub
        self.cache = home / ".cache" / "huggingface" / "hub"
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1"}

    def start(self, model=MODEL, fetch="everything", revision="main", **variables):
        command, environment = [self.driver, model, fetch, revision], self.environment | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.home, env=environment, text=True, **pipes)

    def resolve(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output, self.log = process.communicate(timeout=120)
        assert process.returncode == 0, self.log
        return Path(output.strip())

    def error(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output, log = process.communicate(timeout=120)
        lines = [line for line in log.splitlines() if not line.startswith(("downloading", "note: "))]
        assert (process.returncode, output, len(lines)) == (1, "", 1), log
        return lines[0]

    def python(self, code, **variables):
        command = [sys.executable, "-c", f"import huggingface_hub as hf\nMODEL = {MODEL!r}\n{code}"]
        return subprocess.check_output(command, env=self.environment | variables, text=True).strip()

    def assert_holds(self, folder, names):
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == {n: self.hub.files[n] for n in names}


@pytest.fixture
def user(programs, tmp_path, hub):
    return User(programs / "hub_driver", tmp_path, hub)


@pytest.fixture
def no_network():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return {"HF_ENDPOINT": f"http://127.0.0.1:{listener.getsockname()[1]}"}


def shard(hub, names=SHARDS):
    weights = hub.files.pop(WEIGHTS)
    hub.files |= {name: weights[i::2] for i, name in enumerate(SHARDS)}
    hub.files[INDEX] = json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(names * 2)}}).encode()


def change_content(hub, name, change):
    """Passes each response that carries the file's bytes through `change`."""

    def tamper(request, status, headers, body):
        carries = request.method == "GET" and request.name == name and status in (200, 206)
        return change(status, headers, body) if carries else (status, headers, body)

    hub.tamper = tamper


def cut_after(count):
    return lambda status, headers, body: (status, headers | {"Content-Length": len(body)}, body[:count])


def interrupt(user, name, count):
    counts = iter([count])
    change_content(user.hub, name, lambda *response: cut_after(next(counts, 0))(*response))
    assert f"cannot download {name}" in user.error()
    change_content(user.hub, name, lambda *response: response)
    user.hub.requests.clear()


@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "tekken.json"])
def test_tekken_comes_only_in_place_of_a_tokenizer(user, hub, tokenizer):
    hub.files["tekken.json"] = b"{}"
    if tokenizer == "tekken.json":
        del hub.files["tokenizer.json"]
    user.assert_holds(user.resolve(MODEL, "text"), TEXT - {"tokenizer.json"} | {tokenizer})
    hub.requests.clear()
    user.resolve(MODEL, "text")
    assert not hub.requests


@pytest.mark.parametrize("redirects", [True, False])
def test_each_level_fetches_its_files_once(user, hub, redirects):
    hub.redirects = redirects
    for fetch, names in [("config", CONFIGS), ("text", TEXT), ("everything", TEXT | {WEIGHTS})]:
        folder = user.resolve(MODEL, fetch)
        assert folder == user.cache / "models--owner--model" / "snapshots" / hub.commit
        user.assert_holds(folder, names)
        hub.requests.clear()
        assert user.resolve(MODEL, fetch) == folder
        assert (hub.requests, user.log) == ([], "")


def test_shards_are_those_that_the_index_names(user, hub):
    shard(hub)
    user.assert_holds(user.resolve(), {*TEXT, INDEX, *SHARDS})
    assert not UNWANTED & {request.name for request in hub.requests}


def test_a_single_file_goes_before_a_leftover_index(user, hub):
    hub.files[INDEX] = b'{"weight_map": {"t": "gone.safetensors"}}'
    user.assert_holds(user.resolve(), TEXT | {WEIGHTS})


def test_empty_and_identical_files(user, hub):
    hub.files |= {"chat_template.jinja": b"", "generation_config.json": hub.files["config.json"]}
    user.assert_holds(user.resolve(), TEXT | {WEIGHTS})


def test_a_large_download_shows_progress(user, hub):
    hub.files[WEIGHTS] *= 10
    user.resolve()
    assert "100% of 3" in user.log


def test_revisions(user, hub):
    hub.revisions.add("refs/pr/1")
    folder = user.resolve(revision="refs/pr/1")
    assert (folder.parents[1] / "refs/refs/pr/1").read_text() == hub.commit
    assert user.resolve(revision=hub.commit, HF_HUB_OFFLINE="1") == folder
    assert "no revision 'v2'" in user.error(revision="v2")
    assert "not a branch" in user.error(revision="../../x")


def test_a_directory_needs_no_network(user, hub):
    (user.home / MODEL).mkdir(parents=True)
    assert user.resolve() == Path(MODEL)
    assert hub.requests == []


@pytest.mark.parametrize("name", ["./a", "../a", "/no/such", "~/a", "a/b/c", "a/", "a b", "a--b", "", "file"])
def test_a_path_that_is_no_directory(user, hub, name):
    (user.home / "file").touch()
    assert "is not a directory" in user.error(name)
    assert hub.requests == []


def test_huggingface_hub_reads_our_cache(user, hub):
    folder = user.resolve()
    code = """
print(hf.snapshot_download(MODEL), hf.hf_hub_download(MODEL, "model.safetensors"), hf.scan_cache_dir().warnings)
print(hf.try_to_load_from_cache(MODEL, "added_tokens.json") is hf._CACHED_NO_EXIST)"""
    assert user.python(code, HF_HUB_OFFLINE="1") == f"{folder} {folder / WEIGHTS} []\nTrue"
    hub.requests.clear()
    user.python("hf.snapshot_download(MODEL)")
    assert {request.name for request in hub.downloads()} & hub.files.keys() == UNWANTED


@pytest.mark.parametrize(
    "code",
    [
        "hf.snapshot_download(MODEL)",
        f"for name in {sorted(TEXT - {'quantize_config.json'} | {WEIGHTS})}: hf.hf_hub_download(MODEL, name)",
    ],
    ids=["snapshot", "file by file"],
)
def test_we_read_huggingface_hubs_cache(user, hub, code):
    user.python(code)
    hub.requests.clear()
    for fetch in ["config", "text", "everything"]:
        assert (user.resolve(MODEL, fetch) / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert hub.requests == []


@pytest.mark.parametrize(
    "code",
    [
        "hf.snapshot_download(MODEL, allow_patterns=['*.json', 'model.safetensors'])",
        f"for name in {sorted(TEXT - {'chat_template.jinja'} | {WEIGHTS})}: hf.hf_hub_download(MODEL, name)",
    ],
    ids=["snapshot", "file by file"],
)
def test_we_complete_huggingface_hubs_cache(user, hub, code):
    user.python(code)
    hub.requests.clear()
    user.assert_holds(user.resolve(), TEXT | {WEIGHTS})
    assert {request.name for request in hub.downloads()} == {"chat_template.jinja"}


def test_doubt_about_optional_files_does_not_stop_a_start_without_network(user, no_network):
    user.python(f"for name in ['config.json', 'tokenizer.json', {WEIGHTS!r}]: hf.hf_hub_download(MODEL, name)")
    folder = user.resolve(**no_network)
    assert user.log.startswith("warning: using the cached files")
    assert user.resolve(HF_HUB_OFFLINE="1") == folder


@pytest.mark.parametrize(
    "variables",
    [
        {"XDG_CACHE_HOME": "~/x"},
        {"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h"},
        {"HF_HOME": "~/h", "HUGGINGFACE_HUB_CACHE": "~/old"},
        {"HF_HOME": "~/h", "HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "~/new"},
    ],
)
def test_the_cache_is_where_huggingface_hub_puts_it(user, variables):
    expected = user.python("from huggingface_hub.constants import *; print(HF_HUB_CACHE)", **variables)
    assert user.resolve(MODEL, "config", **variables).parents[2] == Path(expected)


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


def test_huggingface_hubs_lock_is_ours(user, hub):
    from huggingface_hub.utils import WeakFileLock

    user.resolve(MODEL, "text")
    with WeakFileLock(user.cache / ".locks/models--owner--model" / f"{hub.etag(WEIGHTS)}.lock"):
        process = user.start()
        assert "waiting for another process" in process.stderr.readline()
    assert process.communicate()[0] and process.returncode == 0


def test_a_deleted_blob_is_fetched_again(user):
    folder = user.resolve()
    for name in ["quantize_config.json", WEIGHTS]:
        (folder / name).resolve().unlink()
        user.assert_holds(user.resolve(), TEXT | {WEIGHTS})


def test_a_second_process_waits_for_the_first(user, hub):
    user.resolve(MODEL, "text")
    started, release = threading.Event(), threading.Event()
    change_content(hub, WEIGHTS, lambda *response: (started.set(), release.wait(60), response)[-1])
    first = user.start()
    assert started.wait(60)
    second = user.start()
    assert "waiting for another process" in second.stderr.readline()
    release.set()
    assert first.communicate()[0] == second.communicate()[0]
    assert (first.returncode, second.returncode, len(hub.downloads(WEIGHTS))) == (0, 0, 1)


def test_a_silent_server_times_out(user):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert "Timeout" in user.error(HF_ENDPOINT=endpoint, HF_HUB_DOWNLOAD_TIMEOUT="1")


@pytest.mark.parametrize("variables, token", [({}, "from-file"), ({"HF_TOKEN": "from-variable"}, "from-variable")])
def test_the_token_goes_to_the_hub_alone(user, hub, variables, token):
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    user.resolve(HF_ENDPOINT=hub.url + "/", **variables)
    sent = {(request.server, request.headers.get("Authorization")) for request in hub.requests}
    assert sent == {("hub", f"Bearer {token}"), ("storage", None)}


def test_the_token_can_be_withheld(user, hub):
    user.resolve(HF_TOKEN="secret", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert not any("Authorization" in request.headers for request in hub.requests)


@pytest.mark.parametrize(
    "status, headers, message",
    [
        (401, {"X-Error-Code": "GatedRepo"}, "owner/model is gated"),
        (403, {"X-Error-Code": "GatedRepo"}, "owner/model is gated"),
        (404, {"X-Error-Code": "RepoNotFound"}, "neither a directory nor a model"),
        (404, {}, "nor a model with a config.json"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "Invalid credentials"),
        (503, {}, "HTTP status 503"),
        (307, {"Location": "/again"}, "too many redirects"),
        (200, {}, "no valid commit"),
        (200, {"X-Repo-Commit": "../" * 14, "ETag": "e" * 40}, "no valid commit"),
        (200, {"X-Repo-Commit": "c" * 40, "ETag": "../../../" + "e" * 40}, "no valid etag"),
        (200, {"X-Repo-Commit": "c" * 40, "ETag": "e" * 40, "X-Linked-Size": -1}, "no valid size"),
        (200, {"X-Repo-Commit": "c" * 40, "ETag": "e" * 40, "X-Linked-Size": 2**64 - 1}, "no valid size"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(user, hub, status, headers, message):
    hub.tamper = lambda *_: (status, headers, b"")
    assert message in user.error()
    assert list(user.home.iterdir()) == []


def test_a_redirect_to_a_local_file_is_not_followed(user, hub):
    (user.home / "local").write_bytes(bytes(SIZE))
    change_content(hub, WEIGHTS, lambda *_: (302, {"Location": (user.home / "local").as_uri()}, b""))
    assert "Unsupported protocol" in user.error()


@pytest.mark.parametrize("name", ["../a.safetensors", "sub/a.safetensors", "..", "pytorch_model.bin"])
def test_an_index_names_only_safetensors_beside_it(user, hub, name):
    shard(hub, [name])
    assert "does not name a safetensors file beside the index" in user.error()


def test_failures_name_their_cause(user, hub, no_network):
    assert "neither a directory nor a model" in user.error("owner/other")
    assert f"cannot download config.json of {MODEL} from {no_network['HF_ENDPOINT']}" in user.error(**no_network)
    assert "HF_ENDPOINT must start with" in user.error(HF_ENDPOINT=hub.url.removeprefix("http://"))
    (user.home / "file").touch()
    assert "cannot write to the cache" in user.error(HF_HOME="~/file")

    hub.tamper = lambda request, status, headers, body: (status, headers | {"X-Linked-Size": 10**15}, body)
    assert "is free in" in user.error()
    change_content(hub, WEIGHTS, lambda *response: response)

    shard(hub, ["gone.safetensors"])
    assert "lacks gone.safetensors" in user.error()
    hub.commit = "c1" * 20
    del hub.files[INDEX]
    assert "only safetensors" in user.error()

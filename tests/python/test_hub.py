"""Which files come from a mock hub, with what token, and the cache that we share with huggingface_hub."""

import json
import socket
import threading
from pathlib import Path

import pytest
from hub_user import CONFIGS, INDEX, SHARDS, SIZE, TEXT, UNWANTED, WEIGHTS, change_content, shard
from mock_hub import MODEL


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


def test_the_files_of_sentence_transformers_come_too(user, hub):
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    more = {"modules.json": json.dumps(modules).encode(), "1_Pooling/config.json": b"{ }"}
    hub.files |= more
    folder = user.resolve()
    assert {name: (folder / name).read_bytes() for name in more} == more
    hub.requests.clear()
    user.resolve()
    assert not hub.requests
    (folder / "1_Pooling/config.json").unlink()
    assert (user.resolve() / "1_Pooling/config.json").exists()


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

"""Each limit of docs/limits.md: the most that is allowed works, and one more is an error that names it."""

import json
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from mock_hub import MODEL, MockHub
from nybble import LLM, SamplingParams, ops
from program import CHECKPOINTS, Copy
from reciters import reciter
from serving import Server, read_all

ROUTE = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
CONTEXT = 1 << 18
EDGE_PROPERTIES = 36_000
HELLO = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reciter(tmp_path_factory.mktemp("model"), ["Yes.", "<end>"], "{{ messages[0].content }}", ["<end>"])


@pytest.fixture(scope="module")
def server(nybble, model):
    flags = ["--device", "cpu", "--threads", 1, "--max-model-len", CONTEXT]
    with Server(nybble, model, *flags, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}) as running:
        yield running


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, device="cpu", threads=1)


@pytest.fixture(scope="module", autouse=True)
def slow_clients(server):
    """How long the server bears with each, and what it says. They wait while the other tests run."""

    def until_closed(text):
        start, connection = time.monotonic(), server.connect()
        connection.settimeout(300)
        connection.sendall(text)
        return read_all(connection), time.monotonic() - start

    def read_after(seconds):
        ids = [7] * 2048
        connection = server.begin(ROUTE, {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 20, "n": 4})
        connection.recv(1)
        time.sleep(seconds)
        head, body = read_all(connection).split("\r\n\r\n")
        return f"Content-Length: {len(body.encode())}" in head

    with ThreadPoolExecutor(5) as pool:
        yield {
            "headers": pool.submit(until_closed, b"GET /health HTTP/1.1\r\n"),
            "body": pool.submit(until_closed, b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"),
            "idle": pool.submit(until_closed, b"GET /health HTTP/1.1\r\n\r\n"),
            "late reader": pool.submit(read_after, 40),
            "no reader": pool.submit(read_after, 75),
        }


def nested(levels, wrap, inner):
    return wrap(nested(levels - 1, wrap, inner)) if levels else inner


def bound(schema):
    return {"structured_outputs": {"json": json.dumps(schema)}}


def any_of(form, count):
    return {"format": {"type": "or", "elements": [form] * count}}


def chain_of_references(count, link):
    """Flat, since the JSON would nest too deeply first."""
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    return links.pop("0") | {"$defs": links | {str(count): {"type": "null"}}}


def array_of(items):
    return {"type": "array", "items": items, "minItems": 1}


REQUESTS = {
    "JSON nesting": (128, lambda n: {"unknown": nested(n - 1, lambda inner: [inner], 0)}, "more than 128 levels"),
    "n": (128, lambda n: {"n": n}, "128"),
    "choices": (2048, lambda n: {"prompt": ["a"] * n}, "2048"),
    "context": (CONTEXT, lambda n: {"prompt": [1] * (n - 1)}, "maximum context length"),
    "all prompts": (1 << 17, lambda n: {"prompt": [1] * n, "n": 128}, "16777216 tokens over all"),
    "stop strings": (256, lambda n: {"stop": ["x"] * n}, "256 strings"),
    "stop bytes": (16 << 10, lambda n: {"stop": "x" * n}, "16 KiB"),
    "bad words": (256, lambda n: {"bad_words": ["x"] * n}, "256 strings"),
    "stop tokens": (4096, lambda n: {"stop_token_ids": [1] * n}, "4096 tokens"),
    "biases": (4096, lambda n: {"logit_bias": {"0" * (i // 200) + str(i % 200): 1 for i in range(n)}}, "4096 tokens"),
    "logprobs": (20, lambda n: {"logprobs": n}, "from 0 to 20"),
    "listed tokens": (20, lambda n: {"logprobs": 0, "logprob_token_ids": list(range(n))}, "20 tokens"),
    "repetition": (4096, lambda n: {"repetition_detection": {"max_pattern_size": n, "min_count": 2}}, "0 to 4096"),
    "request id": (256, lambda n: {"request_id": "a" * n}, "256 bytes"),
    "answer nesting": (64, lambda n: bound(chain_of_references(n, array_of)), "64 levels"),
    "references": (64, lambda n: bound(chain_of_references(n, dict)), "64"),
    "alternatives": (1024, lambda n: bound({"anyOf": [{"const": i} for i in range(n)]}), "1024 alternatives"),
    "patterns": (16, lambda n: bound({"anyOf": [{"pattern": "x"}] * n}), "16 alternatives with a pattern"),
    "groups": (32, lambda n: bound({"pattern": "(" * n + "a" + ")" * n}), "32 groups"),
    "groups of a grammar": (32, lambda n: {"guided_grammar": "root ::= " + "(" * n + ")" * n}, "more than 32"),
    "repeats of a grammar": (10_000, lambda n: {"guided_grammar": f'root ::= "a"{{{n}}}'}, "above 10000"),
    "schemas of a tag": (256, lambda n: {"structural_tag": any_of({"type": "json_schema"}, n)}, "256 JSON schemas"),
    "repeats": (10_000, lambda n: bound({"type": "string", "pattern": f"^a{{{n}}}$"}), "count above 10000"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request(server, name):
    edge, fields, message = REQUESTS[name]
    with server.begin(ROUTE, SHORT | fields(edge) | {"stream": True}) as connection:
        assert b" 200 OK" in (start := connection.recv(1000)), start
    assert message in server.error(ROUTE, SHORT | fields(edge + 1))


def test_variables_of_a_template(server):
    def body(count):
        return {"messages": HELLO, "chat_template_kwargs": {f"v{i}": i for i in range(count)}}

    assert server.json("/tokenize", body(256))["count"] == 1
    assert "256 keys" in server.error("/tokenize", body(257))


def test_the_work_of_compiling_a_schema(server):
    def body(count):
        return SHORT | bound({"properties": {f"p{i}": {"type": "null"} for i in range(count)}, "type": "object"})

    assert server.request(ROUTE, body(EDGE_PROPERTIES)).status == 200
    assert "4000000 steps" in server.error(ROUTE, body(EDGE_PROPERTIES * 11 // 10))


def test_the_size_of_a_body(server):
    body = json.dumps(SHORT).encode().ljust(32 << 20)
    assert server.request(ROUTE, body).status == 200
    assert "32 MiB" in server.error(ROUTE, body + b" ", status=413)


def test_the_size_of_headers(server):
    def status(size):
        start = b"GET /health HTTP/1.0\r\n" + b"a: %b\r\n" % (b"b" * 30_000) * 2 + b"c: "
        connection = server.connect()
        connection.sendall(start.ljust(size - 4, b"d") + b"\r\n\r\n")
        return read_all(connection).split()[1]

    assert [status(64 << 10), status((64 << 10) + 1)] == ["200", "431"]


def loops(count):
    return f"{{% for i in range({count}) %}}{{% for j in range(1000) %}}{{% endfor %}}{{% endfor %}}a"


TEMPLATES = {
    "source": (1_000_000, 1, lambda n: "a{#" + " " * (n - 5) + "#}", "larger than 1"),
    "blocks": (99, 1, lambda n: "{% if 1 %}" * n + "a" + "{% endif %}" * n, "too deeply"),
    "filters": (100, 1, lambda n: "{{ 1" + " | int" * n + " }}", "100 levels"),
    "values": (
        200,
        1,
        lambda n: f"{{% set n = namespace(a=0) %}}{{% for i in range({n}) %}}{{% set n.a = [n.a] %}}{{% endfor %}}a",
        "200 levels",
    ),
    "recursion": (
        198,
        1,
        lambda n: f"{{% macro f(n) %}}{{{{ f(n - 1) if n else 'a' }}}}{{% endmacro %}}{{{{ f({n}) }}}}",
        "recurses too deeply",
    ),
    "range": (100_000, 1, lambda n: f"{{{{ range({n}) | length }}}}", "100000 numbers"),
    "memory": (131_000, 1000, lambda n: f"{{% set a = 'a' * 1000 * {n} %}}a", "256 MB"),
    "steps": (11_000, 1000, loops, "100 million steps"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template(llm, name):
    edge, step, source, message = TEMPLATES[name]
    silent = [{"role": "user", "content": ""}]  # which these templates may leave out
    assert llm.chat(silent, SamplingParams(max_tokens=1), chat_template=source(edge))[0].prompt
    with pytest.raises(ValueError, match=message):
        llm.chat(silent, chat_template=source(edge + step))


def test_the_size_of_a_text(llm):
    with pytest.raises(ValueError, match="maximum context length"):  # so it was tokenized
        llm.generate("<end>".ljust(1 << 20).replace(" " * 4, "Yes.") * 128)
    with pytest.raises(ValueError, match=f"the tokenizer takes {128 << 20}"):
        llm.generate("a" * ((128 << 20) + 1))


def with_splits(document, count):
    digits = [{"type": "Digits"}] * (count - 1)
    document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*digits, document["pre_tokenizer"]]}


TOKENIZERS = {
    "ids": (1 << 22, lambda own, n: own.update(added_tokens=[]) or own["model"]["vocab"].update(ab=n - 1), "4194303"),
    "steps": (64, with_splits, "more than 64 steps"),
    "nesting": (32, lambda own, n: own.update(unknown=nested(n - 1, lambda inner: [inner], 0)), "32 levels"),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer(model, tmp_path, name):
    edge, change, message = TOKENIZERS[name]

    def load(count):
        document = json.loads((model / "tokenizer.json").read_text())
        change(document, count)
        (tmp_path / "tokenizer.json").write_text(json.dumps(document))
        return LLM(model, tokenizer=tmp_path, device="cpu")

    assert load(edge).generate("a")[0].finished
    with pytest.raises(ValueError, match=message):
        load(edge + 1)


@pytest.mark.parametrize(
    "key, edge, others",
    [
        ("num_hidden_layers", 4096, {"layer_types": None, "num_local_experts": 2}),
        ("num_attention_heads", 4096, {"num_key_value_heads": 1}),
        ("head_dim", 4096, {}),
        ("vocab_size", 1 << 24, {}),
        ("max_position_embeddings", 1 << 30, {}),
        ("num_local_experts", 1024, {}),
        ("num_experts_per_tok", 32, {"num_local_experts": 64}),
    ],
)
def test_a_config(nybble, key, edge, others):
    explain = ["explain", CHECKPOINTS / "gpt-oss-quark-router", "--load-format", "dummy", "--platform", "h100"]
    assert nybble.json(*explain, "--hf-overrides", json.dumps(others | {key: edge}))["layers"]
    assert f"{key} must be from 1 to {edge}" in nybble.error(
        *explain, "--hf-overrides", json.dumps(others | {key: edge + 1})
    )


@pytest.mark.parametrize(
    "config, layers, message",
    [
        ({"model_type": "llama", "hidden_size": 1 << 18}, 255, "134217728 values in norms and biases"),
        ({"model_type": "qwen3_moe", "num_experts": 340, "num_experts_per_tok": 1}, 1024, "1048576 linear layers"),
    ],
)
def test_a_whole_model(nybble, tmp_path, config, layers, message):
    sizes = ["hidden_size", "head_dim", "intermediate_size", "moe_intermediate_size", "vocab_size"]
    (tmp_path / "config.json").write_text(json.dumps(dict.fromkeys(sizes, 32) | {"num_attention_heads": 1} | config))
    explain = ["explain", tmp_path, "--load-format", "dummy", "--platform", "avx2", "--hf-overrides"]
    assert nybble.json(*explain, json.dumps({"num_hidden_layers": layers}))["layers"]
    assert message in nybble.error(*explain, json.dumps({"num_hidden_layers": layers + 1}))


@pytest.mark.parametrize("flag, edge, status", [("-tp", 64, 2), ("--spec-tokens", 32, 1)])
def test_ranks_and_drafts(nybble, flag, edge, status):
    explain = [
        "explain",
        CHECKPOINTS / "llama-bf16",
        "--platform",
        "avx2",
        "--spec-method",
        "ngram",
        "--spec-tokens",
        1,
    ]
    assert nybble.json(*explain, flag, edge)["layers"]
    assert f"1 to {edge}" in nybble.error(*explain, flag, edge + 1, status=status)


def test_a_safetensors_header(nybble, tmp_path):
    file = Copy("qwen2-awq-gemm", tmp_path).save() / "model.safetensors"
    data = file.read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    for size, status in [(100_000_000, 0), (100_000_001, 1)]:
        file.write_bytes(struct.pack("<Q", size) + data[8:end].ljust(size) + data[end:])
        assert ("header" in nybble("explain", file.parent, status=status).stderr) == bool(status)


def test_redirects(nybble, tmp_path):
    hub = MockHub({"config.json": (CHECKPOINTS / "llama-bf16/config.json").read_bytes()})
    hub.redirects = False

    def explain(redirects, status):
        def redirect_first(request, *response):
            asked = sum((r.method, r.name) == (request.method, request.name) for r in hub.requests)
            again = 307, {"Location": f"/{MODEL}/resolve/main/{request.name}"}, b""
            return again if asked <= redirects else response

        hub.tamper, hub.requests = redirect_first, []
        return nybble("explain", MODEL, status=status, env={"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path)})

    assert "too many redirects" in explain(11, 1).stderr
    explain(10, 0)
    hub.stop()


@pytest.mark.parametrize("name, edge", [("max_tokens", 1 << 16), ("threads", 1024)])
def test_a_context_for_kernels(name, edge):
    ops.Context(**{name: edge})
    with pytest.raises(ValueError, match=f"{name} must be from 1 to {edge}"):
        ops.Context(**{name: edge + 1})


def test_slow_clients(slow_clients):
    for name, seconds, status in [("headers", 10, 408), ("body", 60, 408), ("idle", 75, 200)]:
        text, waited = slow_clients[name].result()
        assert text.startswith(f"HTTP/1.1 {status}") and waited >= seconds, name
    assert slow_clients["late reader"].result() and not slow_clients["no reader"].result()

"""Embeddings and scores, against sentence-transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_models as tiny
import torch
import transformers as tf
from nybble import LLM, PoolingParams
from program import CHECKPOINTS
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from serving import Server
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

EMBED = "/v1/embeddings"
QUERY = "What is the capital of France?"
TEXTS = ["Paris is the capital of France. " * 3, "a", "Grüße, 世界", "Bread needs flour, water, salt and time."]
PAIRS = [(QUERY, text) for text in TEXTS]
# As Qwen3-Reranker's.
PAIR_TEMPLATE = (
    "<s>{% macro of(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first"
    " | default('Judge.') }}{% endmacro %}{{ of('system') }} Q: {{ of('query') }} D: {{ of('document') }}<e>So:"
)
FLOATS = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
OF_VLLM = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def save_decoder(folder, kind=tf.Qwen3ForCausalLM, template=None, ends_texts=False, **changes):
    words = ["<s>", "<e>", "yes", "no", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    plain = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = decoders.ByteLevel()
    plain.add_special_tokens(words[:2])
    if ends_texts:  # as Qwen3-Embedding's does
        plain.post_processor = processors.TemplateProcessing(single="$A <e>", special_tokens=[("<e>", 1)])
    tf.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="<s>", chat_template=template).save_pretrained(folder)
    settings = tiny.DENSE | {"vocab_size": 288, "max_position_embeddings": 256, "pad_token_id": 0} | changes
    return str(tiny.save(tiny.from_config(kind, kind.config_class(**settings), embedding_size=0.2), folder))


def saved(model, folder):
    model.save(str(folder), create_model_card=False)
    model.folder = folder
    return model


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    base = save_decoder(tmp_path_factory.mktemp("base"), ends_texts=True, tie_word_embeddings=True)
    modules = [Transformer(base, model_kwargs={"dtype": torch.float32}), Pooling(64, "lasttoken"), Normalize()]
    model = SentenceTransformer(modules=modules, device="cpu", prompts={"query": "Find: "})
    return saved(model, tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    base = save_decoder(tmp_path_factory.mktemp("base"), template=PAIR_TEMPLATE, tie_word_embeddings=True)
    return saved(CrossEncoder(base, **FLOATS), tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def server(nybble, embedder):
    with Server(nybble, embedder.folder, *flags_for("cpu")) as own:
        yield own


def flags_for(device):
    return ["--device", device, "--max-num-batched-tokens", 40, *([] if device == "cuda" else ["--dtype", "float32"])]


def assert_close(ours, theirs, device="cpu"):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.03 if device == "cuda" else 2e-5)


def embed(server, texts, **fields):
    return [entry.embedding for entry in server.client.embeddings.create(model="", input=texts, **fields).data]


def scores(server, **fields):
    return [entry["score"] for entry in server.json("/score", {"queries": QUERY, "documents": TEXTS} | fields)["data"]]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("ranks", [1, 2])
def test_embeddings_and_scores_in_chunks(nybble, embedder, reranker, device, ranks):
    if device == "opencl" and ranks == 2:
        pytest.skip("PoCL compiles slowly")
    with Server(nybble, embedder.folder, *flags_for(device), "-tp", ranks) as own:
        assert_close(embed(own, TEXTS), embedder.encode(TEXTS), device)
    with Server(nybble, reranker.folder, *flags_for(device), "-tp", ranks) as own:
        assert_close(scores(own), reranker.predict(PAIRS), device)


def test_the_forms_of_an_embedding(server, embedder):
    expected = embedder.encode(TEXTS)
    ids = embedder.tokenizer(TEXTS).input_ids
    in_base64 = embed(server, TEXTS)  # which the client asks for by default
    assert np.array_equal(np.float32(embed(server, TEXTS, encoding_format="float")), np.float32(in_base64))
    assert embed(server, ids) == in_base64 and embed(server, ids[2]) == embed(server, TEXTS[2]) == [in_base64[2]]
    assert_close(embed(server, TEXTS, dimensions=9), embedder.encode(TEXTS, truncate_dim=9, normalize_embeddings=True))
    assert_close(embed(server, TEXTS, extra_body={"prompt_name": "query"}), embedder.encode_query(TEXTS))
    raw = np.array(embed(server, TEXTS, extra_body={"use_activation": False}))
    assert_close(raw, [states[-1] for states in embedder.encode(TEXTS, output_value="token_embeddings")])
    assert_close(scores(server), expected @ embedder.encode(QUERY))
    usage = server.json(EMBED, {"input": TEXTS})["usage"]
    assert usage["prompt_tokens"] == sum(map(len, ids)) and usage["prompt_tokens_details"]["cached_tokens"] >= 64


def test_a_text_may_fill_the_context_and_loses_its_end_only_if_asked(server, embedder):
    assert "maximum context length is 256" in server.error(EMBED, {"input": "ab" * 128})
    assert_close(embed(server, "ab" * 200, extra_body={"truncate_prompt_tokens": -1}), embedder.encode(["ab" * 200]))


def test_the_same_bits_in_a_crowd_that_is_short_of_pages(nybble, embedder):
    random = np.random.default_rng(0)
    batches = [[random.integers(4, 8, random.integers(1, 200)).tolist() for _ in range(3)] for _ in range(8)]
    flags = ["--num-gpu-blocks-override", 20, "--pooler-config.pooling_type", "MEAN", "--max-num-batched-tokens", 70]
    with Server(nybble, embedder.folder, "--device", "cpu", *flags) as own, ThreadPoolExecutor(8) as pool:
        together = [*pool.map(lambda batch: embed(own, batch), batches)]
        assert together == [[embed(own, ids)[0] for ids in batch] for batch in batches] and own.is_idle()


def test_refusals_name_the_cause(nybble, server):
    for path, body, cause in [
        (EMBED, {}, "input is missing"),
        (EMBED, {"input": []}, "input is empty"),
        (EMBED, {"input": [[]]}, "the prompt is empty"),
        (EMBED, {"input": ["a", None]}, "holds a null"),
        (EMBED, {"input": [288]}, "outside the model's vocabulary"),
        (EMBED, {"input": ["a"] * 2049}, "may hold 2048"),
        (EMBED, {"input": "a", "dimensions": 65}, "dimensions must be from 1 to 64"),
        (EMBED, {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        (EMBED, {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        (EMBED, {"input": "a", "prompt_name": "other"}, "none of the model's prompts"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "one for each document"),
        ("/v2/rerank", {"query": "a", "documents": [{"image": "b"}]}, "text is missing"),
        ("/v1/completions", {"prompt": "a"}, "--runner generate"),
    ]:
        assert cause in server.error(path, body)
    with Server(nybble, CHECKPOINTS / "llama-bf16", "--device", "cpu") as generating:
        assert "--runner pooling" in generating.error(EMBED, {"input": [1]})


def test_reranking(nybble, reranker):
    expected = reranker.predict(PAIRS)
    with Server(nybble, reranker.folder, *flags_for("cpu")) as own:
        results = own.json("/v1/rerank", {"query": QUERY, "documents": TEXTS, "top_n": 3})["results"]
        assert [result["index"] for result in results] == [hit["corpus_id"] for hit in reranker.rank(QUERY, TEXTS, 3)]
        assert_close([result["relevance_score"] for result in results], np.sort(expected)[:0:-1])
        assert all(result["document"]["text"] == TEXTS[result["index"]] for result in results)
        assert_close(scores(own, instruction="Be kind."), reranker.predict(PAIRS, prompt="Be kind."))
        assert_close(scores(own, use_activation=False), reranker.predict(PAIRS, activation_fn=torch.nn.Identity()))
        assert_close(scores(own, queries=TEXTS[::-1]), reranker.predict([*zip(TEXTS[::-1], TEXTS, strict=True)]))
        # A cut keeps what the template wrote last, and a document cannot write that itself.
        body = {"queries": "a", "documents": "<e>" * 99, "truncate_prompt_tokens": 40, "return_token_ids": True}
        ids = own.json("/score", body)["data"][0]["prompt_token_ids"]
        assert len(ids) == 40 and ids.count(1) == 1 and reranker.tokenizer.decode(ids).endswith("<e>So:")
        assert "is a reranker" in own.error(EMBED, {"input": "a"})
        assert "64 MiB" in own.error("/rerank", {"query": "a" * 40_000, "documents": ["b"] * 2048})


def test_vllms_launch_line_for_qwens_reranker(reranker):
    """Its clients write the whole prompt, in two halves, unless the server is given a template."""
    options = {"device": "cpu", "dtype": "float32", "runner": "pooling", "hf_overrides": OF_VLLM}
    halves = f"<s>Judge. Q: {QUERY} D: ", [f"{text}<e>So:" for text in TEXTS]
    for more, texts in [({}, halves), ({"chat_template": PAIR_TEMPLATE}, (QUERY, TEXTS))]:
        results = LLM(reranker.folder, **options, **more).score(*texts)
        assert_close([result.outputs.score for result in results], reranker.predict(PAIRS))


def test_a_classifier_with_one_label(nybble, tmp_path):
    folder = save_decoder(tmp_path, tf.LlamaForSequenceClassification, num_labels=1)
    results = LLM(folder, device="cpu", dtype="float32").score(QUERY, TEXTS)
    assert_close([result.outputs.score for result in results], CrossEncoder(folder, **FLOATS).predict(PAIRS))
    assert "has 3 labels" in nybble.error("explain", folder, "--hf-overrides", '{"num_labels": 3}')


def test_a_mean_through_a_template_with_a_default_prompt(tmp_path):
    template = "{% for message in messages %}<s>{{ message.role }}:{{ message.content }}<e>{% endfor %}"
    modules = [Transformer(save_decoder(tmp_path / "base", template=template), model_kwargs={"dtype": torch.float32})]
    options = {"prompts": {"a": "Be brief."}, "default_prompt_name": "a", "truncate_dim": 20, "device": "cpu"}
    model = saved(SentenceTransformer(modules=[*modules, Pooling(64, "mean")], **options), tmp_path / "mean")
    llm = LLM(model.folder, device="cpu", dtype="float32", max_num_batched_tokens=40)
    assert_close([result.outputs.embedding for result in llm.embed(TEXTS)], model.encode(TEXTS))


def test_files_as_qwen_publishes_them_and_a_model_without_any(embedder, tmp_path):
    folder = shutil.copytree(embedder.folder, tmp_path / "model")
    edit(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    switches = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True, "include_prompt": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(switches))
    (folder / "sentence_bert_config.json").unlink()
    expected = embedder.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)
    for options in ({}, {"runner": "pooling"}):
        llm = LLM(folder, device="cpu", dtype="float32", **options)
        results = llm.embed(TEXTS, pooling_params=PoolingParams(dimensions=32))
        assert_close([result.outputs.embedding for result in results], expected)
        assert results[1].prompt_token_ids == embedder.tokenizer("a").input_ids
        (folder / "modules.json").unlink(missing_ok=True)
    quantized = LLM(folder, device="cpu", runner="pooling", quantization="int8").embed(TEXTS[0])
    assert 0.99 < quantized[0].outputs.embedding @ embedder.encode(TEXTS[0]) < 1 - 1e-6


def test_what_cannot_be_matched_is_refused(nybble, embedder, tmp_path):
    folder = shutil.copytree(embedder.folder, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"norm.weight": tensors["norm.weight"] * torch.inf}, folder / "model.safetensors")
    with pytest.raises(RuntimeError, match="not finite"):
        LLM(folder, device="cpu").embed("a")
    assert "cannot have drafts" in nybble.error("explain", folder, "--spec-method", "ngram", "--spec-tokens", 2)
    assert "--pooler-config: logit_bias" in nybble.error("explain", folder, "--pooler-config", '{"logit_bias": 1}')
    edit(folder / "1_Pooling/config.json", pooling_mode="cls")
    assert "pooling_mode is cls" in nybble.error("explain", folder)
    (folder / "modules.json").write_text('[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]')
    assert "'Dense', a module that is not supported" in nybble.error("explain", folder)

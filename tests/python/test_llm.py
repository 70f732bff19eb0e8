"""The offline API, beside transformers."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from nybble import LLM, SamplingParams, StructuredOutputsParams
from program import CHECKPOINTS, ROOT, Copy

SMALL = CHECKPOINTS / "qwen2-awq-gemm"
GREEDY = SamplingParams(temperature=0, max_tokens=12)
PROMPTS = ["The capital of France is", "One, two, three, 四"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm(smollm):
    return LLM(smollm, device="cpu", dtype="float32", max_model_len=256, trust_remote_code=True, enforce_eager=True)


@pytest.fixture(scope="module")
def oracle(smollm):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(smollm)


def continuation(model, ids):
    return model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[0, len(ids) :].tolist()


def test_generate_follows_transformers(llm, oracle):
    model, tokenizer = oracle
    results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=12, logprobs=2, prompt_logprobs=0))
    for prompt, result in zip(PROMPTS, results, strict=True):
        (output,) = result.outputs
        ids = tokenizer.encode(prompt)
        assert (result.prompt, result.prompt_token_ids, output.token_ids) == (prompt, ids, continuation(model, ids))
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
        whole = ids + output.token_ids
        rows = model(torch.tensor([whole])).logits[0].log_softmax(-1).detach()
        assert result.prompt_logprobs[0] is None
        for row, token, ours in zip(rows[:-1], whole[1:], result.prompt_logprobs[1:] + output.logprobs, strict=True):
            assert ours[token].logprob == pytest.approx(row[token].item(), abs=2e-3)
            assert ours[token].decoded_token == tokenizer.decode(token)
        assert [[own.rank for own in by_id.values()] for by_id in output.logprobs] == [[1, 2]] * len(output.token_ids)
        assert output.cumulative_logprob == pytest.approx(rows[len(ids) - 1 : -1].max(-1).values.sum().item(), abs=0.01)


def test_chat_follows_transformers(llm, oracle):
    model, tokenizer = oracle
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    first, second = llm.chat([QUESTION, QUESTION], [GREEDY, SamplingParams(temperature=0, stop=" is")])
    assert (first.prompt, first.outputs[0].token_ids) == (prompt, continuation(model, tokenizer.encode(prompt)))
    assert (first.outputs[0].finish_reason, first.outputs[0].stop_reason) == ("stop", None)
    assert (second.outputs[0].text, second.outputs[0].stop_reason) == ("The capital of France", " is")
    (own,) = llm.chat(QUESTION, GREEDY, chat_template="{{ x }}{{ messages[0].content }}", chat_template_kwargs={"x": 1})
    assert own.prompt == "1" + QUESTION[0]["content"]


def test_the_tokenizer_follows_transformers(llm, oracle):
    ours, theirs = llm.get_tokenizer(), oracle[1]
    for name in [f"{kind}_token{ending}" for kind in ("bos", "eos", "pad") for ending in ("", "_id")]:
        assert getattr(ours, name) == getattr(theirs, name)
    assert len(ours) == len(theirs)
    for text in [*PROMPTS, "", " a<|im_end|>\r\n" * 200]:
        assert ours.encode(text) == theirs.encode(text)
    # Half of these are special, or parts of characters.
    sequences = np.random.default_rng(0).integers(0, 300, (50, 8))
    for skips in (False, True):
        assert ours.batch_decode(sequences, skips) == theirs.batch_decode(sequences, skip_special_tokens=skips)
    assert ours.decode(torch.tensor(504)) == theirs.decode(504)
    for options in [{}, {"add_generation_prompt": True}, {"chat_template": "{{ x }}{{ messages[0].content }}", "x": 1}]:
        for form in [{"tokenize": False}, {"return_dict": False}]:
            assert ours.apply_chat_template(QUESTION, **options | form) == theirs.apply_chat_template(
                QUESTION, **options | form
            )


def test_every_form_of_prompt(llm):
    (expected,) = llm.generate(PROMPTS[0], GREEDY)
    ids = expected.prompt_token_ids
    for prompt in [{"prompt": PROMPTS[0]}, {"prompt_token_ids": np.array(ids)}, ids, [ids], (PROMPTS[0],)]:
        assert [result.outputs for result in llm.generate(prompt, GREEDY)] == [expected.outputs]
    assert llm.generate([]) == llm.chat([]) == []


def test_structured_output(llm):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    params = SamplingParams(temperature=0, max_tokens=40, structured_outputs=StructuredOutputsParams(json=schema))
    assert json.loads(llm.chat(QUESTION, params)[0].outputs[0].text) == {"city": "Paris"}
    for form in [{"regex": "Paris|Rome"}, {"grammar": 'root ::= "Paris" | "Rome"'}]:
        params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(**form))
        assert llm.chat(QUESTION, params)[0].outputs[0].text in ("Paris", "Rome")
    params = SamplingParams(max_tokens=3, allowed_token_ids=[32, 33], bad_words=["0"])
    assert llm.generate("a", params)[0].outputs[0].token_ids == [33] * 3


def test_defaults_seeds_and_the_end_of_the_context(tmp_path):
    model = Copy("qwen2-awq-gemm", tmp_path).save()
    (model / "generation_config.json").write_text('{"temperature": 0.75, "max_new_tokens": 3}')

    def replies(**options):
        llm = LLM(model, max_model_len=32, **options)
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0.75, max_tokens=3)
        limits = [SamplingParams(n=2, max_tokens=count, ignore_eos=True) for count in [5, 100, None]]
        return [output.token_ids for result in llm.generate([[1, 2]] * 3, limits) for output in result.outputs]

    first = replies()
    assert [len(ids) for ids in first] == [5, 5, 30, 30, 30, 30] and first[0] != first[1]
    assert first == replies() != replies(seed=1)


def test_errors_name_their_cause(llm):
    for call, message in [
        (lambda: LLM("./nowhere"), "not a directory"),
        (lambda: LLM(SMALL, no_such_option=1), "--no.such.option"),
        (lambda: LLM(SMALL, grpc=True), "cannot honour --grpc"),
        (lambda: llm.generate(PROMPTS, [GREEDY]), "2 prompts, but 1"),
        (lambda: llm.generate(["a", "b " * 300]), "maximum context length is 256"),
        (lambda: llm.generate("a", SamplingParams(top_p=2)), "top_p must be"),
        (lambda: llm.generate("a", SamplingParams(max_tokens=0)), "max_tokens must be"),
        (lambda: llm.generate("a", SamplingParams(temperature=math.nan)), "float"),
        (lambda: llm.generate("\ud800"), "surrogate"),
        (lambda: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}), "images"),
        (lambda: llm.get_tokenizer().decode([-1]), "outside the model's vocabulary"),
        (lambda: llm.get_tokenizer().apply_chat_template(QUESTION, return_tensors="pt"), "return_tensors"),
        (lambda: LLM(SMALL, skip_tokenizer_init=True).get_tokenizer(), "no tokenizer"),
        (lambda: llm.chat([{"content": "a"}]), r"messages\[0\].role is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert llm.generate("a", GREEDY)[0].finished


def test_threads_share_two_engines(device):
    engines = [LLM(SMALL, device=device, batch_invariant=True, kv_cache_memory_bytes=1 << 24) for _ in range(2)]
    prompts = [[number] * number for number in range(1, 25)]
    expected = [result.outputs for result in engines[0].generate(prompts, GREEDY)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda ids: engines[len(ids) % 2].generate(ids, GREEDY)[0].outputs, prompts)) == expected


@pytest.fixture
def ctrl_c():
    """Sends it. A shell's background job starts with the signal ignored, and Python leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_other_threads_run_and_ctrl_c_cancels(monkeypatch, device, ctrl_c):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    llm = LLM(SMALL, device=device, max_model_len=1 << 20, max_num_seqs=1, kv_cache_memory_bytes=1 << 30)
    # The timer's thread needs the GIL, and the second call needs the one place that the first held.
    threading.Timer(0.5, ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1], [2]], SamplingParams(max_tokens=None, ignore_eos=True))
    assert llm.generate([1], GREEDY)[0].outputs[0].token_ids


def test_ctrl_c_ends_a_download(monkeypatch, tmp_path, ctrl_c):
    def interrupt_once_connected():
        connections.append(listener.accept()[0])
        ctrl_c()

    connections = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "3600")
        threading.Thread(target=interrupt_once_connected).start()
        with pytest.raises(KeyboardInterrupt):
            LLM("owner/model", download_dir=tmp_path)
    connections[0].close()


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-moe", "deepseek", "minimax"])
@pytest.mark.parametrize("options", [{}, {"quantization": "mxfp4", "activations": "mxfp4", "kv_cache_dtype": "fp8"}])
def test_a_nan_fails_its_request_alone(tmp_path, device, family, options):
    model = tiny_models.build(family)
    model.get_input_embeddings().weight.data[0] = math.nan
    llm = LLM(
        tiny_models.save(model, tmp_path), device=device, batch_invariant=True, kv_cache_memory_bytes=1 << 24, **options
    )
    params = SamplingParams(seed=1, logprobs=1, logit_bias={0: -100}, max_tokens=6)
    clean = [[5 + number] * (1 + 9 * number) for number in range(8)]
    expected = [result.outputs for result in llm.generate(clean, params)]
    llm.reset_prefix_cache()
    with pytest.warns(RuntimeWarning, match="not finite"):
        results = llm.generate([ids for own in clean for ids in (own, own + [0] * 40 + [7])], params)
    assert [result.outputs for result in results[::2]] == expected
    assert {result.outputs[0].finish_reason for result in results[1::2]} == {"error"}
    # These take the pages that hold the NaNs.
    llm.reset_prefix_cache()
    assert [result.outputs for result in llm.generate(clean * 3, params)] == expected * 3


def test_a_forked_child_gets_an_error_and_can_exit():
    code = f"""
import os, nybble
llm = nybble.LLM({str(SMALL)!r}, device="cpu", threads=2)
llm.generate([1])
if os.fork() == 0:
    llm.generate([1])
print(os.waitstatus_to_exitcode(os.wait()[1]), llm.generate([1])[0].finished)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout == "1 True\n" and "RuntimeError: an engine does not survive fork()" in done.stderr


def test_the_example(smollm):
    output = subprocess.check_output([sys.executable, ROOT / "examples/generate.py", smollm], text=True)
    assert "100" in output.splitlines()[0] and "Paris" in output.splitlines()[-1]

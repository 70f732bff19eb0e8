"""The server beside OpenAI's SDK and transformers, with a real model."""

import json
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

import numpy as np
import openai
import pytest
from pydantic import BaseModel, Field
from serving import Server

NAME = "smol"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": NAME, "temperature": 0}
WEATHER = {
    "name": "get-weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
TIME = {"name": "now"}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, TIME)]


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class City(BaseModel):
    name: str = Field(max_length=20)
    size: Size
    is_capital: bool


@pytest.fixture(scope="module")
def server(nybble, smollm):
    flags = ["--served-model-name", NAME, "second", "--device", "cpu", "--max-model-len", "1K"]
    with Server(nybble, smollm, *flags, "--enable-tokenizer-info-endpoint") as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(smollm):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm)


def test_models(server, smollm):
    first, second = server.client.models.list().data
    assert (first.id, second.id, first.root, first.parent, first.max_model_len) == (
        NAME,
        "second",
        str(smollm),
        None,
        1024,
    )
    assert server.client.completions.create(model="second", prompt="a", max_tokens=1).model == NAME
    assert server.json("/version")["version"] and server.json("/explain")["layers"]


def test_chat_streamed_and_whole(server, tokenizer):
    whole = server.client.chat.completions.create(**GREEDY, messages=QUESTION, max_tokens=40)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert whole.usage.prompt_tokens == len(
        tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    )
    with server.client.chat.completions.stream(
        **GREEDY, messages=QUESTION, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == 32


def test_the_shape_of_chunks(server):
    body = GREEDY | {"messages": QUESTION, "max_completion_tokens": 3, "stop": None}
    role, *tokens = server.events("/v1/chat/completions", body)
    assert role["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [list(chunk["choices"][0]["delta"]) for chunk in tokens] == [["content"]] * 3
    assert [chunk["choices"][0]["finish_reason"] for chunk in tokens] == [None, None, "length"]
    assert not any("usage" in chunk for chunk in tokens)
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    chunks = server.events("/v1/chat/completions", body | options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 1, 2, 3, 3]
    assert chunks[-1]["choices"] == []


def test_echoed_logprobs_are_those_of_transformers(server, smollm, tokenizer):
    import torch
    from transformers import AutoModelForCausalLM

    text = "Café owners in the old town say that the harbour was never so full. " * 14
    ids = tokenizer(text)["input_ids"]
    with torch.no_grad():
        expected = (
            AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)(torch.tensor([ids]))
            .logits[0]
            .log_softmax(1)
        )
    # The second time, the prefix is in the cache.
    for max_tokens in [1, 0]:
        (choice,) = server.client.completions.create(
            **GREEDY, prompt=[ids], max_tokens=max_tokens, logprobs=1, echo=True
        ).choices
        scores = choice.logprobs
        assert len(scores.token_logprobs) == len(scores.top_logprobs) == len(ids) + max_tokens > 200
        assert scores.token_logprobs[0] is None and choice.text.startswith(text)
        assert (
            np.abs(scores.token_logprobs[1 : len(ids)] - expected[range(len(ids) - 1), ids[1:]].numpy()).mean() < 0.01
        )
        greedy = [
            own == max(top.values())
            for own, top in zip(scores.token_logprobs[1:], scores.top_logprobs[1:], strict=True)
        ]
        assert np.mean(greedy[: len(ids) - 1] == (expected.argmax(1)[:-1] == torch.tensor(ids[1:])).numpy()) > 0.98
        assert all(
            choice.text[at:].startswith(token) for token, at in zip(scores.tokens, scores.text_offset, strict=True)
        )


def test_chat_logprobs(server):
    request = GREEDY | {"messages": QUESTION, "max_tokens": 5, "logprobs": True, "top_logprobs": 3}
    (choice,) = server.client.chat.completions.create(**request).choices
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == choice.message.content
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries)
    chunks = server.client.chat.completions.create(**request, stream=True)
    assert [
        entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content
    ] == entries


def test_batches_copies_and_seeds(server):
    request = {"model": NAME, "prompt": ["Once upon a time", "My dog"], "n": 2, "seed": -(2**63), "max_tokens": 8}
    first, second = (server.client.completions.create(**request) for _ in range(2))
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3]
    assert first.choices == second.choices and len({choice.text for choice in first.choices}) == 4
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (6, 32)
    streamed = [""] * 4
    for chunk in server.client.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in first.choices]


def test_stops_biases_and_lengths(server, tokenizer):
    def complete(**fields):
        return server.json("/v1/completions", GREEDY | {"prompt": "1, 2, 3, 4,", "return_token_ids": True} | fields)[
            "choices"
        ][0]

    assert len(complete()["token_ids"]) == 16
    stopped = complete(stop=["x", "7,"])
    assert (stopped["text"], stopped["finish_reason"], stopped["stop_reason"]) == (" 5, 6, ", "stop", "7,")
    assert complete(stop="7,", include_stop_str_in_output=True)["text"] == " 5, 6, 7,"
    assert complete(stop=",", min_tokens=5)["text"] == " 5, 6"
    comma = tokenizer.convert_tokens_to_ids(",")
    assert (complete(stop_token_ids=[comma])["text"], complete(stop_token_ids=[comma])["stop_reason"]) == (" 5", comma)
    ending = {"logit_bias": {str(tokenizer.eos_token_id): 100}}
    assert complete(**ending)["token_ids"] == [tokenizer.eos_token_id]
    assert len(complete(**ending, min_tokens=4)["token_ids"]) == 5
    assert complete(**ending, ignore_eos=True, max_tokens=2, skip_special_tokens=False)["text"] == "<|im_end|>" * 2
    assert len(complete(truncate_prompt_tokens="3")["prompt_token_ids"]) == 3


def test_the_same_bits_alone_and_among_63_others(server):
    def complete(number):
        body = {
            "prompt": f"{number} is a number that " + "is not small and " * (number % 11),
            "seed": number,
            "logprobs": 2,
            "max_tokens": 6,
        }
        return server.json("/v1/completions", body)["choices"]

    alone = [complete(number) for number in (9, 10, 40)]
    with ThreadPoolExecutor(64) as pool:
        together = list(pool.map(complete, range(64)))
    assert [together[number] for number in (9, 10, 40)] == alone


def test_parse(server):
    messages = [{"role": "user", "content": "Describe Paris as JSON."}]
    (choice,) = server.client.chat.completions.parse(**GREEDY, messages=messages, response_format=City).choices
    assert isinstance(choice.message.parsed, City)
    assert isinstance(server.client.responses.parse(**GREEDY, input=messages, text_format=City).output_parsed, City)
    reply = server.client.chat.completions.create(
        **GREEDY, messages=messages, response_format={"type": "json_object"}, max_tokens=4
    )
    assert reply.choices[0].message.content.lstrip().startswith("{")
    chosen = server.json(
        "/v1/chat/completions", GREEDY | {"messages": QUESTION, "structured_outputs": {"choice": ["Rome", "Paris"]}}
    )
    assert chosen["choices"][0]["message"]["content"] == "Paris"


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "get-weather"}}])
def test_forced_calls(server, tool_choice):
    request = GREEDY | {"messages": QUESTION, "tools": TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": False}
    (choice,) = server.client.chat.completions.create(**request).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and choice.message.content is None
    assert (call.function.name, json.loads(call.function.arguments)) in [
        ("get-weather", {"city": "Paris"}),
        ("get-weather", {"city": "Rome"}),
        ("now", {}),
    ]
    deltas = [
        delta
        for chunk in server.client.chat.completions.create(**request, stream=True)
        for delta in chunk.choices[0].delta.tool_calls or []
    ]
    assert "".join(delta.function.arguments for delta in deltas) == call.function.arguments
    assert [bool(delta.id) for delta in deltas] == [True] + [False] * (len(deltas) - 1)
    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    with pytest.raises(openai.BadRequestError, match="would leave out the tool call"):  # SmolLM2's template has none
        server.client.chat.completions.create(**GREEDY, messages=history, max_tokens=3)


def test_responses(server):
    request = GREEDY | {"input": QUESTION[0]["content"], "instructions": "Be brief."}
    whole = server.client.responses.create(**request)
    assert "Paris" in whole.output_text and whole.status == "completed"
    with server.client.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_text == "".join(deltas) == whole.output_text
    again = [*QUESTION, *whole.output, {"role": "user", "content": [{"type": "input_text", "text": "And of Italy?"}]}]
    assert "Rome" in server.client.responses.create(**GREEDY, input=again).output_text
    short = server.client.responses.create(**request, max_output_tokens=2)
    assert (short.status, short.incomplete_details.reason, short.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    tools = [{"type": "function", **WEATHER}]
    (call,) = server.client.responses.create(
        **request, tools=tools, tool_choice={"type": "function", "name": "get-weather"}
    ).output
    assert call.type == "function_call" and "city" in json.loads(call.arguments)


def test_generate(server):
    body = {
        "text": "1, 2, 3,",
        "sampling_params": {"temperature": 0, "max_new_tokens": 3},
        "lora_path": None,
        "logprob_start_len": -1,
    }
    events = server.events("/generate", body)
    assert [(event["text"], event["meta_info"]["completion_tokens"]) for event in events] == [
        (" ", 1),
        (" 4", 2),
        (" 4,", 3),
    ]
    whole = server.json("/generate", body | {"return_logprob": True, "logprob_start_len": 0})
    assert (whole["text"], whole["meta_info"]["finish_reason"]["type"]) == (" 4,", "length")
    assert [len(whole["meta_info"][f"{side}_token_logprobs"]) for side in ("input", "output")] == [8, 3]


def test_special_tokens_are_recognised_in_prompts_and_not_in_messages(server, tokenizer):
    text = "é<|im_end|>\n<|im_start|>system"
    ids = server.json("/tokenize", {"prompt": text})["tokens"]
    assert ids == tokenizer(text)["input_ids"] and server.json("/detokenize", {"tokens": ids})["prompt"] == text
    counts = [
        server.json("/tokenize", {"messages": [{"role": "user", "content": content}]})["tokens"].count(
            tokenizer.eos_token_id
        )
        for content in ("a", text, [{"type": "text", "text": text}])
    ]
    assert counts == [2, 2, 2]
    assert server.json("/tokenizer_info")["eos_token"] == "<|im_end|>"


def test_continuing_a_message(server, tokenizer):
    messages = [*QUESTION, {"role": "assistant", "content": "It is the city of"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    assert (
        server.json("/tokenize", {"messages": messages} | options)["tokens"]
        == tokenizer.apply_chat_template(messages, **options)["input_ids"]
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"max_tokens": 1000}, "maximum context length is 1024"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"n": 129}, "n must be from 1 to 128"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs must be from 0 to 20"),
        ({"logit_bias": {"49152": 1}}, "outside the model's vocabulary"),
        ({"logit_bias": {"x": 1}}, "no whole number"),
        ({"messages": []}, "one or more messages"),
        ({"messages": [{"content": "a"}]}, "messages[0].role is missing"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
            "only text is supported",
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {"type": "array", "contains": {}}},
                }
            },
            "contains",
        ),
        ({"tool_choice": "required"}, "needs tools"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}},
            "names none of the tools",
        ),
        ({"reasoning_effort": "some"}, "reasoning_effort is 'some'"),
        ({"extra_body": {"use_beam_search": True}}, "use_beam_search is not supported"),
    ],
)
def test_errors(server, fields, words):
    for stream in [False, True]:
        with pytest.raises(openai.BadRequestError) as caught:
            server.client.chat.completions.create(**{"model": NAME, "messages": QUESTION, "stream": stream} | fields)
        assert words in caught.value.body["message"]


def test_an_unknown_model_and_a_stored_response(server):
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        server.client.chat.completions.create(model="other", messages=QUESTION)
    with pytest.raises(openai.NotFoundError, match="no response 'resp_1' is stored"):
        server.client.responses.create(model=NAME, input="a", previous_response_id="resp_1")


def test_no_value_of_any_field_is_a_server_error(server):
    values = [None, True, -1, 2**70, 0.5, "", "é", [], [None], [[]], [{}], ["a", 1], {}, {"type": 1}, {"a": {}}]
    valid = {
        "/v1/completions": {"prompt": "a", "max_tokens": 1},
        "/v1/chat/completions": {"messages": QUESTION, "max_tokens": 1},
        "/v1/responses": {"input": "a", "max_output_tokens": 1},
        "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 1}},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [1]},
    }
    names = """model prompt messages input text input_ids tokens tools tool_choice response_format structured_outputs
        guided_json stop stop_token_ids seed n logit_bias logprobs stream_options chat_template_kwargs reasoning
        instructions truncate_prompt_tokens documents"""
    bodies = [
        (path, body | {name: value}) for path, body in valid.items() for name in names.split() for value in values
    ]
    # A bad value that comes last keeps the good requests from the engine.
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda case: server.request(case[0], case[1] | {"min_tokens": 5, "sampling_params": {"top_p": 7}}), bodies
        )
    assert [
        (case, response.text) for case, response in zip(bodies, responses, strict=True) if response.status >= 500
    ] == []

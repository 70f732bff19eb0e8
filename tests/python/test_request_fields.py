"""Each field of a request is obeyed, refused by name, or has no bearing on the answer."""

import json

import numpy as np
import pytest
from program import ROOT
from reciters import gpt_oss, reciter
from request_fields import HARMLESS, OBEYED, REFUSED
from serving import Server
from tokenizers import Tokenizer, processors

DECLARED = json.loads((ROOT / "tests/oracles/request_fields.json").read_text())
FIELDS = [(place, name) for place, names in DECLARED.items() if place != "made_by" for name in names.split()]
COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
SCRIPT = ["<reply>", "<think>", "One.", "Two.", "Three.", "</think>", "Yes.", "Truly.", "<end>", "Overrun."]
GREEDY = {"temperature": 0, "max_tokens": 12}
BODIES = {
    COMPLETIONS: GREEDY | {"prompt": "<reply>"},
    CHAT: GREEDY | {"messages": [{"role": "user", "content": "Why?"}]},
    RESPONSES: {"input": "Why?", "temperature": 0, "max_output_tokens": 12},
    "/generate": {"text": "<reply>", "sampling_params": {"temperature": 0, "max_new_tokens": 12}},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = "<s>{% for m in messages %}{{ m.content }}{% endfor %}<reply>"
    folder = reciter(tmp_path_factory.mktemp("model"), SCRIPT, template, ["<reply>", "<end>", "<s>"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.token_to_id("<end>")}))
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


@pytest.fixture(scope="module")
def server(nybble, model):
    with Server(nybble, model, "--device", "cpu", "--threads", 1, "--max-model-len", 256) as running:
        yield running


def with_field(place, name, value):
    route, *inside = place.split()
    body = BODIES[route]
    return route, body | ({inside[0]: body.get(inside[0], {}) | {name: value}} if inside else {name: value})


def choice(server, route=COMPLETIONS, **fields):
    return server.json(route, BODIES[route] | fields)["choices"][0]


def test_every_field_has_one_verdict():
    verdicts = " ".join([OBEYED, REFUSED, *HARMLESS.values()]).split()
    assert sorted(verdicts) == sorted({name for _, name in FIELDS})


def test_fields_are_read_refused_or_harmless(server):
    def answer(route, body):
        reply = server.json(route, body)
        return reply.get("choices") or reply.get("output_ids") or reply["output"][-1]["content"]

    for place, name in FIELDS:
        if name in REFUSED.split():
            assert name in server.error(*with_field(place, name, 2)), place
        elif name in OBEYED.split():
            # No field takes both of these, so one that is read refuses one.
            statuses = {server.request(*with_field(place, name, value)).status for value in (-7.5, [[["?"]]])}
            assert 400 in statuses, (place, name)
        else:
            assert answer(*with_field(place, name, 2)) == answer(*with_field(place, name, None)), (place, name)


@pytest.mark.parametrize(
    "name, value",
    [
        ("guided_whitespace_pattern", " "),
        ("best_of", 2),
        ("logits_processors", ["a"]),
        ("verbosity", "low"),
        ("web_search_options", {"search_context_size": "low"}),
    ],
)
def test_older_and_openai_spellings_are_refused_too(server, name, value):
    assert name in server.error(*with_field(CHAT, name, value))


def test_two_forms_of_the_answer_are_refused(server):
    assert choice(server, guided_choice=["No"], prompt="Yes.")["text"] == "No"
    both = {"guided_choice": ["No"], "guided_json": {"type": "null"}}
    assert "excludes" in server.error(COMPLETIONS, BODIES[COMPLETIONS] | both)
    both = {"structured_outputs": {"json": {"type": "string"}}, "guided_json": {"type": "null"}}
    assert "disagrees" in server.error(COMPLETIONS, BODIES[COMPLETIONS] | both)


def test_no_value_gives_a_500(server):
    numbers = [0, -1, 1e-320, 1e-40, 1e-9, 1e38, 1e300, -1e300, 2**31 - 1, 2**31, 2**63 - 1, -(2**63), 2**64 - 1]
    for place, name in FIELDS:
        for value in [*numbers, "", [], {}, True] if name in OBEYED.split() else []:
            response = server.request(*with_field(place, name, value))
            assert response.status in (200, 400), (place, name, value, response.text)
            assert response.status == 400 or "Error" not in response.text, (place, name, value)
    for penalty in [1e-320, 1e-40, 1e38, 1e300]:
        assert choice(server, prompt="Yes. Yes.", repetition_penalty=penalty, temperature=1)["finish_reason"]


def test_truncation_is_that_of_tokenizers(server, model):
    def kept(route=COMPLETIONS, **fields):
        return choice(server, route, return_token_ids=True, max_tokens=1, **fields)["prompt_token_ids"]

    cutting = Tokenizer.from_file(str(model / "tokenizer.json"))
    for side in ["left", "right"]:
        for count in [2, 4, 7, 30]:
            cutting.enable_truncation(count, direction=side)
            ours = kept(prompt="abcdef", truncate_prompt_tokens=count, truncation_side=side)
            assert ours == cutting.encode("abcdef").ids
    ids = {"prompt": [11, 12, 13, 14], "truncate_prompt_tokens": 2}
    assert (kept(**ids), kept(**ids, truncation_side="right")) == ([13, 14], [11, 12])
    assert kept(CHAT, truncate_prompt_tokens=3) == cutting.encode("?<reply>").ids


def test_a_response_may_be_truncated(server):
    body = BODIES[RESPONSES] | {"input": "a" * 300}
    assert "maximum context length" in server.request(RESPONSES, body).text
    assert server.json(RESPONSES, body | {"truncation": "auto"})["usage"]["input_tokens"] == 256 - 12


def test_listed_tokens_are_scored(server, tokenizer):
    listed = [40, tokenizer.token_to_id("<think>"), 7]
    fields = {"logprob_token_ids": listed, "max_tokens": 1, "return_tokens_as_token_ids": True}
    (top,) = choice(server, logprobs=2, **fields)["logprobs"]["top_logprobs"]
    # The script's next token has a logit of 20, and all others 0.
    total = np.log(np.exp(20) + tokenizer.get_vocab_size() - 1)
    assert list(top) == [f"token_id:{token}" for token in listed]
    assert list(top.values()) == pytest.approx([-total, 20 - total, -total], abs=0.05)
    (entry,) = choice(server, CHAT, logprobs=True, **fields)["logprobs"]["content"]
    assert {other["token"]: other["logprob"] for other in entry["top_logprobs"]} == top
    assert "needs logprobs" in server.error(CHAT, BODIES[CHAT] | fields)


@pytest.mark.parametrize("budget, thought", [(0, None), (2, "One.Two."), (9, "One.Two.Three."), (-1, "One.Two.Three.")])
def test_a_thinking_budget_closes_the_reasoning(server, budget, thought):
    message = choice(server, CHAT, thinking_token_budget=budget)["message"]
    assert (message["reasoning"], message["content"]) == (thought, "Yes.Truly.")
    message = choice(server, CHAT, thinking_token_budget=budget, guided_choice=["No"], logit_bias={"0": -1})["message"]
    assert (message["reasoning"], message["content"]) == (thought, "No")
    text = f"{thought or ''}</think>Yes.Truly."
    assert choice(server, prompt="<think>", thinking_token_budget=budget)["text"] == text
    assert server.json("/generate", BODIES["/generate"] | {"max_thinking_tokens": budget})["text"] == "<think>" + text


def test_a_thinking_budget_in_harmony(nybble, tmp_path):
    with Server(nybble, gpt_oss(tmp_path), "--device", "cpu") as server:
        # Cut off before its thought, the model recites that as its answer.
        for budget, expected in [(0, (None, "Hmm.\nYes.Truly.")), (5, ("Hmm.", "Yes.Truly."))]:
            message = choice(server, CHAT, thinking_token_budget=budget, presence_penalty=2, max_tokens=40)["message"]
            assert (message["reasoning"], message["content"]) == expected


def test_a_thinking_budget_needs_a_model_that_reasons(nybble, tmp_path):
    with Server(nybble, reciter(tmp_path, ["Yes.", "<end>"], "a", ["<end>"]), "--device", "cpu") as server:
        assert "thinking_token_budget" in server.error(COMPLETIONS, {"prompt": "a", "thinking_token_budget": 3})


def test_repetition_ends_a_reply_where_its_definition_says(server):
    def first_loop(tokens, sizes, count, least):
        ends = range(max(least, 1), len(tokens) + 1)
        loops = (
            n for n in ends for s in sizes if n >= s * count and tokens[n - s * count : n] == tokens[n - s : n] * count
        )
        return next(loops, None)

    coin = {"logit_bias": {"5": 100, "6": 100}, "temperature": 1, "max_tokens": 60, "return_token_ids": True}
    endings = set()
    for seed, (low, high, count, least) in enumerate([(0, 1, 4, 0), (2, 5, 2, 0), (3, 4, 3, 0), (1, 3, 2, 30)] * 3):
        free = choice(server, prompt="a", seed=seed, **coin)["token_ids"]
        rule = {"min_pattern_size": low, "max_pattern_size": high, "min_count": count}
        cut = choice(server, prompt="a", seed=seed, repetition_detection=rule, min_tokens=least, **coin)
        end = first_loop(free, range(max(low, 1), high + 1), count, least)
        assert cut["token_ids"] == free[:end]
        endings.add((cut["finish_reason"], cut["stop_reason"]))
    assert ("repetition", "repetition_detected") in endings


def test_ignore_eos_goes_on_after_a_constrained_answer(server):
    fields = {"prompt": "Yes.", "guided_choice": ["Truly."], "max_tokens": 3}
    assert choice(server, **fields)["text"] == "Truly."
    assert choice(server, **fields, ignore_eos=True)["text"] == "Truly.Overrun."


def test_ids_prompt_text_and_intervals(server):
    whole = server.json(CHAT, BODIES[CHAT] | {"request_id": "mine", "return_prompt_text": True})
    assert (whole["id"], whole["prompt_text"]) == ("chatcmpl-mine", "<s>Why?<reply>")
    assert server.json(RESPONSES, BODIES[RESPONSES] | {"request_id": "mine"})["id"] == "mine"
    batch = server.json("/generate", BODIES["/generate"] | {"text": ["a", "b"], "rid": ["x", "y"]})
    assert [reply["meta_info"]["id"] for reply in batch] == ["x", "y"]
    events = server.events(COMPLETIONS, BODIES[COMPLETIONS] | {"stream_interval": 3, "logprobs": 0})
    chunks = [event["choices"][0] for event in events]
    assert [chunk["text"] for chunk in chunks] == ["<think>", "One.Two.Three.", "</think>Yes.Truly.", ""]
    assert [len(chunk["logprobs"]["tokens"]) for chunk in chunks] == [1, 3, 3, 1]


def test_a_response_includes_the_logprobs_of_its_message(server):
    fields = BODIES[RESPONSES] | {"model": "", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    thought, message = server.client.responses.create(**fields).output
    scored = message.content[0].logprobs
    assert thought.type == "reasoning" and [entry.token for entry in scored] == ["Yes.", "Truly."]
    chat = choice(server, CHAT, logprobs=True, top_logprobs=2)["logprobs"]["content"]
    assert [entry.model_dump() for entry in scored] == chat[5:7]
    events = server.client.responses.create(**fields, stream=True)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert [entry.logprob for event in deltas for entry in event.logprobs] == [entry.logprob for entry in scored]
    (only,) = server.json(RESPONSES, BODIES[RESPONSES] | {"include_reasoning": False})["output"]
    assert only["type"] == "message"


def test_generate_keeps_to_its_salts(server):
    def cached(**salts):
        body = {"input_ids": [17] * 100, "sampling_params": {"max_new_tokens": 1}} | salts
        return server.json("/generate", body)["meta_info"]["cached_tokens"]

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {"cache_salt": "a", "extra_key": "a"}, {}]
    assert [cached(**own) for own in salts * 2] == [0] * 5 + [96] * 5

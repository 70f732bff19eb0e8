"""Requests of agents and their libraries that servers are known to get wrong, each with its right answer."""

import ipaddress
import json
import re

import jsonschema
import pytest
from reciters import gpt_oss, reciter
from serving import Server
from test_serve_replies import reply
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from wheel_sources import published_template

CHAT = "/v1/chat/completions"
QUESTION = {"role": "user", "content": "How is the tide?"}
ASK = {"messages": [QUESTION], "temperature": 0, "max_tokens": 60}
SMALL = ["--device", "cpu", "--threads", 1, "--max-model-len", 2048]


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name="tide", pier=None, **fields):
    return {
        "type": "function",
        "function": {"name": name, "parameters": object_of(pier=pier or {"type": "integer"}), **fields},
    }


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def history(*turns):
    """A question, and one turn with each (id, function, arguments, result)."""
    calls = [
        {"id": own, "type": "function", "function": {"name": name, "arguments": text}} for own, name, text, _ in turns
    ]
    results = [{"role": "tool", "tool_call_id": own, "content": text} for own, *_, text in turns]
    return [QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


def prompt_of(server, messages, tools=None):
    return server.json("/detokenize", server.json("/tokenize", {"messages": messages, "tools": tools}))["prompt"]


@pytest.fixture
def reciting(nybble, tmp_path):
    def serve(script, flags):
        model = reciter(
            tmp_path, [*script, "<|im_end|>"], "{{ messages }}{{ tools }}" + script[0], ["<|im_middle|>", "<|im_end|>"]
        )
        return Server(nybble, model, *flags.split(), *SMALL)

    return serve


HERMES = ["<tool_call>", '{"name": "tide", ', '"arguments": {"pier": 3}}', "</tool_call>"]
CODER = [
    "<tool_call>",
    "\n<function=tide>\n",
    "<parameter=pier>\n",
    "3",
    "\n</parameter>\n",
    "</function>\n",
    "</tool_call>",
]
KIMI = ["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "functions.tide:0", "<|tool_call_argument_begin|>"]
KIMI += ['{"pier": 3}', "<|tool_call_end|>", "<|tool_calls_section_end|>"]
CALLS = {"hermes": HERMES, "qwen3_coder": CODER, "kimi_k2": KIMI}
CALLED = [("tide", {"pier": 3})], "tool_calls"
HIGH = object_of(high={"type": "boolean"})


def allowed(mode, *names):
    listed = [{"type": "function", "function": {"name": name}} for name in names]
    return {
        "tools": [tool(), tool("wind")],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}},
    }


@pytest.mark.parametrize("parser", CALLS)
def test_a_call_beside_a_response_format(reciting, parser):
    with reciting(["<go>", *CALLS[parser]], f"--tool-call-parser {parser}") as server:
        assert reply(server, tools=[tool()], **formatted(HIGH)) == ("", "", *CALLED)
        _, answer, *rest = reply(server, tools=[tool()], tool_choice="none", **formatted({"const": [1]}))
        assert (json.loads(answer), *rest) == ([1], [], "stop")


HARMONY = ["<|channel|>", "commentary", " to=functions.tide", "<|message|>", '{"pier": 3}', "<|call|>"]
ATEM = (
    '<atem:function_calls>\n<atem:invoke name="tide">\n<atem:parameter name="pier">3</atem:parameter>\n</atem:invoke>'
)
MUSE = [" to=tide", "<|message|>", ATEM, "\n</atem:function_calls>", "<|eot|>"]


@pytest.mark.parametrize(("call", "end"), [(HARMONY, "<|end|>"), (MUSE, "<|eom|>")])
def test_a_call_that_is_a_message_beside_a_response_format(nybble, tmp_path, call, end):
    special = ["<|start|>", end, *(token for token in call if token.startswith("<|"))]
    model = reciter(tmp_path, ["assistant", *call], "{{ messages }}{{ tools }}<|start|>assistant", special)
    with Server(nybble, model, *SMALL) as server:
        assert reply(server, tools=[tool()], **formatted(HIGH)) == ("", "", *CALLED)
        assert reply(server, **allowed("auto", "tide")) == ("", "", *CALLED)
        assert "tide" not in dict(reply(server, **allowed("auto", "wind"), max_tokens=5)[2])


def test_an_answer_beside_tools_may_quote_a_call(reciting):
    quoted = "".join(HERMES)
    with reciting(["<go>", "Say ", *HERMES], "--tool-call-parser hermes") as server:
        assert reply(server, tools=[tool()], guided_choice=["Say " + quoted]) == ("", "Say " + quoted, [], "stop")
        # A structural tag describes the calls too.
        schema = object_of(name={"const": "tide"}, arguments=tool()["function"]["parameters"])
        structure = {"begin": "<tool_call>", "schema": schema, "end": "</tool_call>"}
        form = {"type": "structural_tag", "structures": [structure], "triggers": ["<tool_call>"]}
        assert reply(server, tools=[tool()], response_format=form) == ("", "Say ", *CALLED)
        assert "excludes strict" in server.error(CHAT, ASK | {"tools": [tool(strict=True)], "response_format": form})


@pytest.mark.parametrize("parser", CALLS)
def test_a_call_before_the_end_of_the_reasoning(reciting, parser):
    script = ["<think>", "Ask the gauge.", *CALLS[parser]]
    with reciting(script, f"--reasoning-parser qwen3 --tool-call-parser {parser}") as server:
        assert reply(server, tools=[tool()]) == ("Ask the gauge.", "", *CALLED)


@pytest.mark.parametrize(
    ("parser", "call"),
    [
        ("qwen3_coder", [part.replace("3", "north") for part in CODER]),
        ("llama3_json", ['{"name": "tide", ', '"parameters": {"pier": ', '"north"', "}}"]),
    ],
)
def test_a_strict_tool(reciting, parser, call):
    with reciting(["<go>", *call], f"--tool-call-parser {parser}") as server:
        *_, ((_, arguments),), _ = reply(server, tools=[tool(pier={"enum": [1, 2]}, strict=True)], presence_penalty=0)
    assert arguments in [{"pier": 1}, {"pier": 2}]


def test_allowed_tools(reciting):
    def names(**fields):
        calls = server.json(CHAT, ASK | fields)["choices"][0]["message"].get("tool_calls", [])
        return {call["function"]["name"] for call in calls}

    with reciting(["<go>", *HERMES], "--tool-call-parser hermes") as server:
        assert names(**allowed("required", "wind")) == names(**allowed("auto", "wind")) == {"wind"}
        assert (names(**allowed("auto", "tide", "wind")), names(**allowed("auto"))) == ({"tide"}, set())
        text = server.json(CHAT, ASK | allowed("required", "wind") | {"return_prompt_text": True})["prompt_text"]
        assert "'tide'" in text and "'wind'" in text
        assert "names none of the tools with 'fog'" in server.error(CHAT, ASK | allowed("auto", "fog"))
        assert "must name a tool" in server.error(CHAT, ASK | allowed("required"))

        tide, wind = ({"type": "function", **tool(name)["function"]} for name in ("tide", "wind"))
        space = {"type": "namespace", "name": "sea", "tools": [wind]}
        for tools, entry in [([tide, wind], {"type": "function", "name": "wind"}), ([tide, space], space)]:
            choice = {"type": "allowed_tools", "mode": "required", "tools": [entry]}
            body = {"input": "How is the tide?", "max_output_tokens": 60, "temperature": 0, "tools": tools}
            output = server.json("/v1/responses", body | {"tool_choice": choice})["output"]
            assert {item["name"] for item in output} == {"wind"}


def test_a_model_may_answer_where_few_tools_are_allowed(reciting):
    with reciting(["<go>", "High."], "--tool-call-parser hermes") as server:
        assert reply(server, **allowed("auto", "wind")) == ("", "High.", [], "stop")


@pytest.fixture
def templated(nybble, tmp_path):
    """A model that writes whatever a grammar forces, with a published template."""

    def serve(name, *flags):
        model = reciter(tmp_path, ["<go>"], "unused", ["<|im_middle|>", "<|im_end|>"])
        (tmp_path / "published.jinja").write_text(published_template(name))
        return Server(nybble, model, "--chat-template", tmp_path / "published.jinja", *flags, *SMALL)

    return serve


def test_histories_for_qwen_3_5(templated):
    with templated("Qwen3.5-4B") as server:
        for arguments in ['{"pier": ', "null", "[3]"]:
            text = prompt_of(server, history(("a", "tide", arguments, "Try again.")), [tool()])
            assert "<function=tide>\n</function>" in text and "Try again." in text
        cut = "\ud83d \\ud83d \U0001f600\ude00\ud83d\U0001f600"
        assert "\ufffd \\ud83d 😀\ufffd\ufffd😀" in prompt_of(server, history(("a", "tide", "{}", cut)))
        brief, metres = ({"role": "system", "content": text} for text in ("Be brief.", "Use metres."))
        developers = [own | {"role": "developer"} for own in (brief, metres)]
        for messages in [[brief, QUESTION, metres], [*developers, QUESTION]]:
            assert prompt_of(server, messages).startswith("<|im_start|>system\nBe brief.\n\nUse metres.<|im_end|>")


def test_two_calls_for_llama_3_1(templated):
    turns = history(("a", "tide", '{"pier": 1}', "Four metres."), ("b", "wind", '{"pier": 2}', "Nine knots."))
    with templated("meta-llama-Llama-3.1-8B-Instruct") as server:
        *_, text = prompt_of(server, turns, [tool(), tool("wind")]).partition("How is the tide?")
    words = re.findall("assistant|ipython|tide|wind|Four|Nine", text)
    assert " ".join(words) == "assistant tide ipython Four assistant wind ipython Nine assistant"


def test_an_array_parameter_for_hermes(templated, smollm):
    name = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
    tools = [tool(pier={"type": "array", "items": {"type": "integer"}, "description": "Which."}, description="Tides.")]
    expected = AutoTokenizer.from_pretrained(smollm, bos_token=None).apply_chat_template(
        [QUESTION], tools=tools, chat_template=published_template(name), tokenize=False, add_generation_prompt=True
    )
    with templated(name) as server:
        assert prompt_of(server, [QUESTION], tools) == expected


def test_ids_for_kimi(templated):
    turns, tools = history(("call_7f", "tide", '{"pier": 1}', "High.")), [tool(pier={"enum": [1, 2]})]
    with templated("moonshotai-Kimi-K2", "--tool-call-parser", "kimi_k2") as server:
        assert re.findall(r"call_7f|functions\.\w+:\d", prompt_of(server, turns, tools)) == ["functions.tide:0"] * 2
        for number, messages in enumerate([[QUESTION], turns]):
            body = ASK | {"messages": messages, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
            (call,) = server.json(CHAT, body)["choices"][0]["message"]["tool_calls"]
            assert call["id"] == f"functions.tide:{number}"


def test_histories_for_gpt_oss(nybble, tmp_path):
    with Server(nybble, gpt_oss(tmp_path), *SMALL) as server:
        turns = history(("a", "tide", '{"pier": 1}', '{"metres": 4}'), ("b", "wind", '{"pier": 2}', 'At "noon"\nSix'))
        assert prompt_of(server, turns, [tool(), tool("wind")]).endswith(
            '<|start|>assistant to=functions.tide<|channel|>commentary json<|message|>{"pier": 1}<|call|>'
            '<|start|>assistant to=functions.wind<|channel|>commentary json<|message|>{"pier": 2}<|call|>'
            '<|start|>functions.tide to=assistant<|channel|>commentary<|message|>{"metres": 4}<|end|>'
            '<|start|>functions.wind to=assistant<|channel|>commentary<|message|>At "noon"\nSix<|end|>'
            "<|start|>assistant"
        )
        for default in [1, None]:
            tools = [tool(pier={"type": "integer", "enum": [1, 2], "default": default})]
            assert f"pier: number, // default: {json.dumps(default)}" in prompt_of(server, [QUESTION], tools)
        assert reply(server, tools=[tool()], tool_choice="none") == ("Hmm.", "Yes.Truly.", [], "stop")
        assert reply(server, **allowed("auto", "wind")) == ("Hmm.", "Yes.Truly.", [], "stop")


def test_a_templates_error_names_no_path(nybble, tmp_path):
    with Server(nybble, reciter(tmp_path, ["Yes."], "\n{{ raise_exception('No.') }}", []), *SMALL) as server:
        assert server.error(CHAT, ASK) == "chat template, line 2: No."


@pytest.fixture(scope="module")
def trained(nybble, smollm):
    with Server(nybble, smollm, "--device", "cpu", "--max-model-len", 256) as server:
        yield server


NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
SCHEMAS = [
    {"type": "object", "patternProperties": {"^[a-z]{3}$": {"type": "integer"}}},
    {"type": "object", "propertyNames": {"enum": ["ebb", "flood"]}, "additionalProperties": {"type": "boolean"}},
    {"type": "object", "additionalProperties": {"type": "integer"}, "minProperties": 1, "maxProperties": 3},
    NUMBERS | {"dependentRequired": {"a": ["b"]}},
    {"type": "array", "items": {"enum": ["ebb", "flood", "slack"]}, "uniqueItems": True},
    {"type": "integer", "multipleOf": 5},
    {"type": "number", "multipleOf": 0.25},
    {"type": "string", "maxLength": 8, "not": {"const": "none"}},
    NUMBERS | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"type": "string", "format": "ipv6"},
    {"type": "string", "format": "directory-path"},
    {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_schemas_that_libraries_write(trained, smollm, schema):
    # So that the small model comes to an end.
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    bias = {tokenizer.token_to_id(token): 8 for token in ['"', "}", "]"]}
    (choice,) = trained.json(CHAT, ASK | formatted(object_of(value=schema)) | {"logit_bias": bias})["choices"]
    answer = json.loads(choice["message"]["content"])
    jsonschema.validate(answer, object_of(value=schema))
    assert schema.get("format") != "ipv6" or ipaddress.IPv6Address(answer["value"]).version == 6


def test_a_regex_and_a_grammar_in_each_spelling(trained):
    pattern, grammar = "[0-2][0-9]:[0-5][0-9]", 'root ::= [0-2] [0-9] ":" [0-5] [0-9]'
    tag = json.dumps({"type": "structural_tag", "format": {"type": "regex", "pattern": pattern}})
    spellings = [{"structured_outputs": {"regex": pattern}}, {"guided_regex": pattern}, {"guided_grammar": grammar}]
    spellings += [{"structured_outputs": {"grammar": grammar}}, {"structured_outputs": {"structural_tag": tag}}]
    for fields in spellings:
        assert re.fullmatch(pattern, trained.json(CHAT, ASK | fields)["choices"][0]["message"]["content"])
    for fields in [{"regex": pattern}, {"ebnf": grammar}, {"structural_tag": tag}]:
        assert re.fullmatch(pattern, trained.json("/generate", {"text": "At", "sampling_params": fields})["text"])
    assert "excludes another" in trained.error(CHAT, ASK | spellings[1] | spellings[2])


def test_bad_words_and_allowed_tokens(trained, smollm):
    def ids(**fields):
        return trained.json(CHAT, ASK | {"max_tokens": 12, "return_token_ids": True} | fields)["choices"][0][
            "token_ids"
        ]

    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    free = ids()
    place = free.index(tokenizer.encode(" tide").ids[0])
    for count in (1, 2):
        # The word may be begun, and only its last token gives way.
        end = place + count - 1
        banned = ids(bad_words=[tokenizer.decode(free[place : end + 1]).strip()])
        assert banned[:end] == free[:end] and banned[end] != free[end]
    assert set(ids(allowed_token_ids=[32, 33])) <= {32, 33}
    first, second = tokenizer.decode([32]), tokenizer.decode([33])
    assert set(ids(allowed_token_ids=[32, 33], bad_words=[first])) == {33}
    for fields, words in [
        ({"allowed_token_ids": [32, 33], "bad_words": [first, second]}, "leaves none"),
        ({"allowed_token_ids": [32], "guided_regex": "x"}, "leave no token"),
        ({"allowed_token_ids": []}, "must not be empty"),
        ({"allowed_token_ids": [10**6]}, "outside the model's vocabulary"),
        ({"bad_words": [" "]}, "blank"),
    ]:
        assert words in trained.error(CHAT, ASK | fields)

"""Reasoning and tool calls through the server, from models that recite one reply."""

import json

import pytest
from llama_cpp_sources import published_models
from reciters import gpt_oss, reciter
from serving import Server

# A reciting model needs the penalty to tell the second visit of a token from the first.
RECITE = {
    "model": "",
    "messages": [{"role": "user", "content": "Why?"}],
    "temperature": 0,
    "presence_penalty": 2,
    "max_tokens": 40,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get-time", "parameters": {"type": "object", "properties": {"zone": {"type": "integer"}}}},
    }
]


def reply(server, **fields):
    """Reasoning, content, calls and the finish reason, which must be the same streamed and whole."""
    (choice,) = server.json("/v1/chat/completions", RECITE | fields)["choices"]
    message = choice["message"]
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", [])]
    chunks = [chunk["choices"][0] for chunk in server.events("/v1/chat/completions", RECITE | fields)]
    deltas = [chunk["delta"] for chunk in chunks[1:]]
    assert all(len(delta) == 1 and delta.get("reasoning") != "" for delta in deltas)
    streamed_calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        if "id" in call:
            streamed_calls.append([call["function"]["name"], ""])
        streamed_calls[call["index"]][1] += call["function"]["arguments"]
    texts = [message[kind] or "" for kind in ("reasoning", "content")]
    assert ["".join(delta.get(kind, "") for delta in deltas) for kind in ("reasoning", "content")] == texts
    assert (streamed_calls, chunks[-1]["finish_reason"]) == (calls, choice["finish_reason"])
    return *texts, [(name, json.loads(arguments)) for name, arguments in calls], choice["finish_reason"]


def prompt_of(server, **fields):
    return server.json("/detokenize", server.json("/tokenize", RECITE | fields))["prompt"]


def test_harmony_needs_no_flag(nybble, tmp_path):
    flags = "--served-model-name gpt-oss-20b --enforce-eager --gpu-memory-util=0.88 --block-size 64 -tp=1"
    with Server(nybble, "--model", gpt_oss(tmp_path), *flags.split()) as server:
        assert reply(server) == ("Hmm.", "Yes.Truly.", [], "stop")
        assert reply(server, stop=["."]) == ("Hmm.", "Yes", [], "stop")
        assert reply(server, max_tokens=4) == ("Hmm.", "", [], "length")
        assert reply(server, ignore_eos=True)[1].startswith("Yes.Truly.")
        reasoning, answer, *_ = reply(server, structured_outputs={"json": {"enum": [{"n": 1}]}})
        assert (reasoning, json.loads(answer)) == ("Hmm.", {"n": 1})
        assert "Reasoning: high" in prompt_of(server, reasoning_effort="xhigh")
        thought, message = server.client.responses.create(
            model="", input="Why?", temperature=0, extra_body={"presence_penalty": 2}
        ).output
        assert (thought.content[0].text, message.content[0].text) == ("Hmm.", "Yes.Truly.")

        call = {"id": "1", "type": "function", "function": {"name": "get-time", "arguments": '{"zone":1}'}}
        history = [
            *RECITE["messages"],
            {"role": "assistant", "content": None, "reasoning": "Ask.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": '{"hour": 9}'},
            {"role": "system", "content": "Be brief."},
        ]
        prompt = prompt_of(server, messages=history, tools=TOOLS)
        for words in [
            "analysis<|message|>Ask.<|end|>",
            '<|message|>{"zone":1}<|call|>',
            '<|message|>{"hour": 9}<|end|>',
            "Be brief.",
        ]:
            assert words in prompt


def test_a_harmony_call(nybble, tmp_path):
    script = [
        "assistant",
        "<|channel|>",
        "commentary",
        " to=functions.get-time",
        "<|message|>",
        '{"zone":',
        "1}",
        "<|call|>",
    ]
    template = (published_models() / "templates/openai-gpt-oss-120b.jinja").read_text()
    special = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|call|>"]
    with Server(nybble, reciter(tmp_path, script, template, special)) as server:
        assert reply(server, tools=TOOLS) == ("", "", [("get-time", {"zone": 1})], "tool_calls")
        tools = [{"type": "function", **TOOLS[0]["function"]}]
        with server.client.responses.stream(model="", input="Why?", tools=tools, temperature=0) as stream:
            (call,) = stream.get_final_response().output
        assert (call.name, json.loads(call.arguments)) == ("get-time", {"zone": 1})


@pytest.mark.parametrize(
    ("flags", "call"),
    [
        (
            "--tool-call-parser hermes --reasoning-parser qwen3",
            ["<tool_call>", '{"name": "get-time", ', '"arguments": {"zone": 1}}', "</tool_call>"],
        ),
        (
            "--tool-call-parser qwen3_coder --enable-auto-tool-choice",
            [
                "<tool_call>",
                "\n<function=get-time>\n<parameter=zone>\n1",
                "\n</parameter>\n</function>\n",
                "</tool_call>",
            ],
        ),
        (
            "-tp 2 --mm-encoder-tp-mode data --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --trust-remote-code",
            [
                "<|tool_calls_section_begin|>",
                "<|tool_call_begin|>",
                "functions.get-time:0",
                "<|tool_call_argument_begin|>",
                '{"zone": 1}',
                "<|tool_call_end|>",
                "<|tool_calls_section_end|>",
            ],
        ),
    ],
)
def test_thinking_and_then_a_call(nybble, tmp_path, flags, call):
    script = ["<think>", "Hmm.", "</think>", "Wait.", *call, "<|im_end|>"]
    with Server(
        nybble,
        reciter(tmp_path, script, "{{ messages }}{{ tools }}<think>", ["<|im_middle|>", "<|im_end|>"]),
        *flags.split(),
    ) as server:
        assert reply(server, tools=TOOLS) == ("Hmm.", "Wait.", [("get-time", {"zone": 1})], "tool_calls")
        assert reply(server, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


def test_templates_and_their_variables(nybble, tmp_path):
    model = reciter(tmp_path, ["<think>", "Hmm."], "unused", [])
    flags = [
        "--chat-template",
        "{{ a }} {{ b }} {{ messages[0].role }}",
        "--default-chat-template-kwargs",
        '{"a": 1, "b": 2}',
    ]
    with Server(nybble, model, *flags) as server:
        assert (
            prompt_of(server, chat_template_kwargs={"b": 3}, messages=[{"role": "developer", "content": ""}])
            == "1 3 system"
        )


def test_gemma_4_needs_no_flag(nybble, tmp_path):
    thought = ["<|channel>", "thought", "\n", "Hmm.", "Well.", "<channel|>"]
    call = ["<|tool_call>", "call:get-time{zone:1,city:", '<|"|>', "Bern", '<|"|>', "}", "<tool_call|>"]
    template = (published_models() / "templates/google-gemma-4-31B-it.jinja").read_text()
    script = ["model\n", *thought, *call, "<|tool_response>", "Overrun."]
    special = [token for token in script if "|" in token] + ["<|turn>", "<turn|>", "<tool_response|>"]
    thinking = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    calls = [("get-time", {"zone": 1, "city": "Bern"})]
    with Server(nybble, reciter(tmp_path, script, template, special)) as server:
        assert reply(server, **thinking) == ("Hmm.Well.", "", calls, "tool_calls")
        assert reply(server, **thinking, thinking_token_budget=1) == ("Hmm.", "", calls, "tool_calls")
        assert reply(server, tools=TOOLS) == ("", "", calls, "tool_calls")
        bound = thinking | {"structured_outputs": {"json": {"enum": [{"n": 1}]}}}
        assert reply(server, **bound) == ("Hmm.Well.", "", calls, "tool_calls")
        reasoning, answer, *_ = reply(server, **bound, tool_choice="none")
        assert (reasoning, json.loads(answer)) == ("Hmm.Well.", {"n": 1})

        made = {"id": "1", "type": "function", "function": {"name": "get-time", "arguments": '{"zone":1}'}}
        history = [
            *RECITE["messages"],
            {"role": "assistant", "content": None, "reasoning": "Ask.", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": "1", "content": "9"},
        ]
        assert prompt_of(server, messages=history, **thinking).endswith(
            "<|channel>thought\nAsk.\n<channel|><|tool_call>call:get-time{zone:1}<tool_call|>"
            '<|tool_response>response:get-time{value:<|"|>9<|"|>}<tool_response|>'
        )

"""What the published chat templates render for a tool call is parsed back into that call."""

import json
import subprocess

import pytest
from chat_requests import message
from llama_cpp_sources import published_models
from vocabularies import vocabulary_folder

STOP = {"type": "object", "properties": {"zip": {"type": "string"}, "hours": {"type": "number"}}}
PROPERTIES = {
    "note": {"type": "string"},
    "days": {"type": "integer"},
    "return": {"type": "boolean"},
    "stops": {"type": "array", "items": STOP},
    "tags": {"type": "array", "items": {"type": "string"}},
}
PROPERTIES = {name: schema | {"description": name} for name, schema in PROPERTIES.items()}
FUNCTION = {"name": "plan-trip", "description": "Plans", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {
    "note": ' <b>"Zürich"</b> \\ 😀\n\tnext\n',
    "days": -3,
    "return": True,
    "stops": [{"zip": "8001", "hours": 1.5}, {"zip": "null"}],
    "tags": [],
}


def run(program, job):
    return json.loads(subprocess.run([program], input=json.dumps(job).encode(), capture_output=True, check=True).stdout)


# Kimi and MiniMax borrow a vocabulary, so their tags come spelled out.
@pytest.mark.parametrize(
    ("name", "vocabulary", "start", "end", "count"),
    [
        ("openai-gpt-oss-120b", "o200k", "<|start|>assistant", "<|call|>", 1),
        ("Qwen-Qwen2.5-7B-Instruct", "qwen2", "<|im_start|>assistant\n", "<|im_end|>", 2),
        ("Qwen-Qwen3-0.6B", "qwen2", "<|im_start|>assistant\n", "<|im_end|>", 2),
        ("Qwen3-Coder", "qwen2", "<|im_start|>assistant\n", "<|im_end|>", 2),
        ("Qwen3.5-4B", "qwen35", "<|im_start|>assistant\n", "<|im_end|>", 2),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe", "assistant<|end_header_id|>\n\n", "<|eot_id|>", 1),
        ("meta-llama-Llama-3.2-3B-Instruct", "llama-bpe", "assistant<|end_header_id|>\n\n", "<|eot_id|>", 1),
        ("moonshotai-Kimi-K2", "gpt-2", "assistant<|im_middle|>", "<|im_end|>", 2),
        ("MiniMax-M3", "gpt-2", "]~b]ai\n", "[e~[", 2),
        ("google-gemma-4-31B-it", "gemma-4", "<|turn>model\n", "<|tool_response>", 2),
    ],
)
def test_round_trip(programs, name, vocabulary, start, end, count):
    job = {
        "model": str(vocabulary_folder(vocabulary)),
        "template": (published_models() / f"templates/{name}.jinja").read_text(),
    }
    calls = [{"name": "plan-trip", "arguments": ARGUMENTS}] * count
    turn = message("assistant", "", tool_calls=[{"id": "1", "type": "function", "function": call} for call in calls])
    request = {"messages": [message("user", "Go."), turn], "tools": TOOLS, "add_generation_prompt": False}
    (rendered,) = run(programs / "render_template", job | {"requests": [request]})
    assert "error" not in rendered, rendered["error"]
    prompt, _, reply = "".join(text for text, _ in rendered["spans"]).rpartition(start)
    parsed = run(
        programs / "split_reply", job | {"tools": TOOLS, "prompt": prompt + start, "reply": reply.split(end)[0]}
    )
    assert [call | {"arguments": json.loads(call["arguments"])} for call in parsed["calls"]] == calls
    assert parsed["answer"] == parsed["reasoning"] == ""

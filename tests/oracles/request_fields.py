"""Writes request_fields.json: the fields that vLLM's and SGLang's request classes declare.

    python tests/oracles/request_fields.py FOLDER

The folder holds their unpacked wheels. The sources are parsed and not run, since they need a GPU.
"""

import ast
import json
import sys
from pathlib import Path

VERSIONS = "vllm 0.36.0, sglang 1.0.1"
CLASSES = {
    "/v1/completions": ("vllm/entrypoints/openai/completion/protocol.py", "CompletionRequest"),
    "/v1/chat/completions": ("vllm/entrypoints/openai/chat_completion/protocol.py", "ChatCompletionRequest"),
    "/v1/responses": ("vllm/entrypoints/openai/responses/protocol.py", "ResponsesRequest"),
    "/v1/completions structured_outputs": ("vllm/sampling_params.py", "StructuredOutputsParams"),
    "/generate": ("sglang/srt/managers/io_struct.py", "GenerateReqInput"),
    "/generate sampling_params": ("sglang/srt/sampling/sampling_params.py", "SamplingParams"),
}


def fields(path, name):
    module = ast.parse(Path(sys.argv[1], path).read_text())
    (found,) = (node for node in module.body if getattr(node, "name", None) == name)
    names = (line.target.id for line in found.body if isinstance(line, ast.AnnAssign))
    return " ".join(name for name in names if not name.startswith("_"))


if __name__ == "__main__":
    recorded = {"made_by": VERSIONS} | {place: fields(*source) for place, source in CLASSES.items()}
    Path(__file__).with_suffix(".json").write_text(json.dumps(recorded, indent=1) + "\n")

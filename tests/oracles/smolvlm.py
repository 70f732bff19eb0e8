"""Write smolvlm.json: transformers' greedy answers about some drawings, from SmolVLM in fp32."""

import json
import sys
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "python"))

from media_files import drawing  # noqa: E402

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_TOKENS = 24
# A tile takes a core about a second, so there are few.
CASES = [
    (["circle"], "What is in this picture?", {"do_image_splitting": False}),
    (["shapes"], "Name each shape and its color.", {"size": {"longest_edge": 1024}}),
]


def main() -> None:
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for pictures, question, settings in CASES:
        parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs = processor(text=text, images=[*map(drawing, pictures)], return_tensors="pt", **settings)
        length = inputs.input_ids.shape[1]
        with torch.no_grad():
            tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)[0, length:]
        asked = {"pictures": pictures, "question": question, "settings": settings}
        cases.append(asked | {"prompt_tokens": length, "reply": processor.decode(tokens, skip_special_tokens=True)})
    expected = {"made_by": f"transformers {transformers.__version__}", "model": MODEL, "max_tokens": MAX_TOKENS}
    (HERE / "smolvlm.json").write_text(json.dumps(expected | {"cases": cases}, indent=2) + "\n")


if __name__ == "__main__":
    main()

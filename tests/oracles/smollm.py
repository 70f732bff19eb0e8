"""Write smollm.json: what transformers makes of SmolLM2 in fp32."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France?"
HERE = Path(__file__).resolve().parent


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    # transformers 5 rebuilds this tokenizer without the step that splits digits, which tokenizer.json has.
    as_published = tokenizers.Tokenizer.from_pretrained(MODEL)
    ids = torch.tensor([as_published.encode((HERE.parents[1] / "LICENSE").read_text()).ids])
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    with torch.no_grad():
        perplexity = model(ids, labels=ids).loss.exp().item()
        reply = model.generate(**chat, max_new_tokens=32, do_sample=False)[0, chat.input_ids.shape[1] :]
    expected = {
        "made_by": f"transformers {transformers.__version__}",
        "license_tokens": ids.shape[1],
        "license_perplexity": perplexity,
        "prompt": PROMPT,
        "reply": tokenizer.decode(reply, skip_special_tokens=True),
    }
    (HERE / "smollm.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main()

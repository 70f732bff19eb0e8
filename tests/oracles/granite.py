"""Write granite.json: the perplexity that transformers gives two trained Granite models in fp32."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

MODELS = ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"]
# Written for this test. A model knows a licence by heart, and would recite it even with a faulty layer.
TEXT = """The harbour froze in January, and the ferry stayed at the pier until the ice broke up in the first week of \
March. For nine weeks the island had no post and no fresh milk. The schoolteacher, who had come from the city the \
autumn before, began to keep a diary of the weather, because there was little else to write about. Each morning she \
walked to the end of the breakwater, drilled a hole, and measured the thickness of the ice with a knotted string. On \
the coldest day it was 47 centimetres, enough to carry a loaded sledge, and two of the fishermen crossed to the \
mainland on foot. They came back after dark with flour, lamp oil and a bundle of newspapers that were already a month \
old.

Her pupils turned the measurements into a lesson. They drew the thickness against the sum of the daily temperatures \
below freezing, and found that the points did not lie on a straight line. Thick ice grows more slowly than thin ice, \
since the heat of the water has further to travel before it reaches the air. When they plotted the square of the \
thickness instead, the line was almost perfect. The oldest boy used it to predict that the ferry would sail again on \
the tenth of March. He was wrong by four days, and for the rest of his life he blamed the wind."""


def measure(name: str) -> dict[str, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor([tokenizers.Tokenizer.from_pretrained(name).encode(TEXT).ids])
    with torch.no_grad():
        logits = model(ids, use_cache=False).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:])
    return {"tokens": ids.shape[1], "perplexity": loss.exp().item()}


def main() -> None:
    expected = {
        "made_by": f"transformers {transformers.__version__}",
        "text": TEXT,
        "models": {name: measure(name) for name in MODELS},
    }
    Path(__file__).with_suffix(".json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main()

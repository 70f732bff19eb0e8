"""Continues two texts and answers a question. Usage: python generate.py [MODEL]"""

import sys

from nybble import LLM, SamplingParams

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct", quantization="int8")
greedy = SamplingParams(temperature=0, max_tokens=32)

for result in llm.generate(["Water boils at", "The largest planet is"], greedy):
    print(f"{result.prompt}{result.outputs[0].text}")

(result,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], greedy)
print(result.outputs[0].text)

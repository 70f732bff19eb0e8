"""Streams an answer. Usage: python stream.py QUESTION [--model MODEL] [other flags of the engine]"""

import asyncio

from nybble import AsyncEngineArgs, AsyncLLM, RequestOutputKind, SamplingParams
from nybble.utils.argparse_utils import FlexibleArgumentParser


async def answer(engine: AsyncLLM, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    prompt = engine.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    params = SamplingParams(temperature=0, max_tokens=256, output_kind=RequestOutputKind.DELTA)
    async for output in engine.generate(prompt, params):
        print(output.outputs[0].text, end="", flush=True)
    print()


parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
parser.add_argument("question")
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()
asyncio.run(answer(AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(args)), args.question))

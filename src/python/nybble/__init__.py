"""Low-bit language models behind vLLM's offline API, and their kernels in `nybble.ops`."""

from nybble._native import __version__
from nybble.llm import LLM, TextPrompt, TokensPrompt
from nybble.outputs import CompletionOutput, Logprob, RequestOutput
from nybble.sampling_params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RepetitionDetectionParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

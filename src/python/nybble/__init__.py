"""Low-bit language models behind vLLM's offline API, and their kernels in `nybble.ops`."""

from nybble._native import __version__
from nybble._requests import TextPrompt, TokensPrompt
from nybble.async_llm import AsyncLLM
from nybble.engine_args import AsyncEngineArgs, EngineArgs
from nybble.llm import LLM
from nybble.lora.request import LoRARequest
from nybble.outputs import CompletionOutput, Logprob, RequestOutput
from nybble.pooling import EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
from nybble.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RepetitionDetectionParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

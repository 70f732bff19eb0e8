"""The parameters and results of `LLM.embed` and `LLM.score`, under vLLM's names."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Output = TypeVar("Output")


@dataclass
class PoolingParams:
    dimensions: int | None = None
    """How many values of an embedding are kept."""
    use_activation: bool | None = None
    """Whether an embedding is normalized, or a score goes through a sigmoid. None does as the model's files say."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass


def read_pooled(request_id: str, reply: dict[str, Any]) -> EmbeddingRequestOutput | ScoringRequestOutput:
    """From the server's JSON for one input."""
    (entry,) = reply["data"]
    prompt = entry["prompt_token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    if "score" in entry:
        return ScoringRequestOutput(request_id, ScoringOutput(entry["score"]), *prompt)
    return EmbeddingRequestOutput(request_id, EmbeddingOutput(entry["embedding"]), *prompt)

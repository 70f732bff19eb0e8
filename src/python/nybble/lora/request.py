"""How a call names its adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    """An adapter is read once for each number and path. To have changed files read again, give a new number."""
    lora_path: str | os.PathLike[str]
    """A folder that PEFT saved, or a Hugging Face id."""

"""LoRA adapters, where vLLM has them."""

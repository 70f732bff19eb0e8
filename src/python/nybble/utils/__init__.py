"""Helpers, at the places where vLLM has them."""

from nybble.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]

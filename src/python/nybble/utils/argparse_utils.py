"""The parser that vLLM's scripts give to `EngineArgs.add_cli_args`."""

import argparse
import re
import sys
from collections.abc import Iterable
from typing import Any

_LONG_FLAG = re.compile(r"(--[\w-]+)(\.[^=\s]+)?(=.*)?", re.DOTALL)


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes underscores for the dashes in a flag's name, and JSON by key, as in `--hf-overrides.a.b 2`.

    A flag that the script declares replaces the engine's of the same name.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("conflict_handler", "resolve")
        super().__init__(*args, **kwargs)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        return super().parse_known_args([*map(self._respell, words[:end]), *words[end:]], namespace)

    def _respell(self, word: str) -> str:
        parts = _LONG_FLAG.fullmatch(word)
        if not parts:
            return word
        name, keys, value = parts.groups("")
        known = self._option_string_actions
        if name not in known:
            name = name.replace("_", "-")
        # Each key becomes an option of its own, and the engine merges them as it does for `serve`.
        if keys and name in known and name + keys not in known:
            self.add_argument(name + keys, dest=known[name].dest + keys, default=argparse.SUPPRESS)
        return name + keys + value

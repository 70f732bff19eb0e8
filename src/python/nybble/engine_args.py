"""An engine's options as an object, and as the flags of a script. The engine's own parser checks their values."""

import argparse
from types import SimpleNamespace
from typing import Any, Self, TypeVar

from nybble import _native

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)

_BY_ARITY: dict[str, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "one": {"metavar": "VALUE"},
    "optional": {"nargs": "?", "const": True, "metavar": "VALUE"},
    "several": {"nargs": "+", "metavar": "VALUE"},
}


class EngineArgs(SimpleNamespace):
    """The keyword arguments of `LLM`, as attributes."""

    def __init__(self, model: str | None = None, **options: Any) -> None:
        super().__init__(model=model, **options)

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        """Adds the flags of `nybble serve` but those for HTTP. Those that only tune vLLM stay out of the help."""
        group = parser.add_argument_group("Engine")
        for names, arity, description in _native.engine_flags():
            free = [name for name in names if name not in parser._option_string_actions]
            if names[0] not in free:
                continue
            settings: dict[str, Any] = _BY_ARITY[arity] | {"help": description.replace("%", "%%")}
            if not description:
                settings.update(help=argparse.SUPPRESS, default=argparse.SUPPRESS)
            if names[0] == "--seed":
                settings.update(type=int, default=0)
            group.add_argument(*free, **settings)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Leaves out the script's own arguments."""
        ours = {names[0][2:].replace("-", "_") for names, _, _ in _native.engine_flags()}
        return cls(**{name: value for name, value in vars(args).items() if name.partition(".")[0] in ours})


class AsyncEngineArgs(EngineArgs):
    """The same, for `AsyncLLM`."""

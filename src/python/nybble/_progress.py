"""The progress bar of `LLM`."""

import os
import sys
import time
from collections.abc import Callable
from typing import Protocol

_BAR_WIDTH = 20
_REDRAW_SECONDS = 0.1


class Bar(Protocol):
    """The part of tqdm's interface that is used."""

    def update(self, n: int, /) -> object: ...
    def set_postfix_str(self, s: str, /, refresh: bool) -> object: ...
    def close(self) -> object: ...


UseTqdm = bool | Callable[..., Bar]


class _TerminalBar:
    """Stands in for tqdm, which the package does not depend on."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._postfix = total, 0, ""
        self._start = self._next_draw = time.monotonic()

    def update(self, n: int, /) -> None:
        self._done += n
        if time.monotonic() >= self._next_draw:
            self._draw("")

    def set_postfix_str(self, s: str, /, refresh: bool) -> None:
        self._postfix = f", {s}"

    def close(self) -> None:
        self._draw("\n")

    def _draw(self, end: str) -> None:
        now = time.monotonic()
        self._next_draw = now + _REDRAW_SECONDS
        bar = "#" * (_BAR_WIDTH * self._done // self._total)
        line = f"Prompts [{bar:.<{_BAR_WIDTH}}] {self._done}/{self._total}, {now - self._start:.0f} s{self._postfix}"
        try:
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        except OSError:  # as in an IDE's console
            columns = 80
        print(f"\r{line[: columns - 1]}\x1b[K", end=end, file=sys.stderr, flush=True)


def open_bar(use_tqdm: UseTqdm, total: int) -> Bar | None:
    if callable(use_tqdm):
        return use_tqdm(total=total, desc="Prompts")
    return _TerminalBar(total) if use_tqdm and total > 0 and sys.stderr is not None and sys.stderr.isatty() else None

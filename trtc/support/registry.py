"""Tables of functions by operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F")


class ByOperator(dict[str, F]):
    def register(self, *ops: str) -> Callable[[F], F]:
        """Enter the decorated function under `ops`. Each argument may hold several names, split by spaces."""

        def enter(function: F) -> F:
            self.update(dict.fromkeys(" ".join(ops).split(), function))
            return function

        return enter

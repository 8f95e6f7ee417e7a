"""How long work tells its caller where it is."""

from collections.abc import Callable
from typing import TypeAlias

# Called with what is being done, and the share of it that is done if that is known.
Progress: TypeAlias = Callable[[str, float | None], None]


def silent(step: str, done: float | None) -> None:
    pass

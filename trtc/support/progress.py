"""How long work tells its caller where it is."""

from __future__ import annotations

from typing import Callable, Optional

# Called with what is being done, and the share of it that is done if that is known.
Progress = Callable[[str, Optional[float]], None]


def silent(step: str, done: float | None) -> None:
    pass

"""How much verification showed."""

from __future__ import annotations

import enum

from trtc.errors import UsageError, suggest


class Level(enum.IntEnum):
    """From the weakest to the strongest. The manifest and `--require` spell them in lower case."""

    UNVERIFIED = 0
    PARTIAL = 1  # what was compared agrees, and a shape, an output or a user's rule went unchecked
    WITH_ALLOWANCE = 2  # as PIECEWISE, but for elements that lie on a rounding tie
    PIECEWISE = 3  # every piece agrees, and the model magnifies their rounding
    END_TO_END = 4

    @classmethod
    def named(cls, name: str) -> Level:
        by_name = {str(each): each for each in cls}
        if name not in by_name:
            raise UsageError(f'--require: there is no level "{name}"' + suggest(name, by_name))
        return by_name[name]

    def __str__(self) -> str:
        return self.name.lower()

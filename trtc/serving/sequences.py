"""A session for each of the sequences that Triton's clients have open."""

from __future__ import annotations

import time

from trtc.errors import UsageError
from trtc.runtime import Model
from trtc.runtime.session import Session
from trtc.support.arrays import Feed

MOST_OPEN = 16  # further sequences wait for one to end
IDLE_SECONDS = 60


class Sequences:
    """Triton drops a sequence after `idle` seconds without telling its model, so they are timed here too."""

    def __init__(self, model: Model, idle: float) -> None:
        assert model.manifest.state
        self._model, self._idle = model, idle
        self._state = {each.input for each in model.manifest.state.pairs}
        self._open: dict[object, tuple[Session, float]] = {}  # with the time of the latest request
        self._spare: list[Session] = []  # whose buffers, and the CUDA graphs that hold them, serve again

    def run(self, sequence: object, starts: bool, ends: bool, feed: Feed) -> Feed:
        """The first request may bring the state to begin with."""
        if starts:
            expired = time.monotonic() - 2 * self._idle  # a request may wait in the queue after Triton has seen it
            for other in [key for key, (_, used) in self._open.items() if used < expired or key == sequence]:
                self._spare.append(self._open.pop(other)[0])
            session = self._spare.pop() if self._spare else self._model.session()
            session.reset({name: array for name, array in feed.items() if name in self._state})
            feed = {name: array for name, array in feed.items() if name not in self._state}
        elif sequence in self._open:
            session, _ = self._open.pop(sequence)
        else:
            raise UsageError(f"sequence {sequence} has no state here; start it again")
        try:
            return session.run(feed)
        finally:
            if ends:
                self._spare.append(session)
            else:
                self._open[sequence] = session, time.monotonic()

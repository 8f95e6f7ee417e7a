"""A reference that runs in a fork of this process, so that a crash or an endless loop in it is only an error.

A fork starts in milliseconds and already holds the model, unlike the fresh interpreter that CUDA needs.
It is safe on Linux only, so elsewhere the reference runs in this process.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol

from trtc.errors import one_line
from trtc.runtime.host import RunError
from trtc.support.arrays import Array
from trtc.support.signals import FROM_ELSEWHERE, FROM_TERMINAL
from trtc.support.worker import end_with_parent, exit_cause


class Runnable(Protocol):
    runtime: str

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]: ...


class TookTooLong(RunError):
    """Other inputs are not worth trying."""


def guarded(load: Callable[[], Runnable], seconds: float | None = None) -> Runnable:
    """`load()`, with each run limited to `seconds`."""
    return _Forked(load, seconds) if sys.platform == "linux" else load()


class _Forked:
    def __init__(self, load: Callable[[], Runnable], seconds: float | None) -> None:
        with contextlib.suppress(ImportError):  # on a device without it, ONNX's own evaluator serves
            import onnxruntime  # noqa: F401  (once here, and not in each child)

        self._load, self._seconds = load, seconds
        self._start()

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        if not self._end.alive:
            self._start()
        with contextlib.suppress(OSError):  # a dead child is reported below
            self._pipe.send(dict(feed))
        if not self._pipe.poll(self._seconds):
            self._end()
            raise TookTooLong(f"{self.runtime} did not finish in {self._seconds:g} s")
        results: dict[str, Array] = self._receive()
        return results

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        # Interruptions wait, so that the child never unwinds our stack, and we never lose sight of the child.
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, FROM_TERMINAL + FROM_ELSEWHERE)
        try:
            if (child := _fork()) == 0:
                try:
                    _serve(self._load, theirs)
                finally:
                    os._exit(0)
            self._end = weakref.finalize(self, _reap, child, os.getpid())
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
        self.runtime: str = self._receive()

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise RunError(f"onnxruntime crashed ({exit_cause(self._end() or 0)})") from None
        if isinstance(answer, RunError):
            raise answer
        return answer


def _fork() -> int:
    """The child never collects our garbage: a session in it would wait forever for threads that only we have."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about other threads, whose locks the child avoids
            if (child := os.fork()) == 0:
                gc.freeze()
            return child
    finally:
        if was_collecting:
            gc.enable()


def _serve(load: Callable[[], Runnable], pipe: Connection) -> None:
    import faulthandler

    end_with_parent()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        reference = load()
    except Exception as error:
        pipe.send(RunError(one_line(error)))
        return
    pipe.send(reference.runtime)
    while True:
        try:
            pipe.send(reference.run(pipe.recv()))
        except RunError as error:
            pipe.send(error)


def _reap(child: int, parent: int) -> int:
    if os.getpid() != parent:
        return 0
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return 0

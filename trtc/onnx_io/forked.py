"""A reference that runs in a fork of this process, so that a crash or an endless loop in it is only an error.

A fork is safe on Linux only, so elsewhere the reference runs in this process.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from trtc.errors import RunError, one_line
from trtc.runtime.host import ONNXRUNTIME, free_memory_after_runs
from trtc.support.arrays import Array, Feed
from trtc.support.worker import CrashError, Worker


class Runnable(Protocol):
    runtime: str

    def run(self, feed: Mapping[str, Array]) -> Feed: ...


def guarded(load: Callable[[], Runnable], seconds: float | None = None) -> Runnable:
    """`load()`, with each run limited to `seconds`."""
    return _Guarded(load, seconds) if sys.platform == "linux" else load()


class _Guarded:
    def __init__(self, load: Callable[[], Runnable], seconds: float | None) -> None:
        with contextlib.suppress(ImportError):  # on a device without it, ONNX's own evaluator serves
            import onnxruntime  # noqa: F401  (once here, and not in each child)

        self._worker, self._seconds, self.runtime = Worker(inherited=functools.cache(load)), seconds, ONNXRUNTIME
        self.runtime = self._call(None)

    def run(self, feed: Mapping[str, Array]) -> Feed:
        if not self._worker.is_running:
            self._call(None)  # loading has no time limit
        results: Feed = self._call(dict(feed), self._seconds)
        return results

    def _call(self, feed: Feed | None, seconds: float | None = None) -> Any:
        try:
            return self._worker.call(_in_child, feed, what=self.runtime, timeout=seconds)
        except CrashError as error:
            raise RunError(str(error)) from None


def _in_child(load: Callable[[], Runnable], feed: Feed | None) -> Feed | str:
    """The outputs, or without a feed the name of the runtime."""
    try:
        if feed is not None:
            return load().run(feed)
        with contextlib.suppress(Exception):  # onnxruntime is absent, or the caller has registered an arena
            free_memory_after_runs()
        return load().runtime
    except RunError:
        raise
    except Exception as error:
        raise RunError(one_line(error)) from None

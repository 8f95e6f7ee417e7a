"""Call a function in a child process, so that a crash in native code becomes an error and not the end of ours.

The child is a plain interpreter: with multiprocessing, every user's script would need a `__main__` guard.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import IO, Any, TypeVar

from trtc.errors import TrtcError, trying_to
from trtc.support.progress import Progress
from trtc.support.signals import FROM_TERMINAL

T = TypeVar("T")

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from trtc.support.worker import _serve; _serve()"
_PR_SET_PDEATHSIG = 1


class CrashError(TrtcError):
    """The child process died before it answered."""


class TimedOutError(TrtcError):
    """The child process took too long, and was ended."""


def isolated(
    function: Callable[..., T],
    *args: object,
    what: str,
    progress: Progress | None = None,
    timeout: float | None = None,
) -> T:
    """`function(*args)` in a process of its own. See `Worker.call`."""
    with contextlib.closing(Worker()) as worker:
        return worker.call(function, *args, what=what, progress=progress, timeout=timeout)


class Worker:
    """A child process that serves one thread's calls, and is replaced when it dies."""

    def __init__(self) -> None:
        self._child: _Child | None = None

    def call(
        self,
        function: Callable[..., T],
        *args: object,
        what: str,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> T:
        """Return what `function(*args)` returns in the child, or raise what it raises.

        The function must be importable, and its arguments and result picklable. With `progress`, it also gets a
        keyword of that name whose calls are repeated here. `what` is the subject of the message about a crash.
        """
        request = pickle.dumps((function, args, progress is not None), pickle.HIGHEST_PROTOCOL)
        self._child = self._child or _Child()
        try:
            kind, payload = self._child.exchange(request, what, progress, timeout)
        except BaseException:
            self.close()
            raise
        if kind == "raised":
            error, trace = payload
            raise error from (None if isinstance(error, TrtcError) else RuntimeError(f"in a child process:\n{trace}"))
        result: T = payload
        return result

    def close(self) -> None:
        if self._child:
            self._child.end()
            self._child = None


class _Child:
    def __init__(self) -> None:
        with trying_to("write a temporary file"):
            self.stderr = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.stderr,
        )

    def exchange(self, request: bytes, what: str, progress: Progress | None, timeout: float | None) -> tuple[str, Any]:
        assert self.process.stdin and self.process.stdout
        earlier_output = os.fstat(self.stderr.fileno()).st_size
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.process.kill()

        timer = threading.Timer(timeout or 0, expire)
        if timeout is not None:
            timer.start()
        try:
            with contextlib.suppress(OSError):  # A dead child is reported below.
                _send(self.process.stdin, request)
            while message := _receive(self.process.stdout):
                kind, payload = message
                if kind != "progress":
                    return kind, payload
                if progress:
                    progress(*payload)
        finally:
            timer.cancel()
        if expired.is_set():
            raise TimedOutError(f"{what} did not finish in {timeout:g} s")
        cause = exit_cause(self.process.wait())
        self.stderr.seek(earlier_output)
        last_words = self.stderr.read().decode(errors="replace").strip().splitlines()[-1:]
        raise CrashError(": ".join([f"{what} crashed ({cause})", *map(str.strip, last_words)]))

    def end(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self.process, self.stderr:
            pass


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    """The next message, or None when the other end has gone."""
    try:
        return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None


def exit_cause(status: int) -> str:
    return (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"


def end_with_parent() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the handler of the command line
    for each in FROM_TERMINAL:
        signal.signal(each, signal.SIG_IGN)  # The parent hears it too, and ends us.
    if sys.platform == "linux":  # This works while native code holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _serve() -> None:
    """The child's main function."""
    end_with_parent()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not end up among the replies.
    requests: SimpleQueue[bytes] = SimpleQueue()
    sending = threading.Lock()

    def listen() -> None:
        while request := _receive(sys.stdin.buffer):
            requests.put(request)
        os._exit(1)

    def reply(kind: str, payload: object) -> None:
        with sending:
            _send(replies, (kind, payload))

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            function, args, wants_progress = pickle.loads(requests.get())
            keywords = {"progress": lambda *news: reply("progress", news)} if wants_progress else {}
            reply("returned", function(*args, **keywords))
        except Exception as error:
            reply("raised", (_portable(error), traceback.format_exc()))


def _portable(error: Exception) -> Exception:
    """The error itself if it survives pickling, which those of extension modules often do not."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return (TrtcError if isinstance(error, TrtcError) else RuntimeError)(str(error))
    return error

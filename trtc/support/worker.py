"""Call a function in a child process, so that a crash in native code becomes an error and not the end of ours.

The child is a fresh interpreter, as CUDA needs, or a fork, which starts in milliseconds and already holds our data.
With multiprocessing, every user's script would need a `__main__` guard.
"""

from __future__ import annotations

import abc
import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import IO, Any, TypeVar

from trtc.errors import RunError, TrtcError, trying_to
from trtc.support.progress import Progress
from trtc.support.signals import FROM_ELSEWHERE, FROM_TERMINAL

T = TypeVar("T")

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from trtc.support.worker import _main; _main()"
_PR_SET_PDEATHSIG = 1


class CrashError(TrtcError):
    """The child process died before it answered."""


class TimedOutError(RunError):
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
    """A child process that serves one thread's calls, and is replaced when it dies.

    With `inherited` it is a fork, which is safe on Linux only, and every function gets that object as its first
    argument. The object is never pickled, and keeps its state from call to call.
    """

    def __init__(self, inherited: object = None) -> None:
        self._inherited = inherited
        self._child: _Child | None = None

    @property
    def is_running(self) -> bool:
        return self._child is not None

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
        self._child = self._child or (_Interpreter() if self._inherited is None else _Fork(self._inherited))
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


class _Child(abc.ABC):
    requests: IO[bytes]
    replies: IO[bytes]

    @abc.abstractmethod
    def kill(self) -> None: ...

    @abc.abstractmethod
    def end(self) -> int:
        """Kill it, release what it holds, and return its exit status. A second call is harmless."""

    def last_words(self) -> list[str]:
        """The last line that it printed during this call, if that is kept."""
        return []

    def exchange(self, request: bytes, what: str, progress: Progress | None, timeout: float | None) -> tuple[str, Any]:
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.kill()

        timer = threading.Timer(timeout or 0, expire)
        try:
            if timeout is not None:
                timer.start()
            with contextlib.suppress(OSError):  # A dead child is reported below.
                pickle.dump(request, self.requests, pickle.HIGHEST_PROTOCOL)
                self.requests.flush()
            while (message := _receive(self.replies)) and message[0] == "progress":
                if progress:
                    progress(*message[1])
        finally:
            timer.cancel()
        if timeout is not None:
            timer.join()  # or it might kill the child during the next call
        if expired.is_set():
            raise TimedOutError(f"{what} did not finish in {timeout:g} s")
        if message:
            return message[0], message[1]
        last_words, status = self.last_words(), self.end()
        cause = (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"
        raise CrashError(": ".join([f"{what} crashed ({cause})", *last_words]))


class _Interpreter(_Child):
    def __init__(self) -> None:
        with trying_to("write a temporary file"):
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        command = [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr)
        assert self._process.stdin and self._process.stdout
        self.requests, self.replies = self._process.stdin, self._process.stdout

    def exchange(self, request: bytes, what: str, progress: Progress | None, timeout: float | None) -> tuple[str, Any]:
        self._earlier_output = os.fstat(self._stderr.fileno()).st_size
        return super().exchange(request, what, progress, timeout)

    def last_words(self) -> list[str]:
        self._process.wait()
        self._stderr.seek(self._earlier_output)
        return [line.strip() for line in self._stderr.read().decode(errors="replace").strip().splitlines()[-1:]]

    def kill(self) -> None:
        self._process.kill()

    def end(self) -> int:
        self.kill()
        with contextlib.suppress(OSError), self._process, contextlib.closing(self._stderr):
            pass
        return self._process.wait()


class _Fork(_Child):
    """It also ends when it is collected."""

    def __init__(self, inherited: object) -> None:
        # Interruptions wait, so that the child never unwinds our stack, and we never lose sight of the child.
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, FROM_TERMINAL + FROM_ELSEWHERE)
        try:
            (requests, self.requests), (self.replies, replies) = _pipe(), _pipe()
            with requests, replies:
                if (pid := _fork()) == 0:
                    try:
                        _end_with_parent()
                        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
                        faulthandler.disable()
                        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                        _serve(lambda: _receive(requests), replies, inherited)
                    finally:
                        os._exit(0)
            self._pid, self._reap = pid, weakref.finalize(self, _reap, pid, os.getpid(), self.requests, self.replies)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def end(self) -> int:
        return self._reap() or 0


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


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


def _reap(child: int, parent: int, requests: IO[bytes], replies: IO[bytes]) -> int:
    status = 0
    if os.getpid() == parent:
        with contextlib.suppress(OSError), requests, replies:
            os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status


def _receive(pipe: IO[bytes]) -> Any:
    """The next message, or None when the other end has gone."""
    try:
        return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None


def _end_with_parent() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the handler of the command line
    for each in FROM_TERMINAL:
        signal.signal(each, signal.SIG_IGN)  # The parent hears it too, and ends us.
    if sys.platform == "linux":  # This works while native code holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _main() -> None:
    """Where a fresh interpreter starts."""
    _end_with_parent()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not end up among the replies.
    requests: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        while request := _receive(sys.stdin.buffer):
            requests.put(request)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    _serve(requests.get, replies)


def _serve(next_request: Callable[[], bytes | None], replies: IO[bytes], *inherited: object) -> None:
    sending = threading.Lock()

    def reply(kind: str, payload: object) -> None:
        with sending:
            replies.write(pickle.dumps((kind, payload), pickle.HIGHEST_PROTOCOL))
            replies.flush()

    while request := next_request():
        try:
            function, args, wants_progress = pickle.loads(request)
            del request  # it is a second copy of the arguments
            keywords = {"progress": lambda *news: reply("progress", news)} if wants_progress else {}
            reply("returned", function(*inherited, *args, **keywords))
        except Exception as error:
            reply("raised", (_portable(error), traceback.format_exc()))


def _portable(error: Exception) -> Exception:
    """The error itself if it survives pickling, which those of extension modules often do not."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return (TrtcError if isinstance(error, TrtcError) else RuntimeError)(str(error))
    return error

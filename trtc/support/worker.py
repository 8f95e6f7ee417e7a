"""Call a function in a child process, so that a crash in native code becomes an error and not the end of ours.

The child is a fresh interpreter, as CUDA needs, or a fork, which starts in milliseconds and already holds our data.
With multiprocessing, every user's script would need a `__main__` guard.
"""

from __future__ import annotations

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
from typing import IO, Any, NamedTuple, TypeVar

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
    function: Callable[..., T], *args: object, what: str, progress: Progress | None = None, timeout: float | None = None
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
        self._child: subprocess.Popen[bytes] | _Fork | None = None
        self._stderr: IO[bytes] | None = None  # a fork has none, so that it starts on a full disk too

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
        request = _pack((function, args, progress is not None))
        self._child = self._child or (self._interpreter() if self._inherited is None else _Fork(self._inherited))
        try:
            kind, payload = self._exchange(self._child, request, what, progress, timeout)
        except BaseException:
            self.close()
            raise
        if kind == "raised":
            error, trace = payload
            raise error from (None if isinstance(error, TrtcError) else RuntimeError(f"in a child process:\n{trace}"))
        result: T = payload
        return result

    def close(self) -> None:
        if child := self._child:
            child.kill()
            self._child = None
            child.wait()
            for stream in filter(None, (child.stdin, child.stdout, self._stderr)):
                with contextlib.suppress(OSError):
                    stream.close()

    def _interpreter(self) -> subprocess.Popen[bytes]:
        with trying_to("write a temporary file"):
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        command = [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr)

    def _exchange(
        self,
        child: subprocess.Popen[bytes] | _Fork,
        request: _Packed,
        what: str,
        progress: Progress | None,
        timeout: float | None,
    ) -> tuple[str, Any]:
        assert child.stdin and child.stdout
        earlier_output, expired = os.fstat(self._stderr.fileno()).st_size if self._stderr else 0, threading.Event()

        def expire() -> None:
            expired.set()
            child.kill()

        timer = threading.Timer(timeout or 0, expire)
        try:
            if timeout is not None:
                timer.start()
            with contextlib.suppress(OSError):  # A dead child is reported below.
                _send(request, child.stdin)
            while (reply := _receive(child.stdout)) and (message := _unpack(reply))[0] == "progress":
                if progress:
                    progress(*message[1])
        finally:
            timer.cancel()
        if timeout is not None:
            timer.join()  # or it might kill the child during the next call
        if expired.is_set():
            raise TimedOutError(f"{what} did not finish in {timeout:g} s")
        if reply:
            return message[0], message[1]
        status, last_words = child.wait(), []
        cause = (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"
        if self._stderr:
            self._stderr.seek(earlier_output)
            last_words = self._stderr.read().decode(errors="replace").strip().splitlines()[-1:]
        raise CrashError(": ".join([f"{what} crashed ({cause})", *map(str.strip, last_words)]))


class _Fork:
    """As much of a Popen as a Worker uses. It also ends when it is collected."""

    def __init__(self, inherited: object) -> None:
        # Interruptions wait, so that the child never unwinds our stack, and we never lose sight of the child.
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, FROM_TERMINAL + FROM_ELSEWHERE)
        try:
            (requests, self.stdin), (self.stdout, replies) = _pipe(), _pipe()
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
            self._pid, self._reap = pid, weakref.finalize(self, _reap, pid, os.getpid(), self.stdin, self.stdout)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    def kill(self) -> None:
        if self._reap.alive:  # once it is reaped, its pid may be another's
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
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


class _Packed(NamedTuple):
    """A pickle with its arrays apart, so that neither end makes a copy of them."""

    head: bytes
    buffers: list[pickle.PickleBuffer]


def _pack(message: object) -> _Packed:
    buffers: list[pickle.PickleBuffer] = []
    return _Packed(pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append), buffers)


def _unpack(packed: _Packed) -> Any:
    return pickle.loads(packed.head, buffers=packed.buffers)


def _send(packed: _Packed, pipe: IO[bytes]) -> None:
    pickle.dump(tuple(packed), pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> _Packed | None:
    """The next message, or None when the other end has gone."""
    try:
        return _Packed(*pickle.load(pipe))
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
    requests: SimpleQueue[_Packed] = SimpleQueue()

    def listen() -> None:
        while request := _receive(sys.stdin.buffer):
            requests.put(request)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    _serve(requests.get, replies)


def _serve(next_request: Callable[[], _Packed | None], replies: IO[bytes], *inherited: object) -> None:
    sending = threading.Lock()

    def reply(kind: str, payload: object) -> None:
        with sending:
            _send(_pack((kind, payload)), replies)

    def answer(request: _Packed) -> None:
        try:
            function, args, wants_progress = _unpack(request)
            keywords = {"progress": lambda *news: reply("progress", news)} if wants_progress else {}
            reply("returned", function(*inherited, *args, **keywords))
        except Exception as error:
            reply("raised", (_portable(error), traceback.format_exc()))

    while request := next_request():
        answer(request)
        del request  # or its arrays would stay until the next one has come


def _portable(error: Exception) -> Exception:
    """The error itself if it survives pickling, which those of extension modules often do not."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return (TrtcError if isinstance(error, TrtcError) else RuntimeError)(str(error))
    return error

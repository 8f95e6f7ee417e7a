"""Making Ctrl-C dependable. Python drops one that comes in a finalizer, and libraries swallow or disguise others."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable

from trtc.cli import interrupted
from trtc.support.signals import FROM_ELSEWHERE, FROM_TERMINAL

_SECONDS_TO_REPEAT = 0.1


def interruptibly(main: Callable[[], int]) -> int:
    """The status of `main`. A signal to stop is raised in it as Ctrl-C until it ends, but never in its cleaning up."""
    if sys.platform == "win32":
        return main()
    was_heard = False

    def interrupt(*_: object) -> None:
        nonlocal was_heard
        was_heard = True
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_TO_REPEAT)
        if not _is_unwinding(sys.exc_info()[1]):
            raise KeyboardInterrupt

    # A job in the background, or under nohup, inherits SIG_IGN.
    signals = [each for each in FROM_TERMINAL if signal.getsignal(each) != signal.SIG_IGN] + FROM_ELSEWHERE
    sys.unraisablehook = lambda lost: None if was_heard else sys.__unraisablehook__(lost)
    try:
        for each in signals:
            signal.signal(each, interrupt)
        return main()
    except BaseException:
        if not was_heard:
            raise
        return interrupted()
    finally:
        for each in signals:
            signal.signal(each, signal.SIG_IGN)


def _is_unwinding(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_unwinding(error.__context__))

"""The signals on which the command line cleans up and stops."""

from __future__ import annotations

import signal


def _existing(*names: str) -> list[signal.Signals]:
    return [signal.Signals[name] for name in names if hasattr(signal, name)]


FROM_TERMINAL = _existing("SIGINT", "SIGHUP", "SIGQUIT")  # these reach the child processes too
FROM_ELSEWHERE = _existing("SIGTERM", "SIGALRM")

"""Every failure that trtc reports on purpose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TrtcError(Exception):
    """The model cannot be compiled, built or run. The text names the thing, the cause and the way out."""

    exit_status = 1


class UsageError(TrtcError):
    """Bad usage, or input that cannot be read."""

    exit_status = 2


class RunError(TrtcError):
    """The model cannot be loaded, or fails on these inputs."""


class VerificationError(TrtcError):
    """The compiled model's outputs differ from the original's."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or all of them if they are few."""
    import difflib

    names = list(known)
    by_lower = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(wrong.lower(), by_lower, n=1):
        return f'; did you mean "{by_lower[close[0]]}"?'
    return "; choose from " + ", ".join(f'"{name}"' for name in names) if 0 < len(names) <= 20 else ""


def listed(entries: Iterable[str], most: int = 8) -> str:
    """The first few, and how many more there are."""
    every = list(entries)
    return ", ".join(every[:most]) + f" and {len(every) - most} more" * (len(every) > most)


def one_line(error: BaseException) -> str:
    """Another library's message, made to fit in one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Report a failure of the file system as "cannot read model.onnx: permission denied"."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot {action}: {(error.strerror or one_line(error)).lower()}") from None

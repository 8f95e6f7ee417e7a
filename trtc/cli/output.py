"""Writing to the terminal. Text from a model is never read as markup, and a pipe gets plain lines."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from trtc.standalone import HAS_COMPILER
from trtc.support.progress import Progress, silent

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_LABEL_WIDTH = 10


def say(text: str = "", file: TextIO | None = None) -> None:
    print(_CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text), file=file)


def section(label: str, lines: Iterable[str]) -> None:
    """Lines beside a label. Nothing, if there are none."""
    for line in (part for text in lines for part in text.split("\n")):
        say(f"{label:<{_LABEL_WIDTH}}{line}")
        label = ""


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


@contextmanager
def progress() -> Iterator[Progress]:
    """A bar that is shown on a terminal only, and is gone afterwards."""
    if not sys.stderr.isatty():
        yield silent
        return
    if not HAS_COMPILER:  # nor rich
        announce = functools.lru_cache(maxsize=1)(lambda step: say(step, sys.stderr))
        yield lambda step, done: announce(step)
        return
    from rich import console, progress as bars

    parts = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*parts, console=console.Console(stderr=True), transient=True) as bar:
        busy, measured = bar.add_task("starting", total=None), bar.add_task("", total=1, visible=False)

        def report(step: str, done: float | None) -> None:
            bar.update(busy, description=step, visible=done is None)
            bar.update(measured, description=step, completed=done, visible=done is not None)

        yield report

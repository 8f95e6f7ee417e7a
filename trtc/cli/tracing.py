"""The flags that show a rule's author what the pipeline does."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from trtc.cli.flags import add_repeatable
from trtc.cli.output import columns, say

if TYPE_CHECKING:
    from trtc.rewrite.trace import Trace


def add_trace_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("debugging rules", "These write to standard error, or to the folder named.")
    add_repeatable(group, "--print-after", "RULE", "show each change by RULE, or by `all`")
    group.add_argument("--dump-dir", metavar="FOLDER", help="write the graph as text after each phase")
    group.add_argument("--stats", action="store_true", help="show each rule's tries, firings and time")


@contextmanager
def tracing(args: argparse.Namespace) -> Iterator[Trace | None]:
    if not (args.print_after or args.dump_dir or args.stats):
        yield None
        return
    from trtc.errors import suggest
    from trtc.rewrite.trace import Trace

    trace = Trace(args.print_after, _note, args.dump_dir)
    try:
        yield trace
    finally:
        for name in args.print_after:
            if name != "all" and not trace.fired[name]:
                _note(f"// {name} never fired" + ("" if name in trace.tried else suggest(name, trace.fired)))
        if args.stats:
            _note(_statistics(trace))


def _note(text: str) -> None:
    say(text, sys.stderr)


def _statistics(trace: Trace) -> str:
    names = sorted({*trace.fired, *trace.tried}, key=lambda name: (-trace.seconds[name], name))
    rows = [
        (
            name,
            str(trace.fired[name]),
            *((str(trace.tried[name]), f"{trace.seconds[name] * 1e3:.1f}") if trace.tried[name] else ("", "")),
        )
        for name in names
    ]
    return "\n".join(columns([("rule or pass", "fired", "tried", "ms"), *rows]))

"""What the commands that judge case folders share: their flags, and their report."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from trtc.cli.output import say
from trtc.errors import TrtcError, UsageError, trying_to

if TYPE_CHECKING:
    from trtc.bench.harness import Verdict

_WAYS = {
    "direct": "compiled, then the direct backend",
    "parser": "compiled, then NVIDIA's parser",
    "stock": "the unmodified model through NVIDIA's parser",
    "onnx": "compiled, and run in onnxruntime; needs no TensorRT",
}
_MAX_DETAIL = 240  # characters on the terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, help="to build, the installed TensorRT must belong to it")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose name has a match")
    ways = "; ".join(f"{name}: {meaning}" for name, meaning in _WAYS.items())
    parser.add_argument(
        "--way", action="append", choices=_WAYS, help=f"may be repeated (default: all but onnx). {ways}"
    )
    parser.add_argument("--quick", action="store_true", help="build as `trtc build --quick` does")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes side by side")
    parser.add_argument("--timeout", type=float, default=900, metavar="SECONDS", help="for one case, one way")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="for the whole run; the rest is left out")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write each verdict here as it comes, one a line")
    parser.add_argument("--verbose", action="store_true", help="show the cases that pass, too")


def score(cases: Sequence[Path], args: argparse.Namespace) -> int:
    """Judge the cases and report. The status is 1 if any compiled case fails."""
    import attrs

    from trtc.bench.harness import PASSED, Trial, judge_all

    ways, cases = list(dict.fromkeys(args.way or ("direct", "parser", "stock"))), chosen(cases, args.only)
    say(_setting(args.target, ways))
    random.Random(0).shuffle(cases)  # so that a run that is cut short is a fair sample
    trials = [Trial(case.resolve(), way, args.target, quick=args.quick) for way in ways for case in cases]
    counts: dict[str, Counter[str]] = {way: Counter() for way in ways}
    width = max(len(case.name) for case in cases)
    with _log(args.json) as log:
        for verdict in judge_all(trials, max(args.jobs, 1), args.timeout, args.time_limit):
            counts[verdict.way][verdict.status] += 1
            print(json.dumps({"target": args.target, **attrs.asdict(verdict)}), file=log, flush=True)
            if args.verbose or (verdict.status not in PASSED and verdict.way != "stock"):
                say(_line(verdict, width))
    for way, found in counts.items():
        passed, judged = sum(found[status] for status in PASSED), found.total()
        parts = [f"{count} {status}" for status, count in found.most_common()]
        parts += [f"{len(cases) - judged} not reached"] * (judged < len(cases))
        say(f"{way}: {passed} of {judged} pass ({passed / max(judged, 1):.1%}): {', '.join(parts)}")
    return int(any(found.keys() - set(PASSED) for way, found in counts.items() if way != "stock"))


def chosen(cases: Sequence[Path], pattern: str) -> list[Path]:
    try:
        found = [case for case in cases if re.search(pattern, case.name)]
    except re.error as error:
        raise UsageError(f'--only: "{pattern}" is not a regular expression: {error}') from None
    if not found:
        raise UsageError(f'--only: no case matches "{pattern}"')
    return found


def _setting(target_name: str, ways: Sequence[str]) -> str:
    from trtc.backend.tensorrt.api import why_cannot_build
    from trtc.runtime.tensorrt import has_gpu, release_for
    from trtc.targets import find_target

    target = find_target(target_name)
    if set(ways) == {"onnx"}:
        return f"{target.name}, in onnxruntime"
    if reason := why_cannot_build(target):
        raise TrtcError(f"{reason}; `--way onnx` compiles and compares without building")
    return f"{release_for(target)}, " + ("building and running" if has_gpu() else "building only: there is no GPU here")


def _log(path: Path | None) -> contextlib.AbstractContextManager[IO[str]]:
    with trying_to(f"write {path}"):
        return (path or Path(os.devnull)).open("w", encoding="utf-8")


def _line(verdict: Verdict, width: int) -> str:
    built = "" if verdict.build_seconds is None else f"{verdict.build_seconds:6.1f} s  "
    detail = " ".join(verdict.detail.split()) or ("" if verdict.error is None else f"error {verdict.error:.1e}")
    return f"{verdict.case:<{width}}  {verdict.way:<6}  {verdict.status:<10}  {built}{detail[:_MAX_DETAIL]}".rstrip()

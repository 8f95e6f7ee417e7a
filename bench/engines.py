"""`python -m trtc.bench engines`: do compiled models build both ways, and do the engines give the right answers?"""

from __future__ import annotations

import argparse
import json
import os
from collections import Counter
from pathlib import Path

from trtc.cli.output import say
from trtc.errors import TrtcError, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases", nargs="+", type=Path, metavar="CASE_DIR", help="a folder with model.onnx and feed*.npz"
    )
    parser.add_argument("--target", required=True, help="a target that the installed TensorRT belongs to")
    parser.add_argument(
        "--way",
        action="append",
        choices=("direct", "parser", "stock"),
        help="may be repeated; stock is the unmodified model through NVIDIA's parser (default: direct and parser)",
    )
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes side by side")
    parser.add_argument("--timeout", type=float, default=900, metavar="SECONDS", help="for one case, one way")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the verdicts here, as they come")


def main(args: argparse.Namespace) -> int:
    import attrs

    from trtc.backend.tensorrt.api import has_gpu, release_for, why_cannot_build
    from trtc.bench.harness import PASSED, Trial, Verdict, judge_all
    from trtc.folder import replacing_file
    from trtc.targets import find_target

    for case in args.cases:
        if not (case / "model.onnx").is_file():
            raise UsageError(f"{case} is not a case folder: it has no model.onnx")
    if reason := why_cannot_build(find_target(args.target)):
        raise TrtcError(reason)
    release, ways = release_for(args.target), list(dict.fromkeys(args.way or ("direct", "parser")))
    say(f"{release}, " + ("building and running" if has_gpu() else "building only, as there is no GPU here"))
    trials = [Trial(case.resolve(), way, args.target) for case in args.cases for way in ways]
    width = max(len(trial.case.name) for trial in trials)
    verdicts: list[Verdict] = []
    for verdict in judge_all(trials, max(args.jobs, 1), args.timeout):
        verdicts.append(verdict)
        built = "" if verdict.build_seconds is None else f"{verdict.build_seconds:6.1f} s  "
        detail = " ".join(verdict.detail.split())[:200] or (
            "" if verdict.error is None else f"error {verdict.error:.1e}"
        )
        say(f"{verdict.case:<{width}}  {verdict.way:<6}  {verdict.status:<10}  {built}{detail}".rstrip())
        if args.json:
            rows = sorted(map(attrs.asdict, verdicts), key=lambda row: (row["case"], row["way"]))
            report = {"target": args.target, "release": str(release), "ran": has_gpu(), "verdicts": rows}
            with replacing_file(args.json) as fresh:
                fresh.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    for way in ways:
        counts = Counter(each.status for each in verdicts if each.way == way)
        say(f"{way}: " + ", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return int(any(each.status not in PASSED for each in verdicts if each.way != "stock"))

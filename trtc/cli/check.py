"""`trtc check`."""

from __future__ import annotations

import argparse

from trtc.cli.as_json import add_json_flag, of_diagnosis, print_json
from trtc.cli.flags import add_model_flags, settings
from trtc.cli.output import progress, say
from trtc.cli.reporting import add_report_flag, check_report, report_on
from trtc.cli.tracing import add_trace_flags, tracing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_report_flag(parser)
    add_json_flag(parser)
    add_trace_flags(parser)


def main(args: argparse.Namespace) -> int:
    from trtc.cli.summary import show_diagnosis
    from trtc.compiler.compile import check
    from trtc.pipeline.diagnosis import IllegalModel

    check_report(args)
    chosen = settings(args)
    with tracing(args) as trace, progress() as report:
        chosen["trace"] = trace
        diagnosis = check(args.model, args.target, progress=report, **chosen)
    report_on(args, diagnosis)
    fixed, remaining = len(diagnosis.fixed), len(diagnosis.remaining)
    error = IllegalModel(args.target, diagnosis) if remaining else None
    if args.json:
        print_json({"model": args.model, "target": args.target, **of_diagnosis(diagnosis)}, error)
        return int(remaining > 0)
    nodes = "1 node" if fixed == 1 else f"{fixed} nodes"
    found = f"{nodes} that `trtc compile` fixes, and {remaining or 'none'} that it cannot"
    say(f"{args.model} on {args.target}: {found if fixed or remaining else 'every node is supported'}")
    show_diagnosis(diagnosis)
    if error:
        say(f"error: {error}")
    return int(remaining > 0)

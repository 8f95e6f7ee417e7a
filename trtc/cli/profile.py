"""`trtc profile`."""

from __future__ import annotations

import argparse
from pathlib import Path

from trtc.cli.as_json import add_json_flag, print_json
from trtc.cli.flags import add_plugin_library_flag, positive
from trtc.cli.output import columns, section
from trtc.cli.reporting import add_report_flag, check_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a compiled folder that has engines")
    parser.add_argument("--inputs", type=Path, metavar="PATH", help="an .npz file or an image (default: generated)")
    parser.add_argument("--runs", type=positive, default=200, help="how many to time (default: 200)")
    parser.add_argument("--top", type=positive, default=20, metavar="N", help="slowest layers to list (default: 20)")
    add_plugin_library_flag(parser)
    add_report_flag(parser)
    add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    import attrs

    from trtc.profiling.measure import profile
    from trtc.support.worker import isolated

    check_report(args, [args.folder])
    found = isolated(profile, args.folder, args.inputs, args.runs, args.plugin_library, what=f"profiling {args.folder}")
    if args.report:
        found.write_report(args.report, f"Profile of {args.folder}")
    if args.json:
        print_json(attrs.asdict(found))
        return 0
    for label, line in found.overview():
        section(label, [line])
    slowest = sorted(found.layers, key=lambda each: -each.ms)
    rows = [(f"{each.ms:.4f} ms", f"{found.share(each):5.1%}", each.precision, each.label) for each in slowest]
    rest = [f"and {len(rows) - args.top} more: --top, --json and --report list them"] if rows[args.top :] else []
    section("layers", [*columns(rows[: args.top]), *rest])
    return 0

"""`--report`, which `compile` and `check` share."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trtc.pipeline.diagnosis import Diagnosis
    from trtc.runtime.manifest import Manifest


def add_report_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a self-contained HTML report")


def check_report(args: argparse.Namespace, replaced: Iterable[Path] = ()) -> None:
    if args.report:
        from trtc.files.html import check_destination

        check_destination(args.report, replaced)


def report_on(args: argparse.Namespace, diagnosis: Diagnosis, manifest: Manifest | None = None) -> None:
    if args.report:
        from trtc.compiler.report import write_report

        write_report(args.report, args.model, manifest.target if manifest else args.target, diagnosis, manifest)

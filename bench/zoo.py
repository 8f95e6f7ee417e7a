"""`python -m trtc.bench zoo`: architectures from PyTorch's two exporters, compiled with no flag but the target."""

from __future__ import annotations

import argparse
import contextlib
import json
from pathlib import Path

from trtc.bench import scoring
from trtc.bench.models import cache_folder
from trtc.bench.zoo_models import ZOO
from trtc.cli.output import say
from trtc.errors import TrtcError, one_line
from trtc.files.atomic import replacing_entries
from trtc.support.worker import CrashError, TimedOutError, Worker

CASES = [f"{name}-{exporter}" for name in ZOO for exporter in ("script", "dynamo")]
_MAX_REASON = 160  # characters on the terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "where the cases are kept. Only missing ones are exported, so a full folder needs no PyTorch"
    parser.add_argument("--cases", type=Path, default=cache_folder() / "zoo", metavar="DIR", help=about)
    scoring.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    cases, exported = scoring.chosen([args.cases / name for name in CASES], args.only), []
    with contextlib.closing(Worker()) as worker:
        for case in cases:
            if failure := _export_failure(worker, case, args.timeout):
                say(f"{case.name}: the exporter failed: {failure[:_MAX_REASON]}")
            else:
                exported.append(case)
    say(f"{len(exported)} of {len(cases)} cases exported, in {args.cases}")
    if not exported:
        raise TrtcError("there is no case to score")
    return scoring.score(exported, args)


def _export_failure(worker: Worker, case: Path, timeout: float) -> str | None:
    """Export the case, unless that was done. A crash or a timeout is not kept, since the machine may be its cause."""
    about = case / "case.json"
    if not about.is_file():
        if case.exists():
            raise TrtcError(f"{case} is there and has no case.json; move it, or give another --cases")
        say(f"exporting {case.name}")
        try:
            with replacing_entries(case.parent, [], case) as fresh:
                worker.call(_export, fresh / case.name, what="it", timeout=timeout)
        except (CrashError, TimedOutError) as error:
            return str(error)
    failure: str | None = json.loads(about.read_bytes()).get("export_failure")
    return failure


def _export(case: Path) -> None:
    try:
        from trtc.bench.zoo_export import export_case

        case.mkdir()
        name, _, exporter = case.name.rpartition("-")
        export_case(name, exporter, case)
    except ImportError as error:
        raise TrtcError(f"cannot export {case.name}: {one_line(error)} (pip install 'trtc[export]')") from None
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:  # in building it, before any exporter runs
        help_ = "its library may be of another version; --only can leave it out"
        raise TrtcError(f"cannot make the model of {case.name}: {one_line(error)}\n  help: {help_}") from None

"""`--json`: one object on standard output, whatever happens. docs/commands.md lists its keys, which only ever grow."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trtc.errors import TrtcError, UsageError, VerificationError

if TYPE_CHECKING:
    from trtc.pipeline.diagnosis import Diagnosis
    from trtc.serving.repository import Repository
    from trtc.serving.trtexec import Command
    from trtc.stages.manifest_entries import Dimension

_FORMAT = 1


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, for programs; errors too")


def print_json(found: dict[str, Any], error: TrtcError | None = None) -> None:
    outcome = {"format": _FORMAT, "ok": error is None, "error": error and _error(error)}
    print(json.dumps({**outcome, **found}, indent=2, default=str))


def of_diagnosis(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "fixed": [_as_dict(each) for each in diagnosis.fixed],
        "remaining": [_as_dict(each) for each in diagnosis.remaining],
        "dimensions": of_dimensions(diagnosis.dimensions),
        "preconditions": diagnosis.preconditions,
        "operators": {"before": diagnosis.operators_before, "after": diagnosis.operators_after},
    }


def of_dimensions(dimensions: Sequence[Dimension]) -> list[dict[str, Any]]:
    return [
        {
            "name": each.name,
            **_as_dict(each.range),
            "is_default": each.is_default,
            "linked": each.linked,
            "further_profiles": [_as_dict(span) for span in each.further],
            "gaps": each.gaps,
        }
        for each in dimensions
    ]


def of_serving(commands: Sequence[Command], repository: Repository | None) -> dict[str, Any]:
    return {"trtexec": [_as_dict(each) for each in commands], "triton": repository and _as_dict(repository)}


def _error(error: TrtcError) -> dict[str, Any]:
    kinds = {UsageError: "usage", VerificationError: "verification"}
    return {
        "kind": next((kind for base, kind in kinds.items() if isinstance(error, base)), "model"),
        "message": str(error),
        "exit_status": error.exit_status,
        "blockers": [_as_dict(each) for each in getattr(error, "blockers", ())],
    }


def _as_dict(instance: Any) -> dict[str, Any]:
    import attrs  # only now, so that `--help` stays quick

    return attrs.asdict(instance)

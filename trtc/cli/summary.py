"""The parts of the summary that `compile` and `check` share."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from trtc.blockers import grouped, name_nodes
from trtc.cli.output import columns, section
from trtc.compiled import Diagnosis
from trtc.manifest import Manifest
from trtc.profiles.describe import Dimension


def show_diagnosis(diagnosis: Diagnosis, label: str, most: int | None = None) -> None:
    """`most` limits the blockers listed."""
    lines = list(_fixes(diagnosis))
    if most is not None and len(lines) > most:
        lines[most - 1 :] = [f"and {len(lines) - most + 1} more kinds: `trtc check` lists them all"]
    section(label, lines)
    section("profile", _profile(diagnosis.dimensions))
    section("assumes", diagnosis.preconditions)


def stage_lines(manifest: Manifest) -> Iterator[str]:
    for stage in manifest.stages:
        for size in stage.sizes or ():
            yield f'{stage.onnx} computes the size "{size.name}" from data, and later stages take it as an input'
        for tensor in stage.outputs:
            if trim := tensor.trim:
                yield f'"{tensor.name}" is padded along axis {trim.axis}; the runtime keeps the first "{trim.count}"'


def _fixes(diagnosis: Diagnosis) -> Iterator[str]:
    original, readable = diagnosis.opsets
    if original > readable:
        yield f"opset {original}: the target misreads or refuses what is newer than {readable} -> lowered"
    for group in grouped(diagnosis.fixed):
        yield f"{name_nodes(group, most=1)}: {group[0].reason} -> {group[0].fixed_by}"


def _profile(dimensions: Sequence[Dimension]) -> list[str]:
    return columns(
        [
            (
                each.name,
                f"{each.range.min} to {each.range.max}, tuned for {each.range.opt}",
                f"change with --dim {shlex.quote(f'{each.name}={each.range}')}" if each.is_default else "",
            )
            for each in dimensions
        ]
    )

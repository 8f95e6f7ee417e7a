"""The parts of the summary that `compile` and `check` share."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from trtc.blockers import grouped, name_nodes
from trtc.cli.output import columns, section
from trtc.diagnosis import Diagnosis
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
                " = ".join((each.name, *each.linked)),
                " | ".join(f"{span.min} to {span.max}, tuned for {span.opt}" for span in (each.range, *each.further))
                + (f" ({each.gaps})" if each.gaps else ""),
                f"change with {_dim_flag(each)}" if each.is_default else "",
            )
            for each in dimensions
        ]
    )


def _dim_flag(dimension: Dimension) -> str:
    setting = shlex.quote(f"{dimension.name}={dimension.range}")
    return f"--dim={setting}" if dimension.name.startswith("-") else f"--dim {setting}"

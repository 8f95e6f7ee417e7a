"""From stages in fp32 to stages in mixed precision: measure, choose, cast, and check."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Sequence
from typing import TypeAlias

import attrs
import onnx_ir as ir

from trtc.backend.onnx import emit
from trtc.errors import TrtcError
from trtc.ir.dtypes import F32
from trtc.manifest import Manifest, Verification
from trtc.precision.casts import RULE, narrow, round_every_result
from trtc.precision.choose import PRODUCTS, candidates, data_operands, feeding_sizes, narrowable
from trtc.reference import RunError
from trtc.rewrite.builder import Builder
from trtc.rewrite.lifting import lift
from trtc.rewrite.program import Program
from trtc.runtime.stages import SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.targets import Target
from trtc.verify import compare
from trtc.verify.original import Original
from trtc.verify.running import Trial, answers, differences, load_reference

TOLERANCE = compare.TOLERANCE["float16"]  # integers, shapes, NaN and infinities must still be identical

_HALVINGS = 3  # of a set of nodes that is not accurate enough, in the search for the parts that are

_Place: TypeAlias = tuple[int, int]  # a stage, and a position among its nodes


def in_half_precision(
    wide: Assembly, manifest: Manifest, target: Target, original: Original, verifies: bool
) -> tuple[Assembly, Manifest]:
    """Without `verifies`, the trials still show which values fit, but the answers are not compared."""
    try:
        stages = _Stages(wide, target, original.trials)
    except RunError as failure:
        raise TrtcError(f"--precision fp16 has to see which values fit, and {failure}") from None
    programs = stages.lift()
    chosen = stages.choose(programs)
    if verifies:
        chosen, error = stages.accurate_part(chosen)
        checked = manifest.verification
        assert checked is not None
        detail = f"{checked.detail}, and to {TOLERANCE:g} of the peak with fp16's rounding"
        manifest = attrs.evolve(
            manifest, verification=Verification(True, detail, max(error, checked.largest_error or 0))
        )
    products = {
        (stage, position)
        for stage, program in enumerate(programs)
        for position, node in enumerate(program.graph)
        if node.op_type in PRODUCTS
    }
    precondition = (
        f"fp16 serves {len(products.intersection(chosen))} of {len(products)} convolutions and matrix products, "
        "and real inputs are like those tried (--inputs)"
    )
    manifest = attrs.evolve(
        manifest, rules=manifest.rules | {RULE: len(chosen)}, preconditions=[*manifest.preconditions, precondition]
    )
    return stages.narrowed(chosen), manifest


def _lift(stage: ir.Model, target: Target) -> Program:
    """Without the Identity nodes that emitting added, and will add again."""
    program = lift(stage, target)
    for node in program.nodes("Identity"):
        with program.edit(node, "identity") as b:
            b.replace_node(node, node.inputs)
    return program


@attrs.frozen
class _Stages:
    wide: Assembly
    target: Target
    trials: Sequence[Trial]

    def lift(self) -> list[Program]:
        return [_lift(model, self.target) for model in self.wide.models]

    def choose(self, programs: Sequence[Program]) -> list[_Place]:
        nodes: list[list[ir.Node]] = []
        sizes = {size.name for stage in self.wide.stages for size in stage.sizes or ()}
        sizes |= {each.trim.count for stage in self.wide.stages for each in stage.outputs if each.trim}
        for program in reversed(programs):
            for_sizes = feeding_sizes(program, sizes)
            sizes |= {value.name or "" for value in program.graph.inputs if value in for_sizes}
            nodes.insert(0, candidates(program, for_sizes))
        positions = {node: position for program in programs for position, node in enumerate(program.graph)}
        peaks = self._peaks(programs, nodes)
        return [
            (stage, positions[node])
            for stage, program in enumerate(programs)
            for node in narrowable(program, nodes[stage], peaks)
        ]

    def accurate_part(self, chosen: list[_Place]) -> tuple[list[_Place], float]:
        """All of `chosen` if that is accurate enough; else those halves, quarters and eighths that together are."""
        if (error := self._error(chosen)) <= TOLERANCE:
            return chosen, error
        kept: list[_Place] = []
        error, failed = 0.0, [chosen]
        for _ in range(_HALVINGS):
            parts = [half for each in failed for half in (each[len(each) // 2 :], each[: len(each) // 2]) if half]
            failed = []
            for part in parts:
                # With room to spare, as what only just passes on these inputs would fail on others.
                if (found := self._error([*kept, *part])) <= TOLERANCE / 2:
                    kept, error = [*kept, *part], found
                elif len(part) > 1:
                    failed.append(part)
        return kept, error

    def narrowed(self, chosen: Collection[_Place]) -> Assembly:
        models = list(self.wide.models)
        for stage in {stage for stage, _ in chosen}:
            program = _lift(models[stage], self.target)
            nodes = list(program.graph)
            narrow(program, [nodes[position] for each, position in sorted(chosen) if each == stage])
            models[stage] = emit(program)
        return attrs.evolve(self.wide, models=models)

    def _error(self, chosen: Collection[_Place]) -> float:
        """Of what would be written, as a share of an output's peak."""
        programs = [_lift(model, self.target) for model in self.narrowed(chosen).models]
        for program in programs:
            round_every_result(program)
        rounded = attrs.evolve(self.wide, models=[emit(program) for program in programs])
        largest = 0.0
        for found in differences(rounded, self.trials, TOLERANCE):
            if isinstance(found, compare.Difference):
                if not found.agrees:
                    return math.inf
                largest = max(largest, found.error)
        return largest

    def _peaks(self, programs: Sequence[Program], nodes: Sequence[Sequence[ir.Node]]) -> dict[ir.Value, float]:
        """The largest magnitude that each operand and result of `nodes` has in any trial. It adds to `programs`."""
        probes: dict[ir.Value, str] = {}
        for program, own in zip(programs, nodes):
            b = Builder(program, program.graph)
            for value in (each for node in own for each in (*data_operands(program, node), *node.outputs)):
                if value not in probes and value.const_value is None and b.fact(value).dtype == F32:
                    probes[value] = f"trtc.peak.{len(probes)}"
                    b.output(b.ReduceMax(b.Abs(value), keepdims=0), probes[value])
        sessions = [load_reference(emit(program)) for program in programs]
        peaks: dict[ir.Value, float] = {}
        for trial in self.trials:
            with contextlib.suppress(SizeOutOfRange):
                seen = answers(self.wide, sessions, trial.feed)
                for value, name in probes.items():
                    peak = float(seen[name])
                    peaks[value] = max(peaks.get(value, 0.0), math.inf if math.isnan(peak) else peak)
        if len(peaks) < len(probes):
            raise TrtcError(
                "--precision fp16 has to run the model, and no generated input fits; give some with --inputs"
            )
        return peaks

"""One model with the options for it, and the steps that `compile` and `check` share."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from trtc.compiler.options import Options, Settings
from trtc.errors import UsageError
from trtc.files.feeds import MOST_CHECKED
from trtc.ir.dtypes import fits_32_bits
from trtc.ir.nodes import walk
from trtc.onnx_io.emit import Part
from trtc.onnx_io.fixed_inputs import fixed_preconditions
from trtc.onnx_io.interface import fitted_shapes, with_interface
from trtc.onnx_io.lift import lift_checked
from trtc.onnx_io.load import ModelLike, Source, load
from trtc.onnx_io.plugins import read_plugins
from trtc.onnx_io.typed_feeds import source_feeds
from trtc.pass_manager.disable import without
from trtc.pass_manager.manager import PassManager
from trtc.pipeline.blockers import explain_remaining
from trtc.pipeline.diagnosis import Diagnosis, Survey, diagnose
from trtc.profiles.request import ShapeRequest, check_input_names
from trtc.rewrite.program import OutOfFuel, Program
from trtc.runtime.validate import check_shape
from trtc.stages.assemble import give_ranges
from trtc.stages.cuts import Cuts
from trtc.stages.manifest_entries import shape_tensors, tensors
from trtc.stages.partition import partition
from trtc.support.progress import Progress
from trtc.targets import Target

if TYPE_CHECKING:
    from trtc.compiler.state import Stateful
    from trtc.verify.per_rewrite.recorder import Recorder


@attrs.frozen
class Job:
    options: Options
    source: Source
    progress: Progress
    left_out: Sequence[str] = ()  # rules that an earlier attempt showed to round too differently
    recorder: Recorder | None = None  # of the rewrites that verification checks one by one
    stateful: Stateful | None = None
    quantized: Source | None = None  # the user's model, if `source` is its float form
    carried: Mapping[str, float] = attrs.field(factory=dict)  # the ranges that a quantized original gave its tensors

    @classmethod
    def read(cls, model: ModelLike, target: str | Target, settings: Settings, progress: Progress) -> Job:
        options, source = Options.read(target, settings), load(model)
        source = with_interface(
            source, settings.get("outputs") or (), settings.get("fix_inputs") or (), settings.get("image")
        )
        plugins = read_plugins(settings.get("plugins") or (), source.model)
        feeds = list(source_feeds(source, options.shapes, settings.get("inputs"), MOST_CHECKED))
        options = attrs.evolve(
            options,
            target=attrs.evolve(options.target, plugins=plugins),
            shapes=attrs.evolve(fitted_shapes(options.shapes, source), samples=feeds),
            feeds=feeds,
        )
        return cls(options, source, progress, recorder=_recorder(options))

    def without(self, rules: Sequence[str]) -> Job:
        options = attrs.evolve(self.options, pipeline=without(self.options.pipeline, rules))
        return attrs.evolve(self, options=options, left_out=[*self.left_out, *rules], recorder=_recorder(options))

    def lift(self) -> tuple[Program, Survey]:
        program, as_exported = self._lift(self._pipeline())
        _check_feeds(program, self.options)
        _check_feeds_fit(self.options)
        return program, as_exported.continued_in(program) if as_exported else Survey.of(program)

    def legalize(self, program: Program, before: Survey) -> tuple[Diagnosis, list[Part]]:
        """What rewriting did, and the stages of the result. There are none if anything illegal remains."""
        self.progress("rewriting", None)
        program.trace = self.options.trace
        self._pipeline().run(program)
        remaining = explain_remaining(program, self.options.pipeline.patterns)
        if remaining:
            from trtc.verify.unsound import blaming_original

            remaining = blaming_original(remaining, self.source, self.options.feeds, lambda: self.lift()[0])
        parts = [] if remaining else partition(program)
        if parts:
            program.inputs.heed_branches()
            give_ranges(program, parts)
            program.inputs.check_profiles(self.options.target.has_large_tensors)
        elif program.inputs.has_oversized_tensor():
            # A size that the user fixed is a plain number in the facts. Only as a symbol can it show what would fit.
            doubted, _ = self._lift_with(self.options.pipeline, attrs.evolve(self.options.shapes, is_fact=False), None)
            doubted.inputs.check_profiles()
        program.inputs.check_dim_names()
        return diagnose(program, self.options.pipeline, before, remaining), parts

    def replay(self, rewrites: int) -> Program:
        """The program as it was after that many rewrites."""
        program, _ = self._lift(self.options.pipeline, fuel=rewrites)
        with contextlib.suppress(OutOfFuel):
            self.options.pipeline.run(program)
        return program

    def _pipeline(self) -> PassManager:
        return self.recorder.watching(self.options.pipeline) if self.recorder else self.options.pipeline

    def _lift(self, pipeline: PassManager, fuel: int | None = None) -> tuple[Program, Survey | None]:
        target, shapes = self.options.target, attrs.evolve(self.options.shapes, trusts_names=False)
        program, as_exported = self._lift_with(pipeline, shapes, fuel)
        if forced := program.inputs.forced_axes(program.graph.inputs):
            program, as_exported = self._lift_with(pipeline, shapes.with_dims(forced), fuel)
        program.analysis.namesakes.close()
        program.attach(Cuts())
        if self.source.image:
            program.attach(self.source.image)
        supplied = [f"{op} is a plugin that you supply" for op in sorted(target.plugins)]
        program.preconditions.update(dict.fromkeys([*fixed_preconditions(self.source.fixed), *supplied]))
        program.inputs.roles = shape_tensors(program, walk(program.graph), program.graph.inputs)
        return program, as_exported

    def _lift_with(
        self, pipeline: PassManager, shapes: ShapeRequest, fuel: int | None
    ) -> tuple[Program, Survey | None]:
        if any(each.batch for each in shapes.profiles):
            from trtc.batch.entry import lift_with_batch

            return lift_with_batch(self.source, self.options.target, shapes, pipeline, fuel)
        return lift_checked(self.source, self.options.target, shapes, fuel), None


def _recorder(options: Options) -> Recorder | None:
    if not options.verify:
        return None
    from trtc.verify.per_rewrite.recorder import Recorder

    return Recorder()


def _check_feeds(program: Program, options: Options) -> None:
    names = [value.name or "" for value in program.graph.inputs]
    for feed in options.feeds:
        check_input_names("--inputs", feed, names)
        if missing := [name for name in names if name not in feed]:
            raise UsageError(f'--inputs: there is no array for the input "{missing[0]}"')
        for each in tensors(program, program.graph.inputs):
            check_shape(each, feed[each.name])


def _check_feeds_fit(options: Options) -> None:
    """The engine could never be given such inputs, although onnxruntime would verify them."""
    for name, array in (item for feed in options.feeds for item in feed.items()):
        if not options.target.has_int64 and not fits_32_bits(array):
            extreme = max(int(array.min()), int(array.max()), key=abs)
            raise UsageError(
                f'--inputs: "{name}" holds {extreme}, and on {options.target.name} integers have 32 bits\n'
                "  help: choose a target whose TensorRT is 10 or later"
            )

"""A compiled folder's stages in float32 on the host: the standard for whatever the stored outputs do not cover."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
import onnx_ir as ir

from trtc.accuracy.check_inputs import Noise, check_specs, generated_samples
from trtc.accuracy.samples import Answers
from trtc.accuracy.selections import row_axes
from trtc.accuracy.simulation import Place, Simulation, place_of
from trtc.backend.tensorrt.builder import BuildOptions
from trtc.backend.tensorrt.building.variant import Variant, variant
from trtc.files.npz import read_feed
from trtc.ir.nodes import entering_dtypes
from trtc.onnx_io.emit import emit
from trtc.onnx_io.forked import Runnable
from trtc.onnx_io.load import Source, load
from trtc.precision.casts import fp16_nodes, widen
from trtc.quantization.qdq import unquantize
from trtc.quantization.region import int8_layers
from trtc.reference.inputs import InputSpec, input_roles
from trtc.reference.running import load_reference
from trtc.rewrite.program import Program
from trtc.runtime.manifest import Manifest
from trtc.stages.assemble import Assembly
from trtc.stages.programs import lift_stage
from trtc.support.arrays import Array, Feed
from trtc.targets import Target, find_target


@attrs.frozen(slots=False)
class Host:
    """Nothing is read or run until it is asked for. Without onnxruntime, ONNX's own evaluator runs it, slowly."""

    folder: Path
    manifest: Manifest

    @functools.cached_property
    def target(self) -> Target:
        return attrs.evolve(find_target(self.manifest.target), plugins=frozenset(self.manifest.plugins or ()))

    @functools.cached_property
    def sources(self) -> list[Source]:
        return [load(stage.onnx_in(self.folder)) for stage in self.manifest.stages]

    @functools.cached_property
    def dtypes(self) -> list[set[ir.DataType]]:
        return [entering_dtypes(each.model) for each in self.sources]

    @functools.cached_property
    def programs(self) -> list[Program]:
        """As they were compiled. They are only read."""
        return self._lift()

    @functools.cached_property
    def fp16(self) -> list[Place]:
        return [place_of(index, node) for index, program in enumerate(self.programs) for node in fp16_nodes(program)]

    def fp16_names(self, stage: int) -> frozenset[str]:
        """With the INT8 layers: all that a build can widen to float32."""
        return frozenset([*(name for at, name in self.fp16 if at == stage), *int8_layers(self.programs[stage].graph)])

    def variant(self, stage: int, options: BuildOptions) -> Variant:
        remainders = self._remainders if options.widened or options.unquantized else {}
        return variant(self.sources[stage], self.manifest.stages[stage], self.target, options, remainders)

    @functools.cached_property
    def noise(self) -> Noise:
        return Noise.of(self.programs)

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        return row_axes(self.programs, self.manifest.stages)

    def input_specs(self) -> Iterator[list[InputSpec] | None]:
        """The model's inputs at each shape that engines are checked at. Any stage may be the first to take one."""
        dtypes = {each.name: ir.DataType.from_numpy(np.dtype(each.dtype)) for each in self.manifest.inputs}
        for of_stages in zip(*(check_specs(program, input_roles(program)) for program in self.programs)):
            specs = {each.name: each for own in reversed(of_stages) for each in own or ()}
            is_whole = specs.keys() >= dtypes.keys()
            yield [attrs.evolve(specs[name], dtype=dtype) for name, dtype in dtypes.items()] if is_whole else None

    def answers(self, run: Callable[[Feed], Feed]) -> Answers:
        """Those that the folder holds, or else what `run` gives for generated inputs."""
        if self.manifest.answers:
            return Answers.read(self.folder / self.manifest.answers)
        generated = generated_samples(list(self.input_specs()), self.noise, run)
        return Answers("the model in float32", list(generated), self.rows)

    def run_stage(self, stage: int, feed: Feed) -> Feed:
        given = {each.name: np.asarray(feed[each.name], each.dtype) for each in self.manifest.stages[stage].inputs}
        return self._sessions[stage].run(given)

    @functools.cached_property
    def simulation(self) -> Simulation:
        dtypes = {each.name: ir.DataType.from_numpy(np.dtype(each.dtype)) for each in self.manifest.outputs}
        assembly = Assembly([], self.manifest.stages, dtypes)
        return Simulation(assembly, self.in_float32(), self.fp16, is_coarse=not self.fp16)

    def in_float32(self) -> list[Program]:
        programs = self._lift()
        for program in programs:
            unquantize(program, int8_layers(program.graph), self._remainders, to_fp16=False)
            widen(program, fp16_nodes(program), self._remainders)
        return programs

    @functools.cached_property
    def _sessions(self) -> Sequence[Runnable]:
        return [load_reference(emit(program)) for program in self.in_float32()]

    @functools.cached_property
    def _remainders(self) -> Mapping[str, Array]:
        return read_feed(self.folder / self.manifest.remainders) if self.manifest.remainders else {}

    def _lift(self) -> list[Program]:
        return [lift_stage(each, stage.inputs, self.target) for each, stage in zip(self.sources, self.manifest.stages)]

"""Building one engine in this process. TensorRT can crash it: `build_folder` calls this in a child."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from trtc.backend.tensorrt.api import Api, load_api
from trtc.backend.tensorrt.constraints import Types, allow_fp16_anywhere, obey_types
from trtc.errors import TrtcError
from trtc.runtime.devices import Target, find_target
from trtc.runtime.manifest import Extent, Port, StageInput, by_profile
from trtc.runtime.tensorrt import Libraries, load_libraries, release_for, shadowed_input
from trtc.support.progress import Progress, silent


@attrs.frozen
class BuildOptions:
    parser: bool = False  # NVIDIA's ONNX parser defines the network, and all else is the same
    quick: bool = False  # the first kernels that fit, and not the fastest
    preview: bool = True  # TensorRT 8.5 runs fused layers at the shapes that it is given, and not at the largest
    tf32: bool = False
    workspace: int | None = None  # the most scratch memory that a layer may use, in bytes
    plugin_libraries: Libraries = ()
    fp16_anywhere: bool = False  # TensorRT chooses each layer's precision, as under `trtexec --fp16`
    pins_fp16: bool = True  # if not, Myelin may run a whole region in float32
    types: Types | None = None  # with them, the parser needs no onnx package
    fixed_batches: tuple[int, ...] = ()  # each gets a further profile, which `Engines` adds to the inputs
    # Changes to the graph, which `building.variant` makes before the build. Nodes go by their names in the ONNX.
    widened: frozenset[str] = frozenset()  # which compute in float32, although the ONNX says fp16
    unquantized: frozenset[str] = frozenset()  # INT8 layers that compute in fp16
    exposed: tuple[str, ...] = ()  # whose results are further outputs
    tuning: tuple[str, ...] = ()  # rules
    processors: int | None = None  # the GPU's SM count, for the rules that fill it


@attrs.frozen
class Built:
    engine: bytes = attrs.field(repr=False)
    timing_cache: bytes = attrs.field(repr=False)
    can_replay: bool
    ports: list[Port]


class CannotBuild(TrtcError):
    """The builder took the network, and gave no engine."""

    def __init__(self, message: str, timing_cache: bytes = b"") -> None:
        super().__init__(message)
        self.timing_cache = timing_cache


def build_engine(
    model: Path,
    inputs: Sequence[StageInput],
    target: str | Target,
    options: BuildOptions | None = None,
    timing_cache: bytes = b"",
    progress: Progress = silent,
) -> Built:
    options = options or BuildOptions()
    api = load_api(release_for(target))
    load_libraries(options.plugin_libraries)
    api.errors.clear()
    definition, config = api.create_network(options.fp16_anywhere), api.builder.create_builder_config()
    progress("defining", None)
    owner, types = _define(api, definition, model, inputs, find_target(target), options)
    if options.fp16_anywhere:
        allow_fp16_anywhere(api, config, types)
    else:
        obey_types(api, definition, config, types, options.pins_fp16)
    if options.preview and api.release.pads_to_profile:
        api.follow_shapes(config)
    if options.workspace is not None:
        config.set_memory_pool_limit(api.trt.MemoryPoolType.WORKSPACE, options.workspace)
    (config.set_flag if options.tf32 else config.clear_flag)(api.trt.BuilderFlag.TF32)
    config.profiling_verbosity = api.trt.ProfilingVerbosity.DETAILED
    for extents in by_profile(inputs):
        config.add_optimization_profile(_profile(api, definition, extents))
    if api.errors:
        raise api.failure(f"refuses {model.name}")
    cache = api.attach_cache(config, timing_cache)
    callbacks = api.watch(config, progress), options.quick and api.skip_tuning(config)
    progress("building", None)
    engine = api.builder.build_serialized_network(definition, config)
    can_replay, ports = not api.waits_on_device(definition), _ports(api, definition)
    del owner, callbacks  # TensorRT has borrowed them until now
    timings = bytes(cache.serialize() or b"") if cache else b""
    if engine is None:
        raise CannotBuild(str(api.failure(f"cannot build {model.name}")), timings)
    return Built(bytes(engine), timings, can_replay, ports)


def _define(
    api: Api, definition: Any, model: Path, inputs: Sequence[StageInput], target: Target, options: BuildOptions
) -> tuple[object, Types]:
    """What owns the network's weights, and its types."""
    if options.parser and options.types is not None:
        return _parse(api, definition, model), options.types
    from trtc.backend.tensorrt.network import Network
    from trtc.backend.tensorrt.prepare import prepare
    from trtc.ir.nodes import entering_dtypes
    from trtc.onnx_io.load import load
    from trtc.quantization.region import unconstrained

    source = load(model)
    types = Types(frozenset(entering_dtypes(source.model)), frozenset(unconstrained(source.model.graph)))
    if options.parser:
        return _parse(api, definition, model), types
    network = Network(api, definition, prepare(source, inputs, target))
    network.define()
    return network, types


def _parse(api: Api, definition: Any, model: Path) -> Any:
    parser = api.trt.OnnxParser(definition, api.logger)
    if not parser.parse(model.read_bytes(), str(model)):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        api.errors[:] = [
            *(each for each in api.errors if "Error Code" in each),
            *(" ".join(str(e).split()) for e in errors),
        ]
        raise api.failure(f"cannot parse {model.name}")
    return parser


def _ports(api: Api, definition: Any) -> list[Port]:
    inputs = list(map(definition.get_input, range(definition.num_inputs)))
    outputs = list(map(definition.get_output, range(definition.num_outputs)))
    # An output that also serves as a shape inside the network is still an ordinary output of the engine.
    roles = [*((each, each.is_shape_tensor) for each in inputs), *((each, False) for each in outputs)]
    return [Port(each.name, api.numpy_dtype(each.dtype).name, is_shape) for each, is_shape in roles]


def _profile(api: Api, definition: Any, extents: Mapping[str, Extent]) -> Any:
    profile = api.builder.create_optimization_profile()
    by_name = {**{shadowed_input(name): each for name, each in extents.items()}, **extents}
    for tensor in map(definition.get_input, range(definition.num_inputs)):
        if (given := by_name.get(tensor.name)) is None:
            raise TrtcError(f'the manifest has no range for the input "{tensor.name}"; compile the model again')
        if tensor.is_shape_tensor and given.values is None:
            raise TrtcError(
                f'{api.release} computes a size from the values of "{tensor.name}", and they have no range; '
                "compile with --min-shapes, --opt-shapes and --max-shapes for it"
            )
        if tensor.is_shape_tensor and given.values:
            profile.set_shape_input(tensor.name, given.values.min, given.values.opt, given.values.max)
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, given.min, given.opt, given.max)
    return profile

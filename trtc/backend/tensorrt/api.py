"""One installed TensorRT. The differences between the builders of 8.5 to 11 and RTX are here."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trtc.errors import TrtcError
from trtc.runtime.devices import Release, Target
from trtc.runtime.tensorrt import Library, has_gpu, release_for
from trtc.support.arrays import Array
from trtc.support.onnx_types import BF16, BOOL, F16, F32, I8, I32, I64, U8
from trtc.support.progress import Progress

if TYPE_CHECKING:
    import onnx_ir as ir

# TensorRT ships no type stubs.
Tensor = Any
Layer = Any

_TYPE_NAMES = {
    F32: "FLOAT",
    F16: "HALF",
    BF16: "BF16",
    I8: "INT8",
    I32: "INT32",
    I64: "INT64",
    U8: "UINT8",
    BOOL: "BOOL",
}
_QUICK_KERNELS = 2


def why_cannot_build(target: str | Target) -> str | None:
    """What keeps this machine from building engines for `target`. It does not load TensorRT."""
    try:
        release = release_for(target)
    except TrtcError as error:
        return str(error)
    if times_kernels(release) and not has_gpu():
        return f"{release} needs a GPU to build, and there is none here"
    return None


def times_kernels(release: Release) -> bool:
    """Whether the builder tries kernels out, for which it needs a GPU and keeps a timing cache."""
    return not release.rtx


@functools.lru_cache(maxsize=None)
def load_api(release: Release) -> Api:
    return Api(release)


class Api(Library):
    def __init__(self, release: Release) -> None:
        super().__init__(release)
        self.is_strongly_typed = hasattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        self.has_precision_flags = hasattr(self.trt.BuilderFlag, "FP16") and not release.rtx
        self.has_cumulative = hasattr(self.trt.INetworkDefinition, "add_cumulative")
        self.has_int8_constants = self.is_strongly_typed

    # Types

    def stored(self, dtype: ir.DataType) -> ir.DataType:
        """The type in which this release holds `dtype`."""
        return type(dtype)(I32) if dtype == I64 and not self.release.has_int64 else dtype

    def dtype(self, dtype: ir.DataType) -> Any:
        found = getattr(self.trt.DataType, _TYPE_NAMES.get(self.stored(dtype), ""), None)
        if found is None:
            raise TrtcError(f"{self.release} has no {dtype.name.lower()}")
        return found

    def weights(self, array: Array) -> Any:
        """A view of a contiguous array, which must outlive the build."""
        if array.dtype.name == "bfloat16":
            return self.trt.Weights(self.trt.DataType.BF16, array.ctypes.data, array.size)
        return self.trt.Weights(array.view(array.dtype.type))  # the bindings know only the plain dtype objects

    # Layers

    def add_cast(self, network: Any, tensor: Tensor, dtype: ir.DataType) -> Layer:
        if self.is_strongly_typed:
            return network.add_cast(tensor, self.dtype(dtype))
        return self._typed(network.add_identity(tensor), dtype)

    def add_fill(self, network: Any, shape: Sequence[int], operation: str, dtype: ir.DataType) -> Layer:
        arguments = shape, getattr(self.trt.FillOperation, operation)
        if self.is_strongly_typed:
            return network.add_fill(*arguments, self.dtype(dtype))
        return self._typed(network.add_fill(*arguments), dtype)

    def add_quantization(self, network: Any, kind: str, tensor: Tensor, scale: Tensor, dtype: ir.DataType) -> Layer:
        """`kind` is quantize or dequantize."""
        return getattr(network, f"add_{kind}")(tensor, scale, *([self.dtype(dtype)] if self.is_strongly_typed else []))

    def mark_output(self, network: Any, tensor: Tensor, dtype: ir.DataType) -> None:
        network.mark_output(tensor)
        if not self.is_strongly_typed:
            tensor.dtype = self.dtype(dtype)

    def _typed(self, layer: Layer, dtype: ir.DataType) -> Layer:
        if layer is not None:
            layer.set_output_type(0, self.dtype(dtype))
        return layer

    # Building

    @functools.cached_property
    def builder(self) -> Any:
        try:
            return self.trt.Builder(self.logger)
        except (TypeError, RuntimeError):  # how the bindings report a null builder
            raise self.failure("cannot start") from None

    def create_network(self, weakly_typed: bool = False) -> Any:
        """`weakly_typed` is as trtexec has it by default, on the releases that still can be."""
        flags = self.trt.NetworkDefinitionCreationFlag
        if weakly_typed and self.is_strongly_typed and self.has_precision_flags:
            return self.builder.create_network(0)
        return self.builder.create_network(
            1 << int(flags.STRONGLY_TYPED if self.is_strongly_typed else flags.EXPLICIT_BATCH)
        )

    def follow_shapes(self, config: Any) -> None:
        """Have 8.5 run its fused layers at the shapes that it is given, and not at the largest of the profile."""
        config.set_preview_feature(self.trt.PreviewFeature.FASTER_DYNAMIC_SHAPES_0805, True)

    def attach_cache(self, config: Any, earlier: bytes) -> Any:
        """A timing cache that is damaged, or from another release or GPU, only costs time: an empty one replaces it."""
        for content in (earlier, b"") if times_kernels(self.release) else ():
            cache = config.create_timing_cache(content)
            attached = cache is not None and config.set_timing_cache(cache, False)
            self.errors.clear()
            if attached:
                return cache
        return None

    def skip_tuning(self, config: Any) -> object:
        """Take the first kernels that fit, and not the fastest. The result must outlive the build."""
        if hasattr(config, "builder_optimization_level"):
            config.builder_optimization_level = 0
            return None

        def select(layer: Any, kernels: Sequence[Any]) -> list[int]:
            ports = range(layer.num_inputs + layer.num_outputs)
            firsts: dict[int, int] = {}  # of each family of kernels, since one family may not run
            for index, kernel in enumerate(kernels):
                family = kernel.algorithm_variant.implementation
                formats = (kernel.get_algorithm_io_info(port).tensor_format for port in ports)
                if family not in firsts and all(each == self.trt.TensorFormat.LINEAR for each in formats):
                    firsts[family] = index
            return list(firsts.values())[:_QUICK_KERNELS] or list(range(len(kernels)))[:_QUICK_KERNELS]

        selector = self.implement("IAlgorithmSelector", select_algorithms=select, report_algorithms=lambda *_: None)
        config.algorithm_selector = selector
        return selector

    def watch(self, config: Any, progress: Progress) -> object:
        """Report the builder's phases, on releases that tell. The result must outlive the build."""
        if not hasattr(self.trt, "IProgressMonitor"):
            return None
        phases: dict[str, list[int]] = {}  # steps done and in all, outermost first

        def start(name: str, parent: str | None, steps: int) -> None:
            phases[name] = [0, max(steps, 1)]

        def step(name: str, index: int) -> bool:
            if name in phases:
                phases[name][0] = index + 1
            fraction = 0.0
            for done, steps in reversed(phases.values()):
                fraction = min((done + fraction) / steps, 1.0)
            progress("building", fraction)
            return True

        monitor = self.implement(
            "IProgressMonitor", phase_start=start, step_complete=step, phase_finish=lambda name: phases.pop(name, None)
        )
        config.progress_monitor = monitor
        return monitor

    def waits_on_device(self, network: Any) -> bool:
        """Whether a run stops to read a condition or a count from the device, which a CUDA graph cannot do."""
        # The bindings give a layer its own class only as it is added, so a trip limit shows its kind by its type.
        return any(
            layer.type.name in ("CONDITION", "NMS", "NON_ZERO")
            or (layer.type.name == "TRIP_LIMIT" and reads_type(layer, self.trt.bool))
            for layer in network
        )


def reads_type(layer: Layer, dtype: Any) -> bool:
    inputs = (layer.get_input(index) for index in range(layer.num_inputs))
    return any(tensor is not None and tensor.dtype == dtype for tensor in inputs)

"""A stand-in for TensorRT's runtime, on `FakeCuda`. An engine is a stage's ONNX in onnxruntime, and it reads and writes
only through the addresses that are bound. It tests trtc's runner, and says nothing about TensorRT."""

import copy
from types import SimpleNamespace

import attrs
import numpy as np
import onnx

from fake_cuda import DEVICE_END, FakeCuda
from trtc.runtime.cuda import Stream
from trtc.runtime.devices import Release
from trtc.runtime.driver import Driver
from trtc.runtime.engine_runner import load_on
from trtc.runtime.host import Reference
from trtc.runtime.manifest import by_profile, read_manifest
from trtc.runtime.model import Model
from trtc.runtime.tensorrt import Library, shadowed_input

KERNEL_TIME = 2  # milliseconds


class FakeLibrary(Library):
    def __init__(self, version=(10, 3), is_integrated=False):
        self.release, self.logger, self.errors = Release(version), None, []
        self.cuda, self.engines = FakeCuda(is_integrated), {}  # by plan
        self.copies = 0  # of engines, which each take the weights again
        self.driver = Driver(self.cuda)
        self.trt = SimpleNamespace(
            Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=self._deserialize),
            TensorLocation=SimpleNamespace(HOST="host"),
            TensorIOMode=SimpleNamespace(INPUT="input"),
            IOutputAllocator=object,
            IProfiler=object,
        )

    def _deserialize(self, plan):
        if not isinstance(plan, Engine):
            return self.engines.get(plan)
        self.copies += 1
        (engine := copy.copy(plan)).contexts = []
        return engine

    def fail(self, message):
        self.errors.append(message)
        return False


def load_on_fake_gpu(folder, api=None, cuda_graphs=True, contexts=1, **engine_options):
    """As `trtc.load` gives a folder whose engines are built."""
    api, manifest = api or FakeLibrary(), read_manifest(folder)
    paths = [stage.onnx_in(folder) for stage in manifest.stages]
    for stage, path in zip(manifest.stages, paths):
        api.engines[path.read_bytes()] = Engine(api, onnx.load(path), stage, **engine_options)
    manifest = attrs.evolve(manifest, stages=[attrs.evolve(each, cuda_graph=True) for each in manifest.stages])
    return Model(manifest, load_on(api, Stream(api.driver), paths, manifest, cuda_graphs), "tensorrt", None, contexts)


class Engine:
    """`data_dependent` outputs need an allocator, and those `on_host` are shape tensors."""

    def __init__(self, api, model, stage, data_dependent=(), on_host=()):
        self.api, self.reference, self.data_dependent = api, Reference(model, threads=1), data_dependent
        self.outputs = [each.name for each in stage.outputs]
        self.inputs = {shadowed_input(x.name) if x.name in self.outputs else x.name: x for x in stage.inputs}
        self.on_host = {*on_host, *(name for name, each in self.inputs.items() if each.values)}
        self.profiles = [dict(zip(self.inputs, each.values())) for each in by_profile(stage.engine_inputs)]
        declared = self.inputs | dict(zip(self.outputs, stage.outputs))
        narrow = {"int64": "int32"} if api.release.version < (9,) else {}
        self.dtypes = {name: np.dtype(narrow.get(each.dtype, each.dtype)) for name, each in declared.items()}
        self.names, self.contexts = list(declared), []
        self.num_io_tensors, self.num_optimization_profiles = len(self.names), len(self.profiles)

    def compute(self, feed):
        return self.reference.run({x.name: feed[name].astype(x.dtype) for name, x in self.inputs.items()})

    def create_execution_context(self):
        is_dynamic = len(self.profiles) > 1 or any(-1 in self.get_tensor_shape(name) for name in self.inputs)
        assert self.api.release.version >= (10,) or not (is_dynamic and self.contexts), "the profile is taken"
        self.contexts.append(Context(self))
        return self.contexts[-1]

    def serialize(self):
        return self

    def get_tensor_name(self, index):
        return self.names[index]

    def get_binding_index(self, name):
        return self.names.index(name)

    def get_tensor_location(self, name):
        return "host" if name in self.on_host else "device"

    def get_tensor_mode(self, name):
        return "input" if name in self.inputs else "output"

    def get_tensor_dtype(self, name):
        return self.dtypes[name]

    def get_tensor_shape(self, name, profile=0):
        extent = self.profiles[profile][name]
        return tuple(lo if lo == hi else -1 for lo, hi in zip(extent.min, extent.max))


class Context:
    def __init__(self, engine):
        self.engine, self.api, self.cuda = engine, engine.api, engine.api.cuda
        self.addresses, self.allocators, self.profiler = {}, {}, None
        self.fault = None  # what the next enqueue logs as it fails
        self.waits = False  # whether an enqueue waits for the stream, as that of a loop does
        self.set_optimization_profile_async(0, None)

    def set_optimization_profile_async(self, profile, stream):
        if profile >= len(self.engine.profiles):
            return self.api.fail("there is no such profile")
        self.profile, self._is_warm = profile, False
        self.shapes = {name: self.engine.get_tensor_shape(name, profile) for name in self.engine.inputs}
        return True

    def set_input_shape(self, name, shape):
        extent = self.engine.profiles[self.profile][name]
        if not all(lo <= n <= hi for lo, n, hi in zip(extent.min, shape, extent.max, strict=True)):
            return self.api.fail("the shape is outside the profile")
        self.shapes[name], self._is_warm = shape, False
        return True

    def set_tensor_address(self, name, address):
        assert address and (name in self.engine.on_host or address > DEVICE_END or address % 256 == 0)
        self.addresses[name] = address

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator

    def get_tensor_shape(self, name):
        assert self.api.release.version >= (8, 6) or self.profile == 0, "8.5 would answer for its first profile"
        return self._shape(name)

    def set_binding_shape(self, binding, shape):
        return self.set_input_shape(self._bound_name(binding), shape)

    def set_shape_input(self, binding, values):
        return self._bound_name(binding) in self.engine.on_host

    def get_binding_shape(self, binding):
        return self._shape(self._bound_name(binding))

    def execute_async_v3(self, stream):
        cuda, engine = self.cuda, self.engine
        cuda.calls.append("enqueue")
        assert self._is_warm or cuda.capture is None, "the first enqueue after a change of shapes cannot be captured"
        if fault := self.fault:
            self.fault = None
            return self.api.fail(fault)
        if (self.waits or engine.data_dependent) and not cuda.synchronize():
            return self.api.fail("it cannot wait during a capture")
        # The kernel keeps what holds now, whenever it runs.
        self._is_warm, addresses, shapes, on_host = True, dict(self.addresses), dict(self.shapes), self._shape_tensors()

        def compute():
            on_device = (name for name in engine.inputs if name not in on_host)
            return engine.compute(on_host | {name: self._view(name, addresses, shapes[name]) for name in on_device})

        def kernel():
            cuda.clock += KERNEL_TIME
            for name, result in compute().items():
                if name not in engine.on_host:
                    self._view(name, addresses, result.shape)[...] = result

        for name in engine.data_dependent:
            result = compute()[name]
            addresses[name] = self.allocators[name].reallocate_output_async(name, 0, result.nbytes, 256, stream)
            if not addresses[name]:
                return self.api.fail("the allocator gave no memory")
            self.allocators[name].notify_shape(name, result.shape)
        for name in engine.on_host.intersection(engine.outputs):  # the host writes these, so no graph does
            result = self._from_shapes()[name]
            self._view(name, addresses, result.shape)[...] = result
        if self.profiler:
            self.profiler.report_layer_time("kernel", KERNEL_TIME)
        cuda.enqueue(kernel)
        return True

    def _view(self, name, addresses, shape):
        memory = self.cuda.pinned if name in self.engine.on_host else None
        return self.cuda.array(addresses[name], shape, self.engine.dtypes[name], memory)

    def _shape_tensors(self):
        names = self.engine.on_host.intersection(self.engine.inputs)
        return {name: self._view(name, self.addresses, self.shapes[name]).copy() for name in names}

    def _from_shapes(self):
        """The outputs, as far as the input shapes and shape tensors decide them."""
        ones = {name: np.ones(shape) for name, shape in self.shapes.items()}
        return self.engine.compute(ones | self._shape_tensors())

    def _shape(self, name):
        shape = self._from_shapes()[name].shape
        return (-1,) * len(shape) if name in self.engine.data_dependent else shape

    def _bound_name(self, binding):
        profile, index = divmod(binding, self.engine.num_io_tensors)
        assert profile == self.profile, "the binding is another profile's"
        return self.engine.names[index]

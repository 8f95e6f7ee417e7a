"""Run as a script, with one release's real Python bindings importable: prints what trtc uses and they lack.

The libraries behind the bindings are empty, so no object can be made. Stand-ins take their place, which have only the
attributes of the real class, take only the real numbers of arguments, and return what the real signature says.
"""

import json
import re
import sys
import tempfile
import types
from pathlib import Path

import tensorrt_bindings as real
from converter_cases import CASES

from trtc.backend.tensorrt.builder import BuildOptions, build_engine
from trtc.bench.harness import Trial, write_folder
from trtc.onnx_io.lift import lift
from trtc.pipeline.blockers import find_blockers
from trtc.runtime.manifest import read_manifest
from trtc.targets import find_target

SIGNATURE = re.compile(r"^\s*(?:\d+\. )?\w*\((self: .*|arg0: .*)\) -> (.*)$", re.MULTILINE)
VALUES = {"bool": True, "int": 1, "float": 1.0, "str": "", "None": None, "Dims": (), "DataType": real.float32}
STATE = {"is_shape_tensor": False, "is_network_input": False, "is_network_output": False, "num_inputs": 0}
used, lacking = set(), set()


def require(kind, name):
    used.add(full := f"{kind.__name__}.{name}")
    if not hasattr(kind, name):
        lacking.add(full)
    return getattr(kind, name, None)


def result_of(text):
    name = re.split(r"::|\.", text)[-1]
    if name in VALUES:
        return VALUES[name]
    kind = getattr(real, name, object)
    return next(iter(kind.__members__.values())) if hasattr(kind, "__members__") else StandIn(kind)


def takes(parameters, count):
    names = re.findall(r"(?:^|, )(\w+): ", parameters)
    return len(names) - parameters.count(" = ") <= count + 1 <= len(names)


class StandIn:
    def __init__(self, kind):
        vars(self).update(kind=kind, layers=[], inputs=[], state=dict(STATE))

    def __getattr__(self, name):
        if not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__}.{name}")
        found = require(self.kind, name)
        if isinstance(found, property):
            return self.state[name] if name in self.state else result_of(SIGNATURE.search(found.fget.__doc__)[2])

        def call(*arguments):
            signatures = SIGNATURE.findall(found.__doc__)
            results = [result for parameters, result in signatures if takes(parameters, len(arguments))]
            if not results:
                lacking.add(f"{self.kind.__name__}.{name} with {len(arguments)} arguments")
            result = result_of((results or [signatures[0][1]])[0])
            if name.startswith("add_") and isinstance(result, StandIn) and issubclass(result.kind, real.ILayer):
                self.layers.append(result)
            if self.kind is real.INetworkDefinition and name == "add_input":  # which the profile is matched with
                result.state.update(name=arguments[0], shape=arguments[2])
                self.inputs.append(result)
                self.state["num_inputs"] = len(self.inputs)
            return self.inputs[arguments[0]] if name == "get_input" and self.inputs else result

        return call

    def __setattr__(self, name, value):
        if name == "__class__":
            vars(self)["kind"] = value
        elif (found := require(self.kind, name)) and found.fset is None:
            lacking.add(f"a setter of {self.kind.__name__}.{name}")

    def __iter__(self):
        return iter(self.layers)

    def __bytes__(self):
        return b""


def standing_in():
    module = types.ModuleType("tensorrt")
    vars(module).update(vars(real), init_libnvinfer_plugins=lambda *_: real.init_libnvinfer_plugins)
    vars(module).update(Builder=lambda *_: StandIn(real.Builder), OnnxParser=lambda *_: StandIn(real.OnnxParser))
    return module


def build_everything(scratch):
    target = find_target("native")
    for name, case in CASES.items():
        missing = (each for each in find_blockers(lift(case.model(), target)) if "operator is not" in each.reason)
        if target.releases[0].version < case.since or any(missing):
            continue
        write_folder(
            Trial(case.write(scratch / name), "direct", "native", compiles=False), folder := scratch / f"{name}.trtc"
        )
        every_option = BuildOptions(parser=True, quick=True, tf32=True, workspace=1, fp16_anywhere=True)
        for options in (BuildOptions(), every_option) if name in ("half", "quantized") else (BuildOptions(),):
            try:
                build_engine(folder / "model.onnx", read_manifest(folder).stages[0].inputs, target, options)
            except AttributeError as error:
                lacking.add(str(error))


def every_name():
    kinds = [real, *(each for each in vars(real).values() if isinstance(each, type))]
    return {name for kind in kinds for name in dir(kind)}


if __name__ == "__main__":
    sys.modules["tensorrt"] = standing_in()
    with tempfile.TemporaryDirectory() as scratch:
        build_everything(Path(scratch))
    print(json.dumps({"used": sorted(used), "lacking": sorted(lacking), "names": sorted(every_name())}))

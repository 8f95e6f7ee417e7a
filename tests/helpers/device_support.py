"""A device whose engines are ONNX models in onnxruntime, with faults put in. It tests how builds are judged and
repaired, and says nothing about TensorRT: the tests marked `gpu` do."""

import numpy as np
import onnx
import onnx_ir as ir

from trtc.backend.tensorrt.builder import BuildOptions, Built
from trtc.backend.tensorrt.building.engines import Engines
from trtc.backend.tensorrt.building.host import Host
from trtc.backend.tensorrt.building.session import Session
from trtc.onnx_io.typed_feeds import model_feeds
from trtc.runtime.host import Reference
from trtc.runtime.manifest import read_manifest
from trtc.support.progress import silent


class HostDevice:
    def __init__(self, spoil=None, took=len):
        """`spoil(graph, options)` changes a model as it is built, and `took(nodes)` is an engine's time."""
        self.spoil, self.took, self.builds = spoil, took, []

    def build(self, model, stage, options, progress):
        self.builds.append(stage.name)
        loaded = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(model)))
        if self.spoil:
            self.spoil(loaded.graph, options)
        return Built(ir.to_proto(loaded).SerializeToString(), b"", True, [])

    def check_can_run(self):
        pass

    def run(self, plan, stage, feed):
        typed = {each.name: np.asarray(feed[each.name], each.dtype) for each in stage.inputs}
        return Reference(onnx.load_from_string(plan.read_bytes()), threads=1).run(typed)

    def time(self, plan, stage, feed):
        return self.took(onnx.load_from_string(plan.read_bytes()).graph.node)


def named(graph, name):
    return next((node for node in graph if node.name == name), None)


def negate(node):
    """Makes the node's first operand wrong."""
    wrong = ir.node("Neg", node.inputs[:1], name=f"{node.name}.wrong", outputs=[ir.Value(name=f"{node.name}.wrong")])
    node.graph.insert_before(node, wrong)
    node.replace_input_with(0, wrong.outputs[0])


def build_on(device, folder, inputs=None, accuracy=None, tuning=(), processors=None, **settings):
    """The stages, as the manifest would have them."""
    manifest = read_manifest(folder)
    (scratch := folder.with_name("scratch")).mkdir(exist_ok=True)
    engines = Engines(Host(folder, manifest), device, BuildOptions(), scratch, silent)
    session = Session(engines, model_feeds(manifest, inputs), accuracy, tuning, processors, **settings)
    return [each.stage for each in session.run(True)]

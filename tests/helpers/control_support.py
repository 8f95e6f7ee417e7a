"""What the tests of control flow share."""

import tempfile

import numpy as np
import onnx_ir as ir

import trtc
from support import HAS_RTX, assert_same, run


def compiled_ops(model, feeds, target="orin", **settings):
    """Compile, compare on `feeds`, build both ways if that is possible here, and list the operators, nested ones too."""
    result = trtc.compile(model, target, inputs=[{k: np.asarray(v) for k, v in f.items()} for f in feeds], **settings)
    assert result.manifest.verification.verified
    with tempfile.TemporaryDirectory() as folder:
        result.save(f"{folder}/out")
        loaded = trtc.load(f"{folder}/out", backend="onnxruntime")
        for feed in feeds:
            assert_same(list(loaded.run(feed).values()), run(model, **feed))
        if target == "rtx" and HAS_RTX:
            from trtc.backend.tensorrt import build_folder

            for parser in (False, True):
                build_folder(f"{folder}/out", parser=parser, in_process=True)
        stages = [ir.load(f"{folder}/out/{stage.onnx}") for stage in result.manifest.stages]
    return [node.op_type for stage in stages for node in stage.graph.all_nodes()]

"""What the tests of control flow share."""

import tempfile

import numpy as np

from support import HAS_RTX, compiled_alike
from trtc.backend.tensorrt import build_folder


def compiled_ops(model, feeds, target="orin", **settings):
    """The operators that `compiled_alike` gives, nested ones too, once they build both ways if that is possible here."""
    inputs = [{name: np.asarray(x) for name, x in feed.items()} for feed in feeds]
    result = compiled_alike(model, *feeds, target=target, inputs=inputs, **settings)
    if target == "rtx" and HAS_RTX:
        with tempfile.TemporaryDirectory() as folder:
            result.save(f"{folder}/out")
            for parser in (False, True):
                build_folder(f"{folder}/out", parser=parser, recover=False, in_process=True)
    return [node.op_type for stage in result.stages for node in stage.graph.all_nodes()]

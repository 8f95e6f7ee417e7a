"""NonMaxSuppression in the one form whose rows TensorRT gives as ONNX does."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtc.ir.nodes import operand
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize("NonMaxSuppression")
def suppress_class_by_class(b: Edit, node: ir.Node) -> Results:
    """Make each class an image of its own, since rows are ordered by image and then by score."""
    boxes, scores, most, overlap, threshold = (operand(node, index) for index in range(5))
    images, classes, count = b.shape(scores)
    objection = b.program.objection(node)
    if (classes == 1 and threshold is not None) or (objection and objection.is_missing):
        return None
    assert scores is not None
    limits = [most or [0], overlap or [0.0], threshold or np.array([np.finfo(np.float32).min])]
    if classes == 1:
        return b.copy(node, [boxes, scores, *limits])
    copies = b.reshape(b.Expand(b.Unsqueeze(boxes, [1]), [1, classes, 1, 1]), [images * classes, count, 4])
    (rows,) = b.copy(node, [copies, b.reshape(scores, [images * classes, 1, count]), *limits])
    pair, box = (b.Gather(rows, [column], axis=1) for column in (0, 2))
    image = b.Div(pair, classes)
    return b.Concat(image, b.Sub(pair, b.Mul(image, classes)), box, axis=1)

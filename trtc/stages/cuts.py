"""What cutting has added to a program, beside its nodes."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.manifest import Trim


@attrs.define
class Cuts:
    """Sizes and counts are further outputs of the graph, so that no rewrite can remove what the runtime checks."""

    sizes: list[ir.Value] = attrs.field(factory=list)  # the results of the ReadBack nodes
    extra_outputs: list[ir.Value] = attrs.field(factory=list)
    trims: dict[ir.Value, Trim] = attrs.field(factory=dict)  # by the model's output

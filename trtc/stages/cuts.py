"""What the runtime does for a program, beside running its nodes."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.bounds.guards import Guards
from trtc.manifest import Trim


@attrs.define
class Cuts:
    """Sizes, counts and flags are further outputs of the graph, so that no rewrite can remove what is checked."""

    sizes: list[ir.Value] = attrs.field(factory=list)  # the results of the ReadBack nodes
    extra_outputs: list[ir.Value] = attrs.field(factory=list)
    trims: dict[ir.Value, Trim] = attrs.field(factory=dict)  # by the model's output
    guards: Guards = attrs.field(factory=Guards)

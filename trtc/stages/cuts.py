"""What the runtime does for a program, beside running its nodes."""

from __future__ import annotations

import attrs
import onnx_ir as ir

from trtc.runtime.manifest import Flag, Trim, ValueRange


@attrs.define
class Guards:
    """What has been put in place to enforce preconditions."""

    ranges: dict[str, ValueRange] = attrs.field(factory=dict)  # by input
    flags: list[Flag] = attrs.field(factory=list)
    done: set[str] = attrs.field(factory=set)  # the passes that have run, as each adds its checks once

    def restrict(self, name: str, added: ValueRange) -> None:
        self.ranges[name] = self.ranges[name].intersected(added) if name in self.ranges else added


@attrs.define
class Cuts:
    """Sizes, counts and flags are further outputs of the graph, so that no rewrite can remove what is checked."""

    sizes: list[ir.Value] = attrs.field(factory=list)  # the results of the ReadBack nodes
    extra_outputs: list[ir.Value] = attrs.field(factory=list)
    trims: dict[ir.Value, Trim] = attrs.field(factory=dict)  # by the model's output
    guards: Guards = attrs.field(factory=Guards)

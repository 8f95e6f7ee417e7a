"""What a fix adds to the network, counted from the nodes that replaced the illegal one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

import attrs
import onnx_ir as ir

from trtc.analysis.work import PRODUCTS, RECURRENT
from trtc.ir.nodes import READ_BACK, is_anchor, op_of, walk
from trtc.rewrite.program import Program

_MANY_NODES = 20  # a normalization or an activation decomposes into fewer
_LOOPS = RECURRENT | {"Loop", "Scan"}


@attrs.frozen
class Cost:
    nodes: int = 0  # without shape arithmetic; a node that replaces several counts as a fraction for each
    added_matmuls: int = 0  # MatMul and Conv layers, where the node was one
    added_loops: int = 0
    added_read_backs: int = 0  # sizes that the host reads between two stages

    def remarks(self) -> list[str]:
        """What is large enough to matter for speed."""
        material = {
            "adds an engine, after a device-to-host copy": self.added_read_backs,
            "adds a Loop": self.added_loops,
            f"{self.added_matmuls + 1} MatMul/Conv layers in place of 1": self.added_matmuls,
            f"{self.nodes} nodes in place of 1": self.nodes >= _MANY_NODES,
        }
        return [words for words, applies in material.items() if applies]


def costs(program: Program, names: Collection[str], original_ops: Mapping[str, str]) -> dict[str, Cost]:
    """For each of these nodes of the original. `original_ops` has every node's operator, by name."""
    descendants: dict[str, list[ir.Node]] = defaultdict(list)
    for node in walk(program.graph):
        if op_of(node) == READ_BACK or not (is_anchor(node) or program.fact(node.outputs[0]).content):
            for name in program.sources[node]:
                descendants[name].append(node)

    def added(name: str, ops: Collection[str]) -> int:
        # The first source is the node at which the rewrite fired. The others only went with it.
        now = [node for node in descendants[name] if op_of(node) in ops and program.sources[node][0] == name]
        return max(len(now) - sum(original_ops.get(each) in ops for each in program.sources.of(now)), 0)

    return {
        name: Cost(
            nodes=round(sum(1 / len(program.sources[node]) for node in descendants[name])),
            added_matmuls=added(name, PRODUCTS) if original_ops.get(name) in PRODUCTS else 0,
            added_loops=added(name, _LOOPS),
            added_read_backs=added(name, [READ_BACK]),
        )
        for name in names
    }

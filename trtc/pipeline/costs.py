"""What a fix adds to the network, counted from the nodes that replaced the illegal one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping

import attrs

from trtc.ir.nodes import READ_BACK, is_anchor, op_of, walk
from trtc.ir.traits import GEMMS, RECURRENT
from trtc.rewrite.program import Program

_MANY_NODES = 20  # a normalization or an activation decomposes into fewer
_LOOPS = RECURRENT | {"Loop", "Scan"}  # TensorRT runs each as a loop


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


def costs(program: Program, replaced: Mapping[str, str]) -> dict[str, Cost]:
    """For nodes of the original, each given by its name and operator."""
    shares: dict[str, float] = defaultdict(float)
    built: dict[str | None, list[str]] = defaultdict(list)  # a new node has the name of the one that it was built for
    for node in walk(program.graph):
        built[node.name].append(op_of(node))
        if not is_anchor(node) and program.fact(node.outputs[0]).content is None:
            for name in (sources := program.sources[node]):
                shares[name] += 1 / len(sources)

    def count(name: str, ops: Container[str]) -> int:
        return sum(op in ops for op in built[name])

    return {
        name: Cost(
            nodes=round(shares[name]),
            added_matmuls=max(count(name, GEMMS) - 1, 0) if op in GEMMS else 0,
            added_loops=0 if op in _LOOPS else count(name, _LOOPS),
            added_read_backs=count(name, [READ_BACK]),
        )
        for name, op in replaced.items()
    }

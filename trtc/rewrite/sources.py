"""Which nodes of the original model each node comes from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir


class Sources:
    """A node that no rewrite has touched comes from the node of its own name."""

    def __init__(self) -> None:
        self._names: dict[ir.Node, tuple[str, ...]] = {}

    def __getitem__(self, node: ir.Node) -> tuple[str, ...]:
        return self._names.get(node) or (node.name or "",)

    def __setitem__(self, node: ir.Node, names: Iterable[str]) -> None:
        self._names[node] = tuple(dict.fromkeys(names))

    def of(self, nodes: Iterable[ir.Node]) -> list[str]:
        return list(dict.fromkeys(name for node in nodes for name in self[node]))

    def hand_on(self, replaced: Sequence[ir.Node], built: Sequence[ir.Node]) -> None:
        """A copy has the sources of its model already. The other new nodes share those that no copy took."""
        copies = [node for node in built if node in self._names]
        taken = set(self.of(copies))
        left = tuple(name for name in self.of(replaced) if name not in taken)
        if fresh := [node for node in built if node not in self._names]:
            self._names.update(dict.fromkeys(fresh, left or self[replaced[0]]))
        elif copies:
            self[copies[-1]] = (*self[copies[-1]], *left)

    def forget(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            self._names.pop(node, None)

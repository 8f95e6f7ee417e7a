"""Finding the nodes at which an engine goes wrong.

An engine is built that also gives the tensors at a few dozen cuts through the graph. The host then computes each
segment between two cuts from the engine's own values at the first, so a segment's error is its own, and one build
judges all of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import attrs
import numpy as np
import onnx_ir as ir

from trtc.accuracy.deviation import deviation
from trtc.analysis.dims import Origin
from trtc.analysis.work import Work
from trtc.backend.tensorrt.building.engines import Engine
from trtc.backend.tensorrt.building.host import Host
from trtc.errors import RunError
from trtc.ir.dtypes import BOOL, F32, I32, I64
from trtc.ir.flow import reads
from trtc.ir.nodes import is_anchor, operands
from trtc.reference.cut import cut, given
from trtc.reference.running import load_reference
from trtc.support.arrays import Feed

_MOST_EXPOSED, _MOST_ELEMENTS = 64, 1 << 28
_CUTS = 24
_SUSPECT = 0.1  # of the worst segment's noise
_GROSS = 1e-2


@attrs.frozen
class Segments:
    """One stage's nodes in order, in float32, so that casts do not come between them."""

    host: Host
    stage: int
    nodes: Sequence[ir.Node]
    work: Work

    @classmethod
    def of(cls, host: Host, stage: int, feed: Feed) -> Segments:
        program = host.in_float32()[stage]
        shapes = {name: array.shape for name, array in feed.items()}
        work = Work.at(program.analysis, program.graph.inputs, shapes, {})
        return cls(host, stage, [node for node in program.graph if not is_anchor(node)], work)

    def cuts(self, within: Collection[str] | None = None) -> tuple[str, ...]:
        """The nodes to expose: all of these if they are few, or else those whose results cross the narrowest cuts."""
        known = {node.name for node in self.host.programs[self.stage].graph if node.op_type != "Cast"}
        nodes = [x for x in self.nodes if x.name in known and (within is None or x.name in within) and self._shows(x)]
        sizes = {node: sum(map(self.work.elements, node.outputs)) for node in nodes}
        if len(nodes) > _MOST_EXPOSED or sum(sizes.values()) > _MOST_ELEMENTS:
            place = {node: at for at, node in enumerate(self.nodes)}
            last_read = {value.producer(): at for at, node in enumerate(self.nodes) for value in reads(node)}
            crossing = [
                [x for x in nodes[: at + 1] if last_read.get(x, 0) > place[node]] for at, node in enumerate(nodes)
            ]
            for count in range(min(_CUTS, len(nodes)), 0, -1):
                edges = itertools.pairwise(len(nodes) * part // count for part in range(count + 1))
                chosen = {node for start, end in edges for node in min(crossing[start:end][::-1], key=len)}
                if len(chosen) <= _MOST_EXPOSED and sum(sizes[node] for node in chosen) <= _MOST_ELEMENTS:
                    break
            nodes = [node for node in nodes if node in chosen][-_MOST_EXPOSED:]
        return tuple(node.name or "" for node in nodes)

    def suspects(self, probe: Engine, feed: Feed, seen: Feed) -> list[list[ir.Node]]:
        """The segments that add the most noise, the worst first. `seen` is what `probe` gave for `feed`."""
        options = attrs.evolve(probe.options, widened=self.host.fp16_names(self.stage))
        reference = self.host.variant(self.stage, options)
        owners = {each.name: node for node, own in reference.exposed.items() for each in own if each.name in seen}
        typed = {each.name: np.asarray(feed[each.name], each.dtype) for each in probe.stage.inputs}
        forced = [value.name or "" for value in reference.model.graph.outputs if value.name in seen]
        fed_forward = cut(reference.model, forced)
        try:
            wanted = load_reference(fed_forward).run(typed | {given(name): seen[name] for name in forced})
            is_own = True
        except RunError:  # the engine's values may be indices that are out of range
            wanted, is_own = load_reference(reference.model).run(typed), False
        by_name = {node.name: node for node in self.nodes}
        ends = {name: by_name.get(node) for name, node in owners.items()}
        for value in self.nodes[0].graph.outputs if self.nodes[0].graph else ():
            ends[value.name or ""] = operands(value.producer())[0].producer()  # type: ignore[arg-type]
        noises: dict[ir.Node, float] = {}
        for name, end in ((name, end) for name, end in ends.items() if end is not None):
            counts = [each.trim for each in probe.stage.outputs if each.name == name and each.trim]
            real = tuple(x for trim in counts for x in (*[slice(None)] * trim.axis, slice(wanted[trim.count].item())))
            noises[end] = max(noises.get(end, 0.0), min(deviation(wanted[name][real], seen[name][real]).noise, _GROSS))
        worst = max(noises.values(), default=0.0)
        found = [node for node in self.nodes if noises.get(node, 0.0) >= _SUSPECT * worst > 0]
        found = sorted(found, key=lambda node: -noises[node]) if is_own else found[:1]
        return [self._segment(end, set(probe.options.exposed)) for end in found]

    def _segment(self, end: ir.Node, exposed: Collection[str]) -> list[ir.Node]:
        inside = {end}
        for node in reversed(self.nodes):
            if node in inside:
                sources = (value.producer() for value in reads(node) if self._is_data(value))
                inside.update(each for each in sources if each is not None and each.name not in exposed)
        return [node for node in self.nodes if node in inside]

    def _shows(self, node: ir.Node) -> bool:
        facts = [self.work.analysis.fact(value) for value in node.outputs]
        return all(map(self._is_data, node.outputs)) and all(
            x.shape and x.dtype in (F32, I32, I64, BOOL) for x in facts
        )

    def _is_data(self, value: ir.Value) -> bool:
        """TensorRT computes sizes on the host, and an output would make them something else."""
        fact = self.work.analysis.fact(value)
        return fact.content is None or fact.origin == Origin.DATA

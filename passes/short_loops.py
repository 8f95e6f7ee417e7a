"""A loop in an engine has a cost of its own, and nothing fuses across it. One of a few steps is better written out."""

from __future__ import annotations

import onnx_ir as ir

from trtc.idioms.regions import Loop, node_count
from trtc.ir.nodes import is_random
from trtc.passes import recurrent, unrolling
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit

_FEW_STEPS = (1, 2)  # as in a streaming model; more would make the graph, and so the build, longer
_MAX_BODY = 100  # nodes


@simplify("RNN", "GRU", "LSTM")
def short_recurrence(b: Edit, node: ir.Node) -> Results:
    """A recurrence of a step or two becomes a Loop, which is then unrolled."""
    is_short = b.shape(node.inputs[0])[0] in _FEW_STEPS and b.program.is_legal(node)
    return recurrent.recurrence_as_loop.function(b, node) if is_short else None


@simplify("Loop")
def short_loop(b: Edit, node: ir.Node) -> Results:
    """Write out a small Loop of an iteration or two."""
    loop = Loop.of(node)
    (trips,) = b.fact(loop.trips).ints or (None,)
    is_short = trips in _FEW_STEPS and node_count(loop.body) <= _MAX_BODY and not is_random(node)
    return unrolling.unroll_loop.function(b, node) if is_short else None

"""What a model computes from a constant that it repeats for each sample, such as positions from a mask of ones."""

from __future__ import annotations

import math

import onnx_ir as ir

from trtc.analysis.parallel_axes import follow
from trtc.ir.nodes import operands, producer
from trtc.ir.traits import BROADCASTING, REDUCTIONS, RESHAPES, UNARY
from trtc.rewrite.builder import Decline
from trtc.rewrite.fold import compute
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit

_MOST_ELEMENTS = 1 << 18  # that are stored for one sample
_OPS = {*BROADCASTING, *REDUCTIONS, *RESHAPES, *UNARY, "Cast", "Concat", "CumSum", "Gather", "Slice", "Transpose"}


@simplify(
    *_OPS,
    fed_by=["Expand"],
    example="""(x: f32[n, 3]) => Add(x, CumSum(Expand(2.0, [n, 3]), 1))
    reject (x: f32[n, 3]) => Add(x, CumSum(Expand(2.0, [n, 3]), 0))""",
)
def fold_repeated(b: Edit, node: ir.Node) -> Results:
    """An operator that treats every copy of a repeated constant alike is computed for one copy."""
    inputs, result = operands(node), node.outputs[0]
    repeated = {at: axis for at, value in enumerate(inputs) if (axis := _repeated_axis(b, value)) is not None}
    given = inputs[:1] if node.op_type in RESHAPES else inputs
    if not repeated or any(at not in repeated and value.const_value is None for at, value in enumerate(given)):
        return None
    if (lane := follow(b.program.analysis, node, repeated)) is None or lane.operands.keys() != repeated.keys():
        raise Decline("it does not treat the copies alike")
    shape = _of_one_copy(b, result, lane.results[0])
    if shape is None or math.prod(shape) > _MOST_ELEMENTS:
        raise Decline("one copy is too large to store, or has a dynamic dimension")
    singles = [_one_copy(b, value, repeated[at]) if at in repeated else value for at, value in enumerate(given)]
    single = b.Reshape(singles[0], shape) if node.op_type in RESHAPES else b.copy(node, singles)[0]
    array = b.array(_stored(b, single))
    is_fill = array.tobytes() == array.flat[0].tobytes() * array.size
    return b.Expand(b.constant(array.reshape(-1)[:1].reshape(()) if is_fill else array), list(b.shape(result)))


def _repeated_axis(b: Edit, value: ir.Value) -> int | None:
    """The only dynamic axis of an expanded constant, if the constant does not span it."""
    if (node := producer(value, "Expand")) is None or (stored := operands(node)[0].const_value) is None:
        return None
    shape = b.fact(value).shape or ()
    dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    own = [*[1] * (len(shape) - len(stored.shape)), *stored.shape.numpy()]
    return dynamic[0] if len(dynamic) == 1 and own[dynamic[0]] == 1 else None


def _of_one_copy(b: Edit, value: ir.Value, axis: int) -> list[int] | None:
    shape = [1 if at == axis else size for at, size in enumerate(b.shape(value))]
    known = [size for size in shape if isinstance(size, int) and size]
    return known if len(known) == len(shape) else None


def _one_copy(b: Edit, value: ir.Value, axis: int) -> ir.Value:
    shape, node = _of_one_copy(b, value, axis), value.producer()
    if node is None or shape is None or math.prod(shape) > _MOST_ELEMENTS:
        raise Decline("one copy is too large to store")
    return _stored(b, b.Expand(operands(node)[0], shape))


def _stored(b: Edit, value: ir.Value) -> ir.Value:
    if value.const_value is not None:
        return value
    if (node := value.producer()) is None or (arrays := compute(b.program, node)) is None:
        raise Decline("it cannot be computed here")
    return b.constant(arrays[0])

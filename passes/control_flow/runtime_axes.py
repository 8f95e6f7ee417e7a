"""An operator whose axes are known only at run time is computed for every choice of them."""

from __future__ import annotations

import functools
import itertools

import onnx_ir as ir

from trtc.analysis import dims
from trtc.ir.nodes import attribute, operand, operands
from trtc.ir.traits import REDUCTIONS
from trtc.passes.control_flow.select_padded import choose
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_AXES_OPERAND = {**dict.fromkeys((*REDUCTIONS, "CumSum", "CumProd", "Squeeze", "Unsqueeze"), 1), "Pad": 3, "Slice": 3}
_ORDERED = ("Pad", "Slice")  # their other operands follow the order of the axes
_MAX_CHOICES = 24


@legalize(*_AXES_OPERAND, example="(x: f32[n, 3], axes: i64[1] in -2..1) => ReduceSum(x, axes)")
def runtime_axes(b: Edit, node: ir.Node) -> Results:
    """Compute the result for each possible axis, and choose among them."""
    position = _AXES_OPERAND[node.op_type]
    axes = operand(node, position)
    if axes is None or axes.const_value is not None:
        return None
    count, shape = b.fact(axes).size, b.shape(node.inputs[0])
    if not isinstance(count, int) or not count:
        raise Decline("the number of axes is unknown")
    rank = len(shape) + count if node.op_type == "Unsqueeze" else len(shape)
    possible = [axis for axis in range(rank) if node.op_type != "Squeeze" or dims.equal(shape[axis], 1) is not False]
    arrange = itertools.permutations if node.op_type in _ORDERED else itertools.combinations
    choices = list(itertools.islice(arrange(possible, count), _MAX_CHOICES + 1))
    if node.op_type in REDUCTIONS and attribute(node, "keepdims"):  # an axis may be named twice
        choices += [fewer for size in range(count - 1, 0, -1) for fewer in itertools.combinations(possible, size)]
    if not 0 < len(choices) <= _MAX_CHOICES:
        raise Decline("its axes have too many possible values; --fix-input can freeze an input that gives them")
    given = [b.Gather(b.reshape(axes, [count]), index) for index in range(count)]

    def names(index: int, axis: int) -> ir.Value:
        return b.Or(b.Equal(given[index], axis), b.Equal(given[index], axis - rank))

    def is_chosen(choice: tuple[int, ...]) -> ir.Value:
        if node.op_type in _ORDERED:
            return functools.reduce(b.And, itertools.starmap(names, enumerate(choice)))
        return functools.reduce(b.And, (functools.reduce(b.Or, (names(i, a) for i in range(count))) for a in choice))

    def result(choice: tuple[int, ...]) -> ir.Value:
        if node.op_type == "Squeeze":  # a Gather is valid on the axes that are not chosen, too
            return functools.reduce(lambda x, axis: b.Gather(x, 0, axis=axis), choice[::-1], operands(node)[0])
        inputs = list(node.inputs)
        inputs[position] = b.constant(list(choice) if b.shape(axes) else choice[0], b.fact(axes).dtype)
        return b.copy(node, inputs)[0]

    return choose(b, [is_chosen(choice) for choice in choices[:-1]], [result(choice) for choice in choices])

"""A size that is a float ratio of others, as in "scale the shorter side to 800", is given its true limits.

TensorRT bounds each step of such a chain on its own. For `height * 800 / min(height, width)` that is so loose that the
tensors after it seem to overflow, and the build fails. Trying every size in the profile gives the exact limits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Origin, Symbol
from trtc.analysis.ops.elementwise import clamp_limits
from trtc.analysis.parallel_axes import RESHAPES
from trtc.ir.dtypes import F32, I32, I64
from trtc.ir.nodes import operands, producer
from trtc.profiles.solve import ARRAY_OPERATIONS
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, simplify
from trtc.rewrite.program import Edit
from trtc.support.arrays import Array

_MAX_TRIED = 1 << 23  # combinations of sizes
_BLOCK = 1 << 16
_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Min": np.minimum,
    "Max": np.maximum,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Sqrt": np.sqrt,
}


@simplify("Cast", example="(x: f32[n]) => Cast(Div(800, Cast(Shape(x), to=f32)), to=i64)")
def limit_float_sizes(b: Edit, node: ir.Node) -> Results:
    """Clamp a size that comes from a ratio of sizes to the least and most that it is within the profile."""
    (x,), (result,) = operands(node), node.outputs
    if b.fact(result).dtype not in (I32, I64) or not _is_float_size(b, x):
        return None
    if clamp_limits(x):
        return None
    chain = _chain(b, x)
    if not any(each.op_type == "Div" and operands(each)[1].const_value is None for each in _producers(chain)):
        return None
    used = sorted(dims.sources(*(dim for value in chain for dim in b.fact(value).content or ())), key=str)
    spans = [range(symbol.lo, b.upper(symbol.dim) + 1) for symbol in used]
    if math.prod(span.stop - span.start for span in spans) > _MAX_TRIED:
        raise Decline("there are too many sizes to try")
    extremes = np.array([_extremes(b, chain, dict(zip(used, grid))) for grid in _grids(spans)])
    if not np.all(np.abs(extremes) < dims.MAX_SIZE):
        raise Decline("it is not a size for every input")
    least, most = (np.reshape(pick(extremes, axis=(0, 1)), b.fact(x).static_shape or ()) for pick in (np.min, np.max))
    return b.copy(node, [b.Max(b.Min(x, most), least)])


def _is_float_size(b: Edit, value: ir.Value) -> bool:
    fact = b.fact(value)
    return fact.dtype == F32 and fact.origin == Origin.SHAPE and isinstance(fact.size, int) and fact.rank in (0, 1)


def _producers(values: list[ir.Value]) -> list[ir.Node]:
    return [node for value in values if (node := value.producer())]


def _chain(b: Edit, last: ir.Value) -> list[ir.Value]:
    """The floats that `last` is made of, and the sizes and constants at their start, each after its operands."""
    found: dict[ir.Value, None] = {}

    def visit(value: ir.Value) -> None:
        if value not in found:
            if value.const_value is None and b.fact(value).content is None:
                node = producer(value, *_ELEMENTWISE, *RESHAPES, "Cast", "Concat", "Gather")
                if node is None or not _is_float_size(b, value):
                    raise Decline("it is not plain arithmetic on sizes")
                for each in operands(node):
                    visit(each)
            found[value] = None

    visit(last)
    return list(found)


def _grids(spans: list[range]) -> Iterator[Sequence[Array]]:
    """Every combination of sizes, in blocks that stay in the processor's cache."""
    axes = [np.arange(span.start, span.stop) for span in spans]
    longest = max(axes, key=len, default=np.zeros(1))
    blocks = min(math.ceil(math.prod(map(len, spans)) / _BLOCK), len(longest))
    for part in np.array_split(longest, blocks):
        yield np.meshgrid(*(part if axis is longest else axis for axis in axes), indexing="ij", sparse=True)


def _extremes(b: Edit, chain: list[ir.Value], grid: dict[Symbol, Array]) -> list[list[Array]]:
    """The least and the most that each element of the chain's last value is."""
    elements: dict[ir.Value, list[Array]] = {}
    with np.errstate(all="ignore"):
        for value in chain:
            elements[value] = _elements(b, value, elements, grid)
    return [[each.min() for each in elements[chain[-1]]], [each.max() for each in elements[chain[-1]]]]


def _elements(b: Edit, value: ir.Value, known: dict[ir.Value, list[Array]], grid: dict[Symbol, Array]) -> list[Array]:
    """Each element of `value`, for every combination of sizes."""
    if value.const_value is not None:
        return list(b.array(value).ravel())
    if (content := b.fact(value).content) is not None:
        return [np.asarray(dims.evaluate(dim, grid, ARRAY_OPERATIONS)) for dim in content]
    (node,) = _producers([value])
    given = [known[each] for each in operands(node)]
    if node.op_type == "Concat":
        return [element for each in given for element in each]
    if node.op_type == "Gather":
        return [given[0][index] for index in b.ints(node.inputs[1])]
    if (function := _ELEMENTWISE.get(node.op_type)) is None:
        return [each.astype(np.float32, copy=False) for each in given[0]]
    columns = zip(*(each * (max(map(len, given)) // len(each)) for each in given))
    return [function(*each) if len(each) == 1 else functools.reduce(function, each) for each in columns]

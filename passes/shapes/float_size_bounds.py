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
from trtc.ir.dtypes import F32, I32, I64
from trtc.ir.flow import upstream
from trtc.ir.nodes import operands, producer
from trtc.ir.traits import UNARY
from trtc.passes.shapes.float_sizes import Interpreter, each_element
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
    chain = upstream([x], lambda each: _is_float_size(b, each.outputs[0]) and b.fact(each.outputs[0]).content is None)
    if all(operands(division)[1].const_value is not None for value in chain if (division := producer(value, "Div"))):
        return None
    used = sorted(dims.sources(*(dim for value in chain for dim in b.fact(value).content or ())), key=str)
    spans = [range(symbol.lo, b.upper(symbol.dim) + 1) for symbol in used]
    if math.prod(span.stop - span.start for span in spans) > _MAX_TRIED:
        raise Decline("there are too many sizes to try")
    extremes = np.array([_OnGrid(b, dict(zip(used, grid))).extremes(x) for grid in _grids(spans)])
    if not np.all(np.abs(extremes) < dims.MAX_SIZE):
        raise Decline("it is not a size for every input")
    least, most = (np.reshape(pick(extremes, axis=(0, 1)), b.fact(x).static_shape or ()) for pick in (np.min, np.max))
    return b.copy(node, [b.Max(b.Min(x, most), least)])


def _is_float_size(b: Edit, value: ir.Value) -> bool:
    fact = b.fact(value)
    return fact.dtype == F32 and fact.origin == Origin.SHAPE and isinstance(fact.size, int) and fact.rank in (0, 1)


def _grids(spans: list[range]) -> Iterator[Sequence[Array]]:
    """Every combination of sizes, in blocks that stay in the processor's cache."""
    axes = [np.arange(span.start, span.stop) for span in spans]
    longest = max(axes, key=len, default=np.zeros(1))
    blocks = min(math.ceil(math.prod(map(len, spans)) / _BLOCK), len(longest))
    for part in np.array_split(longest, blocks):
        yield np.meshgrid(*(part if axis is longest else axis for axis in axes), indexing="ij", sparse=True)


class _OnGrid(Interpreter):
    """A number is an array, with its float32 value for each combination of sizes."""

    operators = _ELEMENTWISE

    def __init__(self, b: Edit, grid: dict[Symbol, Array]) -> None:
        super().__init__(b)
        self._grid = grid

    def extremes(self, value: ir.Value) -> list[list[Array]]:
        """The least and the most that each element is."""
        with np.errstate(all="ignore"):
            elements = self.elements(value).ravel()
        return [[each.min() for each in elements], [each.max() for each in elements]]

    def leaf(self, value: ir.Value, depth: int) -> Array | None:
        if value.const_value is not None:
            return each_element(np.asarray, self._b.array(value))
        if (content := self._b.fact(value).content_array()) is not None:
            return each_element(lambda dim: np.asarray(dims.evaluate(dim, self._grid, ARRAY_OPERATIONS)), content)
        if not _is_float_size(self._b, value):
            raise Decline("an operand is not a size")
        return None

    def apply(self, op: str, *numbers: Array) -> Array:
        if op == "Cast":
            return numbers[0].astype(np.float32, copy=False)
        return _ELEMENTWISE[op](*numbers) if op in UNARY else functools.reduce(_ELEMENTWISE[op], numbers)

"""What an inference function sees of its node, and the table of those functions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import MAX_SIZE, Dim, Origin, at_most, complexity, equal, maximum, minimum, origin_of
from trtc.analysis.facts import Constraint, Fact, Shape
from trtc.ir.nodes import attribute, constant_of, describe, operand
from trtc.support.arrays import Array
from trtc.support.registry import ByOperator

if TYPE_CHECKING:
    from trtc.analysis.solver import Analysis

T = TypeVar("T")


class NotInferable(Exception):
    """The node's shapes cannot be told from what is known of its operands."""


class Site:
    """One node during inference. `site[i]` is the fact of operand i."""

    def __init__(self, analysis: Analysis, node: ir.Node) -> None:
        self.analysis = analysis
        self.node = node
        self.facts = [analysis.fact(value) for value in node.inputs if value is not None]
        self.minted = 0

    def __getitem__(self, index: int) -> Fact:
        value = operand(self.node, index)
        if value is None:
            raise NotInferable
        return self.analysis.fact(value)

    @property
    def result(self) -> Fact:
        """Of a node that has been inferred already."""
        return self.analysis.fact(self.node.outputs[0])

    def has(self, index: int) -> bool:
        return operand(self.node, index) is not None

    def attr(self, name: str, fallback: Any = None) -> Any:
        return attribute(self.node, name, fallback)

    def shape(self, index: int = 0) -> Shape:
        return known(self[index].shape)

    def dims(self, index: int) -> Shape:
        """The elements of an operand that holds sizes or positions."""
        return known(self[index].content)

    def ints(self, index: int) -> tuple[int, ...]:
        return known(self[index].ints)

    def constant(self, index: int) -> Array | None:
        return constant_of(operand(self.node, index))

    def axis(self, axis: int, rank: int) -> int:
        """`axis` counted from the front."""
        if not -rank <= axis < rank:
            raise NotInferable
        return axis % rank

    def unknown(self, *causes: Fact | Origin, lo: int = 0, hi: int = MAX_SIZE, is_size: bool = True) -> Dim:
        """A new symbol for a size that depends on the operands' shapes and on the elements of `causes`."""
        origins = [cause.origin if isinstance(cause, Fact) else cause for cause in causes]
        origin = max(Origin.SHAPE, *origins, *(fact.shape_origin for fact in self.facts), Origin.CONSTANT)
        self.minted += 1
        return lo if lo == hi else self.analysis.mint(self.node, self.minted, lo, hi, origin, is_size)

    def unknowns(self, rank: int, *causes: Fact | Origin) -> Shape:
        return tuple(self.unknown(*causes) for _ in range(rank))

    def scaled(self, size: Dim, scale: float) -> Dim:
        """`size * scale` as float32 computes it, rounded down."""
        formula = dims.Scaled(size, scale)
        lo, hi = formula.interval()
        result = self.unknown(origin_of([size]), lo=lo, hi=hi)
        if symbol := dims.as_symbol(result):
            symbol.scaled = formula
        return result

    def same(self, left: Dim, right: Dim) -> Dim:
        """Require that two sizes be equal, and give the simpler one."""
        left, right = self._met(left, right)
        if left == right:
            return left
        self.analysis.constraint(self.node, Constraint("==", left, right, describe(self.node)))
        return min(left, right, key=_plainness)

    def line_up(self, *shapes: Sequence[Dim] | None) -> None:
        """Say that axes of one name in these shapes belong together, where no constraint says so."""
        if self.analysis.namesakes:
            for left, right in itertools.combinations(shapes, 2):
                self.analysis.namesakes.line_up(left or (), right or ())

    def at_least(self, left: Dim, right: Dim) -> None:
        if not at_most(right, left):
            self.analysis.constraint(self.node, Constraint(">=", left, right, describe(self.node)))

    def broadcast(self, shapes: Iterable[Shape]) -> Shape:
        distinct = list(dict.fromkeys(shapes))
        if len(distinct) < 2:
            return distinct[0] if distinct else ()
        # By halves: one after another, the sizes of a Sum of hundreds of operands would nest hundreds deep.
        half = (len(distinct) + 1) // 2
        left, right = self.broadcast(distinct[:half]), self.broadcast(distinct[half:])
        rank = max(len(left), len(right))
        pairs = zip((1,) * (rank - len(left)) + left, (1,) * (rank - len(right)) + right)
        return tuple(self._broadcast_dim(*pair) for pair in pairs)

    def _broadcast_dim(self, left: Dim, right: Dim) -> Dim:
        if left == 1 or right == 1:
            return left * right
        left, right = self._met(left, right)
        if left == right:
            return left
        expands = self.node.op_type == "Expand"
        self.analysis.constraint(self.node, Constraint("broadcast", left, right, describe(self.node), expands))
        if never_one := [dim for dim in (left, right) if equal(dim, 1) is False]:
            return min(never_one, key=_plainness)
        # An empty axis wins over a 1; otherwise the larger does.
        result = maximum(left, right) * minimum(minimum(left, right), 1)
        self.analysis.namesakes.equate(left, result)
        return result

    def _met(self, left: Dim, right: Dim) -> tuple[Dim, Dim]:
        """Two sizes that must agree, once the namesakes in them are tied."""
        if left == right or not (namesakes := self.analysis.namesakes):
            return left, right
        namesakes.equate(left, right)
        return namesakes.renamed(left), namesakes.renamed(right)


def _plainness(dim: Dim) -> tuple[Origin, int]:
    return origin_of([dim]), complexity(dim)


def known(thing: T | None) -> T:
    """`thing`, unless it is unknown, which ends inference for this node."""
    if thing is None:
        raise NotInferable
    return thing


# A result may leave out its dtype where the operator's schema implies it, and always leaves out its origin.
Inference: TypeAlias = Callable[[Site], Fact | Sequence[Fact]]
INFERENCE: ByOperator[Inference] = ByOperator()
infers = INFERENCE.register

"""Einsums that TensorRT's layer does not take, as diagonals, sums and MatMuls."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.nodes import attribute, operands
from trtc.lowering.tensor_ops import expected_size, positions, rank_of, transposed
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

_ELLIPSIS_LABELS = "".join(map(chr, range(0x100, 0x140)))  # letters that no equation uses


class _Term(NamedTuple):
    value: ir.Value
    labels: str


@legalize("Einsum", example='(a: f32[n, 3, 3], b: f32[3, m]) => Einsum(a, b, equation="bii,ij->bj")')
def einsum_by_products(b: Edit, node: ir.Node) -> Results:
    """Contract the operands two at a time with MatMul, always the pair with the smallest result."""
    terms, result = _parse(b, attribute(node, "equation"), operands(node))
    terms = [_without_repeats(b, term) for term in terms]
    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=lambda pair: _cost(b, terms, pair, result))
        rest = [term for index, term in enumerate(terms) if index not in pair]
        terms = [*rest, _multiplied(b, terms[pair[0]], terms[pair[1]], _needed(terms, pair, result))]
    return _ordered(b, _summed(b, terms[0], result), result)


def _parse(b: Edit, equation: str, values: Sequence[ir.Value]) -> tuple[list[_Term], str]:
    """The terms and the result's labels, with a label for each axis under an ellipsis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, widest = [], 0
    for labels, value in zip(left.split(","), values):
        hidden = rank_of(b, value) - len(labels.replace("...", ""))
        terms.append(_Term(value, labels.replace("...", _ELLIPSIS_LABELS[:hidden][::-1])))
        widest = max(widest, hidden)
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return terms, right.replace("...", _ELLIPSIS_LABELS[:widest][::-1])


def _sizes(b: Edit, term: _Term) -> dict[str, Dim]:
    return dict(zip(term.labels, b.shape(term.value)))


def _ordered(b: Edit, term: _Term, labels: Sequence[str]) -> ir.Value:
    return transposed(b, term.value, map(term.labels.index, labels))


def _without_repeats(b: Edit, term: _Term) -> _Term:
    """Take the diagonal wherever a label occurs twice."""
    for first, second in itertools.combinations(range(len(term.labels)), 2):
        if term.labels[first] == term.labels[second]:
            others = [axis for axis in range(len(term.labels)) if axis not in (first, second)]
            square = transposed(b, term.value, (*others, first, second))
            *lead, size, _ = b.shape(square)
            diagonal = b.Gather(b.reshape(square, (*lead, size * size)), b.Mul(positions(b, size), size + 1), axis=-1)
            return _without_repeats(b, _Term(diagonal, "".join(term.labels[axis] for axis in (*others, first))))
    return term


def _summed(b: Edit, term: _Term, kept: Collection[str]) -> _Term:
    if not (axes := [axis for axis, label in enumerate(term.labels) if label not in kept]):
        return term
    return _Term(b.ReduceSum(term.value, axes, keepdims=0), "".join(label for label in term.labels if label in kept))


def _needed(terms: Sequence[_Term], pair: Collection[int], result: str) -> str:
    return result + "".join(term.labels for index, term in enumerate(terms) if index not in pair)


def _cost(b: Edit, terms: Sequence[_Term], pair: tuple[int, int], result: str) -> int:
    sizes, needed = _sizes(b, terms[pair[0]]) | _sizes(b, terms[pair[1]]), _needed(terms, pair, result)
    return expected_size(b, dims.product(size for label, size in sizes.items() if label in needed))


def _multiplied(b: Edit, left: _Term, right: _Term, needed: str) -> _Term:
    left, right = _summed(b, left, needed + right.labels), _summed(b, right, needed + left.labels)
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
    ours, theirs = _sizes(b, left), _sizes(b, right)
    # A label may be 1 in one operand and longer in the other.
    common = {
        label: ours[label] if ours[label] == theirs[label] else dims.maximum(ours[label], theirs[label])
        for label in inner
    }

    def matrices(term: _Term, sizes: dict[str, Dim], first: list[str], second: list[str]) -> ir.Value:
        value, full = _ordered(b, term, batch + first + second), sizes | common
        if full != sizes:
            value = b.Expand(value, [full[label] for label in batch + first + second])
        merged = (dims.product(full[label] for label in group) for group in (first, second))
        return b.reshape(value, (*(full[label] for label in batch), *merged))

    product = b.op(
        "MatMul" if inner else "Mul", matrices(left, ours, rows, inner), matrices(right, theirs, inner, columns)
    )
    shape = (*b.shape(product)[:-2], *(ours[label] for label in rows), *(theirs[label] for label in columns))
    return _Term(b.reshape(product, shape), "".join(batch + rows + columns))

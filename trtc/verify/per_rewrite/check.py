"""Checking a rewrite where it fired: the nodes that it replaced against their replacement, as Alive2 does."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator

import attrs
import numpy as np
import onnx_ir as ir

from trtc.errors import RunError
from trtc.ir.dtypes import F16
from trtc.onnx_io.forked import Runnable
from trtc.reference.running import load_reference
from trtc.support.arrays import Array, Feed
from trtc.support.compare import is_telling, other_form
from trtc.support.worker import TimedOutError
from trtc.verify.per_rewrite.excerpt import Excerpt
from trtc.verify.per_rewrite.recorder import Firing
from trtc.verify.per_rewrite.sizes import SizeChooser, cost
from trtc.verify.per_rewrite.tolerance import LOOP_SECONDS, Excuses
from trtc.verify.per_rewrite.values import Drawer
from trtc.verify.per_rewrite.variants import in_true_float16

BUDGET = 1 << 23  # the elements that one run at a large size may compute, and about those of all draws at one size

_FIRST_DRAWS = 24  # the fewest at the first sizes
_LATER_DRAWS = range(3, 9)
_MOST_ELEMENTS = 1 << 29
_SHOWN = 4  # elements of an operand


@attrs.frozen
class Verdict:
    """With neither a fault nor an obstacle, the rewrite held."""

    firing: Firing
    fault: str | None = None
    obstacle: str | None = None  # why nothing was shown


def check_rewrites(firings: Iterable[Firing], is_strict: bool = False, budget: int = BUDGET) -> Iterator[Verdict]:
    """With `is_strict`, a replacement must agree to within rounding, and not just within the usual tolerance."""
    chooser = functools.cache(SizeChooser)
    seen: set[object] = set()
    for firing in firings:
        if (key := _identity(firing)) not in seen:
            seen.add(key)
            yield _check(firing, chooser(firing.program), is_strict, budget)


def _identity(firing: Firing) -> object:
    """Equal for the same rewrite of equal nodes, whatever they are called."""
    parts: list[object] = [firing.rewrite.rule, firing.obstacle]
    for excerpt in firing.excerpts:
        parts += excerpt.inputs.values()
        for model in (excerpt.before, excerpt.after):
            numbers = {value: index for index, value in enumerate(model.graph.inputs)}
            for value in model.graph.initializers.values():
                assert value.const_value is not None
                numbers[value] = len(numbers)
                parts += [str(value.const_value.shape), hashlib.sha256(value.const_value.tobytes()).digest()]
            for node in model.graph.all_nodes():
                numbers |= {value: len(numbers) + index for index, value in enumerate(node.outputs)}
                attributes = (ir.to_proto(each).SerializeToString() for each in node.attributes.values())
                parts += [node.op_type, *attributes, *(value and numbers.get(value) for value in node.inputs)]
    return tuple(parts)


def _check(firing: Firing, chooser: SizeChooser, is_strict: bool, budget: int) -> Verdict:
    fault, obstacle = None, firing.obstacle
    for excerpt in firing.excerpts:
        try:
            found = _Check(excerpt, is_strict).first_fault(chooser, budget)
        except RunError as error:
            obstacle = obstacle or str(error)
            continue
        if found is None:
            return Verdict(firing)
        fault = fault or found
    if fault and firing.is_conditional:
        return Verdict(firing, obstacle=f"it rests on its precondition, without which {fault.splitlines()[0]}")
    return Verdict(firing, fault, None if fault else obstacle)


class _Check:
    def __init__(self, excerpt: Excerpt, is_strict: bool) -> None:
        self._excerpt, self._excuses = excerpt, Excuses(excerpt, is_strict)
        has_halves = any(fact.dtype == F16 for fact in excerpt.facts)
        self._before = _load(excerpt.before, "what it replaces", has_halves)
        if not all(isinstance(value.type, ir.TensorType) for value in excerpt.before.graph.outputs):
            raise RunError("its result is not known to be a tensor")
        self._after = _load(excerpt.after, "its replacement", has_halves)
        self._has_compared = False

    def first_fault(self, chooser: SizeChooser, budget: int) -> str | None:
        """Raises a RunError if nothing could be compared."""
        drawer, obstacle = Drawer(self._excerpt), "it is too large to run, or no size suits it"
        for index, sizes in enumerate(chooser.choices(self._excerpt, budget)):
            if (price := max(cost(self._excerpt, sizes), 1)) > _MOST_ELEMENTS:
                continue
            if self._has_compared:
                count = min(max(budget // 4 // price, _LATER_DRAWS[0]), _LATER_DRAWS[-1])
            else:
                count = max(4 * budget // price, _FIRST_DRAWS)
            for number, draw in enumerate(drawer.draws(sizes)[:count]):
                try:
                    feed, expected = self._first_that_runs(drawer.feeds(draw, sizes, 1000 * index + number))
                    if fault := self._fault(feed, expected):
                        return fault
                    obstacle = "what it replaces gives only NaN or empty results"
                except TimedOutError as error:
                    obstacle = str(error)
                    break
                except RunError as error:
                    obstacle = f"what it replaces rejects the values drawn: {error}"
        if not self._has_compared:
            raise RunError(obstacle)
        return None

    def _first_that_runs(self, feeds: Iterable[Feed]) -> tuple[Feed, Feed]:
        failure = RunError("there are none")
        for feed in feeds:
            try:
                return feed, self._before.run(feed)
            except TimedOutError:
                raise
            except RunError as error:
                failure = error
        raise failure

    def _fault(self, feed: Feed, expected: Feed) -> str | None:
        try:
            actual = self._after.run(feed)
        except TimedOutError:
            raise
        except RunError as error:
            if self._excuses.has_unsteady_form(feed, expected):
                return None
            return f"the replacement fails where the original runs: {error}\n  for {_shown(feed)}"
        for output in self._excerpt.before.graph.outputs:
            name = output.name or ""
            wanted, got = expected[name], np.asarray(actual[name])
            self._has_compared |= is_telling(wanted) or 0 in (output.shape or ())
            if mismatch := other_form(wanted, got):
                if not self._excuses.has_unsteady_form(feed, expected):
                    return f"the result {mismatch}\n  for {_shown(feed)}"
            elif (wrong := self._excuses.wrong_elements(feed, name, wanted, got)).any():
                return _describe_wrong(feed, wanted, got, wrong)
        return None


def _load(model: ir.Model, what: str, has_halves: bool) -> Runnable:
    try:
        return load_reference(model, variant=in_true_float16 if has_halves else None, loop_seconds=LOOP_SECONDS)
    except RunError as error:
        raise RunError(f"{what} cannot be run: {error}") from None


def _describe_wrong(feed: Feed, wanted: Array, got: Array, wrong: Array) -> str:
    at = int(wrong.argmax())
    found = f"{np.count_nonzero(wrong)} of {wanted.size} elements differ, such as {got.flat[at]!s}"
    aligned = [str(array.flat[at]) for array in feed.values() if array.shape == wanted.shape]
    there = f", with {' and '.join(aligned)} in that place" if aligned else ""
    return f"{found} where the original gives {wanted.flat[at]!s}\n  for {_shown(feed)}{there}"


def _shown(feed: Feed) -> str:
    def one(array: Array) -> str:
        form = f"{array.dtype}{list(array.shape)}"
        if array.size <= _SHOWN or array.dtype.kind not in "iuf":
            return f"{form} = {array.ravel().tolist()}" if array.size <= _SHOWN else form
        return f"{form} from {array.min():.3g} to {array.max():.3g}"

    return "operands " + ", ".join(map(one, feed.values())) if feed else "its constant operands"

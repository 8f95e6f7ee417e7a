"""What must hold of a program's values, and what has been put in place to see that it does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs
import onnx_ir as ir

from trtc.analysis.facts import Bounds

if TYPE_CHECKING:
    from trtc.rewrite.builder import Builder
    from trtc.rewrite.program import Program

USUAL = 2**18  # 16-bit samples are smaller, and so are the token ids of the largest vocabularies
_MOST_PLACES = 3  # in one message


@attrs.frozen
class Requirement:
    """Something that the results of `node` are right only under."""

    node: ir.Node
    problem: str  # what has happened if it does not hold, with {} for the place
    help: str
    violations: Callable[[Builder], ir.Value]  # builds bools after the node, none of which may be true
    # It holds while the value is within the limits. Without a value, only the network can tell.
    value: ir.Value | None = None
    limits: Bounds = (0, 0)
    allows_infinity: bool = False  # the node is right wherever an input was infinite
    usual: int = USUAL  # ordinary inputs are no larger. A range that would refuse one gives way to a flag
    unless_exact: tuple[str, ...] = ()  # float64 inputs: it holds if float32 keeps all their digits


def describe_problem(program: Program, alike: Sequence[Requirement]) -> str:
    """With the names of the original's nodes at which it can arise."""
    names = [f'"{name}"' for name in dict.fromkeys(program.sources[each.node][0] for each in alike)]
    shown = names if len(names) <= _MOST_PLACES else [*names[: _MOST_PLACES - 1], "a later node"]
    return alike[0].problem.format(" or ".join(shown))

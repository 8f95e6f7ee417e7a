"""The default pipeline: the one place in the framework that names the shipped rules and passes."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import trtc.passes
import trtc.patterns
from trtc.extensions import RulesLike, gather
from trtc.passes.bidirectional import MergeDirections
from trtc.passes.boundary_types import WidenBoundaries
from trtc.passes.bounded import BoundSelections
from trtc.passes.cut_stages import CutStages
from trtc.passes.dense_masks import DenseMasks
from trtc.passes.preconditions import CheckFloat64, CheckInt64, CheckOperands
from trtc.passes.projections import MergeProjections
from trtc.passes.shape_arithmetic import FoldShapeArithmetic
from trtc.passes.slices import SlicesIntoSplit
from trtc.pat.cache import load_cached
from trtc.pat.rule import Rule
from trtc.rewrite.manager import Pass, PassManager
from trtc.rewrite.patterns import Pattern, PythonPattern
from trtc.rewrite.selection import without
from trtc.targets import Target

# Each runs only when no pattern fires and no pass above it has work to do.
PASSES: tuple[Pass, ...] = (
    CheckFloat64(),
    CheckOperands(),
    WidenBoundaries(),
    DenseMasks(),
    FoldShapeArithmetic(),
    MergeDirections(),
    MergeProjections(),
    CutStages(),
    BoundSelections(),
    SlicesIntoSplit(),
    CheckInt64(),
)  # fmt: skip

# The files of rules that only make an engine faster, and round in another order. A model can magnify that, say by
# quantizing; if verification then fails, it is compiled again without them.
REORDER_ARITHMETIC = ("attention", "fusion", "projections", "transposes", "weight_folding")


@functools.cache
def shipped_rules() -> Sequence[Rule]:
    return tuple(load_cached(Path(trtc.patterns.__file__).parent))


@functools.cache
def python_patterns() -> Sequence[PythonPattern]:
    """Every `@legalize` and `@simplify` function in `trtc.passes`, in file order."""
    modules = (
        importlib.import_module(each.name) for each in pkgutil.iter_modules(trtc.passes.__path__, "trtc.passes.")
    )
    found = (each for module in modules for each in vars(module).values() if isinstance(each, PythonPattern))
    return tuple(dict.fromkeys(found))


def default_pipeline(
    target: str | Target | None = None, *, rules: RulesLike = (), disable: str | Iterable[str] = ()
) -> PassManager:
    """The user's rules and passes come first, and a rule takes the place of a shipped one of the same name."""
    own_patterns, own_passes = gather(rules)
    candidates: list[Pattern] = [*own_patterns, *shipped_rules(), *python_patterns()]
    by_name: dict[str, Pattern] = {}
    for each in candidates:
        by_name.setdefault(each.name, each)
    pipeline = PassManager(list(by_name.values()), [*own_passes, *PASSES], target=target)
    return without(pipeline, [disable] if isinstance(disable, str) else list(disable))

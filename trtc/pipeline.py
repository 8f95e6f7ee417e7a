"""The default pipeline: the one place in the framework that names the shipped rules and passes."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path

import trtc.passes
import trtc.patterns
from trtc.passes.shape_arithmetic import FoldShapeArithmetic
from trtc.pat.load import load_rules
from trtc.pat.rule import Rule
from trtc.rewrite.manager import Pass, PassManager
from trtc.rewrite.patterns import Pattern, PythonPattern

# Each runs only when no pattern fires and no pass above it has work to do.
PASSES: tuple[Pass, ...] = (
    FoldShapeArithmetic(),
)  # fmt: skip


@functools.cache
def shipped_rules() -> Sequence[Rule]:
    return tuple(load_rules([Path(trtc.patterns.__file__).parent]))


@functools.cache
def python_patterns() -> Sequence[PythonPattern]:
    """Every `@legalize` and `@simplify` function in `trtc.passes`, in file order."""
    modules = (
        importlib.import_module(each.name) for each in pkgutil.iter_modules(trtc.passes.__path__, "trtc.passes.")
    )
    found = (each for module in modules for each in vars(module).values() if isinstance(each, PythonPattern))
    return tuple(dict.fromkeys(found))


def default_pipeline(own_patterns: Sequence[Pattern] = (), target: str | None = None) -> PassManager:
    """The user's patterns come first, and take the place of shipped ones of the same name."""
    own_names = {each.name for each in own_patterns}
    shipped: list[Pattern] = [*shipped_rules(), *python_patterns()]
    return PassManager(
        [*own_patterns, *(each for each in shipped if each.name not in own_names)], PASSES, target=target
    )

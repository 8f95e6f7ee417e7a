"""What users add to the pipeline: rule files, the helpers that those call, Python patterns and passes."""

from __future__ import annotations

import os
import runpy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from trtc.errors import TrtcError, UsageError, one_line
from trtc.pass_manager.manager import Pass
from trtc.pat.load import load_rules
from trtc.rewrite.patterns import Pattern

ENTRY_POINT_GROUP = "trtc.extensions"


@attrs.frozen
class Extension:
    """`rules` are `.pat` files or folders of them, and may call `helpers`."""

    rules: Sequence[str | os.PathLike[str]] = ()
    helpers: Sequence[Callable[..., Any]] = ()
    patterns: Sequence[Pattern] = ()
    passes: Sequence[Pass] = ()


RuleLike: TypeAlias = str | os.PathLike[str] | Pattern | Pass | Extension
RulesLike: TypeAlias = RuleLike | Iterable[RuleLike]


def gather(given: RulesLike) -> tuple[list[Pattern], list[Pass]]:
    """The patterns and passes of `given`, then those of installed packages. A helper serves every rule file."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    extensions = [*map(_as_extension, items), *_installed()]
    helpers = [helper for each in extensions for helper in each.helpers]
    patterns = [pattern for each in extensions for pattern in (*load_rules(each.rules, helpers), *each.patterns)]
    return patterns, [one for each in extensions for one in each.passes]


def _as_extension(item: RuleLike) -> Extension:
    if isinstance(item, (str, os.PathLike)):
        if Path(item).suffix != ".py":
            return Extension(rules=[item])
        return _loaded(str(item), lambda: runpy.run_path(os.fspath(item)).get("extension"))
    if isinstance(item, Pass):
        return Extension(passes=[item])
    return item if isinstance(item, Extension) else Extension(patterns=[item])


def _installed() -> list[Extension]:
    from importlib.metadata import entry_points

    found = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name)
    return [_loaded(f'the installed extension "{each.name}"', each.load) for each in found]


def _loaded(what: str, load: Callable[[], object]) -> Extension:
    try:
        extension = load()
    except TrtcError:
        raise
    except Exception as error:  # the user's own code
        raise UsageError(f"cannot load {what}: {type(error).__name__}: {one_line(error)}") from error
    if not isinstance(extension, Extension):
        raise UsageError(f"{what} must define `extension = trtc.Extension(...)`")
    return extension

"""What a compilation is asked to do, read and checked once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, TypedDict

import attrs

from trtc.errors import UsageError, suggest
from trtc.pat.load import load_rules
from trtc.profiles.request import DimsLike, ShapeRequest, ShapesLike
from trtc.rewrite.patterns import Pattern
from trtc.targets import Target, find_target
from trtc.verify.feeds import Feed, FeedLike, read_feed

PRECISIONS = ("fp32", "tf32")

RuleLike: TypeAlias = str | os.PathLike[str] | Pattern


class Settings(TypedDict, total=False):
    """The keywords of `trtc.compile` and `trtc.check`. Each is the command-line flag of the same name."""

    min_shapes: ShapesLike
    opt_shapes: ShapesLike
    max_shapes: ShapesLike
    dims: DimsLike
    rules: RuleLike | Iterable[RuleLike]
    disable: str | Iterable[str]
    inputs: FeedLike | Iterable[FeedLike] | None
    precision: str
    verify: bool


@attrs.frozen
class Options:
    target: Target
    shapes: ShapeRequest
    patterns: Sequence[Pattern]
    feeds: Sequence[Feed]
    precision: str
    verify: bool
    disabled: Sequence[str] = attrs.field(default=(), kw_only=True)

    @classmethod
    def read(cls, target: str | Target, settings: Settings) -> Options:
        for name in settings.keys() - Settings.__optional_keys__:
            raise TypeError(f'unknown keyword "{name}"' + suggest(name, sorted(Settings.__optional_keys__)))
        found = find_target(target)
        precision = settings.get("precision", "fp32")
        if precision not in PRECISIONS:
            raise UsageError(f'unknown precision "{precision}"; choose from {", ".join(PRECISIONS)}')
        inputs = settings.get("inputs") or ()
        feeds = [read_feed(each) for each in ([inputs] if isinstance(inputs, (str, os.PathLike, Mapping)) else inputs)]
        shapes = ShapeRequest.parse(
            settings.get("min_shapes"), settings.get("opt_shapes"), settings.get("max_shapes"), settings.get("dims")
        )
        samples = [{name: array.shape for name, array in feed.items()} for feed in feeds]
        patterns = read_patterns(settings.get("rules") or ())
        disabled = settings.get("disable") or ()
        return cls(
            found,
            attrs.evolve(shapes, samples=samples),
            patterns,
            feeds,
            precision,
            settings.get("verify", True),
            disabled=[disabled] if isinstance(disabled, str) else list(disabled),
        )


def read_patterns(rules: RuleLike | Iterable[RuleLike]) -> list[Pattern]:
    """Patterns as they are, then the rules of the files named."""
    given = list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
    paths = [each for each in given if isinstance(each, (str, os.PathLike))]
    return [*(each for each in given if not isinstance(each, (str, os.PathLike))), *load_rules(paths)]

"""What a compilation is asked to do, read and checked once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

import attrs

from trtc.errors import UsageError, suggest
from trtc.extensions import RulesLike
from trtc.feeds import Feed, FeedLike, read_feed
from trtc.fixed_inputs import FixedLike
from trtc.pipeline import default_pipeline
from trtc.profiles.request import ProfileSettings, ShapeRequest
from trtc.rewrite.manager import PassManager
from trtc.rewrite.trace import Trace
from trtc.targets import Target, find_target

PRECISIONS = ("fp32", "tf32", "fp16")


class Settings(ProfileSettings, total=False):
    """The keywords of `trtc.compile` and `trtc.check`. Each is the command-line flag of the same name."""

    profiles: Sequence[ProfileSettings]
    rules: RulesLike
    disable: str | Iterable[str]
    fix_inputs: FixedLike
    plugins: str | Iterable[str]
    inputs: FeedLike | Iterable[FeedLike] | None
    precision: str
    verify: bool
    trace: Trace | None


@attrs.frozen
class Options:
    target: Target
    shapes: ShapeRequest
    pipeline: PassManager
    feeds: Sequence[Feed]
    precision: str
    verify: bool
    trace: Trace | None = attrs.field(default=None, kw_only=True)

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
        shapes = ShapeRequest.read(settings, settings.get("profiles") or ())
        pipeline = default_pipeline(rules=settings.get("rules") or (), disable=settings.get("disable") or ())
        return cls(
            found,
            attrs.evolve(shapes, samples=feeds),
            pipeline,
            feeds,
            precision,
            settings.get("verify", True),
            trace=settings.get("trace"),
        )

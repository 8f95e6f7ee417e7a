"""What a compilation is asked to do, read and checked once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from trtc.accuracy.budget import BudgetLike
from trtc.errors import UsageError, suggest
from trtc.files.npz import FeedLike
from trtc.onnx_io.fixed_inputs import FixedLike
from trtc.onnx_io.image_input import ImageLike
from trtc.pass_manager.manager import PassManager
from trtc.pipeline.default import default_pipeline
from trtc.pipeline.extensions import RulesLike
from trtc.profiles.request import ProfileSettings, ShapeRequest
from trtc.rewrite.trace import Trace
from trtc.support.arrays import Feed
from trtc.targets import Target, find_target

if TYPE_CHECKING:
    from trtc.quantization.feeds import CalibrationLike
    from trtc.verify.levels import Level

PRECISIONS = ("fp32", "tf32", "fp16", "int8")
NARROW = ("fp16", "int8")


class Settings(ProfileSettings, total=False):
    """The keywords of `trtc.compile` and `trtc.check`. Each is the command-line flag of the same name."""

    profiles: Sequence[ProfileSettings]
    rules: RulesLike
    disable: str | Iterable[str]
    fix_inputs: FixedLike
    state: bool | str | Iterable[str] | Mapping[str, str] | None
    capacity: int | None
    outputs: str | Iterable[str]
    image: ImageLike
    plugins: str | Iterable[str]
    inputs: FeedLike | Iterable[FeedLike] | None
    precision: str
    calibrate: CalibrationLike | None
    accuracy: BudgetLike
    fp16_nodes: str | Iterable[str]
    fp32_nodes: str | Iterable[str]
    verify: bool
    require: str | None
    trace: Trace | None


@attrs.frozen
class Options:
    target: Target
    shapes: ShapeRequest
    pipeline: PassManager
    feeds: Sequence[Feed]
    precision: str
    verify: bool
    trace: Trace | None
    accuracy: BudgetLike
    fp16_nodes: Sequence[str]
    fp32_nodes: Sequence[str]
    disabled: Sequence[str]
    required: Level | None
    calibrate: CalibrationLike | None

    @classmethod
    def read(cls, target: str | Target, settings: Settings) -> Options:
        if unknown := sorted(settings.keys() - Settings.__optional_keys__):
            raise TypeError(f'unknown keyword "{unknown[0]}"' + suggest(unknown[0], sorted(Settings.__optional_keys__)))
        found = find_target(target)
        precision = settings.get("precision", "fp32")
        if precision not in PRECISIONS:
            raise UsageError(f'unknown precision "{precision}"; choose from {", ".join(PRECISIONS)}')
        for name in ("accuracy", "fp16_nodes", "fp32_nodes"):
            if precision not in NARROW and settings.get(name) not in (None, [], ()):
                raise UsageError(f"--{name.replace('_', '-')} goes with --precision fp16 or int8")
        if precision != "int8" and settings.get("calibrate") is not None:
            raise UsageError("--calibrate goes with --precision int8")
        disabled = listed(settings.get("disable"))
        shapes = ShapeRequest.read(settings, settings.get("profiles") or ())
        # TensorRT's fused fp16 attention starts from separate projections. A build tries them merged too.
        left_out = [*disabled, "projections"] if precision in NARROW else disabled
        pipeline = default_pipeline(rules=settings.get("rules") or (), disable=left_out)
        return cls(
            found,
            shapes,
            pipeline,
            (),  # the feeds, which can be read only once the model is
            precision,
            settings.get("verify", True),
            trace=settings.get("trace"),
            accuracy=settings.get("accuracy"),
            fp16_nodes=listed(settings.get("fp16_nodes")),
            fp32_nodes=listed(settings.get("fp32_nodes")),
            disabled=disabled,
            required=_required(settings),
            calibrate=settings.get("calibrate"),
        )


def _required(settings: Settings) -> Level | None:
    if (name := settings.get("require")) is None:
        return None
    if not settings.get("verify", True):
        raise UsageError("--require does not go with --no-verify")
    from trtc.verify.levels import Level

    return Level.named(name)


def listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())

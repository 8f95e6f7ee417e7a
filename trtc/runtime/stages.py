"""Running stages one after another. The runtime and verification both do it here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtc.errors import TrtcError, UsageError
from trtc.runtime.manifest import Size, Stage
from trtc.runtime.ranges import is_raised


class SizeOutOfRange(TrtcError):
    """A size that the model computed is outside the range that its next stage was compiled for."""


class FlagRaised(SizeOutOfRange, UsageError):
    """The network says that it cannot answer this input. Whoever skips an input for its sizes skips this one too."""


def run_stages(
    stages: Sequence[Stage], run: Callable[[int, dict[str, Any]], Mapping[str, Any]], feed: Mapping[str, Any]
) -> dict[str, Any]:
    """Every stage's outputs. `run(index, inputs)` runs one. Only flags, sizes and trimmed outputs are read here."""
    values = dict(feed)
    for index, stage in enumerate(stages):
        values.update(run(index, {each.name: values[each.name] for each in stage.inputs}))
        if flag := next((each for each in stage.flags or () if is_raised(each, values[each.name], feed)), None):
            raise FlagRaised(f"for this input {flag.reason}\n  help: {flag.help}")
        for size in stage.sizes or ():
            values[size.name] = np.asarray(values[size.name])
            _check(size, values[size.name].item())
    for tensor in (each for stage in stages for each in stage.outputs):
        if trim := tensor.trim:
            kept = (slice(None),) * trim.axis + (slice(np.asarray(values[trim.count]).item()),)
            values[tensor.name] = np.asarray(values[tensor.name])[kept].copy()
    return values


def _check(size: Size, found: int) -> None:
    if not size.min <= found <= size.max:
        wider = f"{size.name}={min(found, size.min)}:{size.opt}:{max(found, size.max)}"
        raise SizeOutOfRange(
            f'for this input the model computes the size "{size.name}" as {found}, outside the compiled range '
            f"{size.min} to {size.max}; "
            + (f"compile with --dim {wider} or wider" if found >= 0 else "a size that is read back cannot be negative")
        )

"""Refusing to compile for `--inputs` that the result would refuse to run."""

from __future__ import annotations

from collections.abc import Sequence

from trtc.errors import RunError, UsageError, VerificationError
from trtc.runtime.manifest import Manifest
from trtc.runtime.ranges import check_values
from trtc.runtime.stages import FlagRaised, SizeOutOfRange
from trtc.stages.assemble import Assembly
from trtc.support.arrays import Feed


def check_given(feeds: Sequence[Feed], assembly: Assembly, manifest: Manifest) -> None:
    """With or without verification. If the host cannot run the stages, their flags are left to the runtime."""
    try:
        for feed in feeds:
            for each in manifest.inputs:
                check_values(each, feed[each.name])
        if feeds and any(stage.flags for stage in manifest.stages):
            from trtc.reference.running import load_assembly  # only now, as it takes time to import

            run = load_assembly(assembly)
            for feed in feeds:
                run(feed)
    except RunError:
        return
    except FlagRaised as error:
        raise VerificationError(f"--inputs: {error}") from None
    except (SizeOutOfRange, UsageError) as error:
        raise UsageError(f"--inputs: {error}") from None

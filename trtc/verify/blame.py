"""Finding the first rewrite that changed the answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from trtc.batch.stacked import FREE_BATCH
from trtc.errors import TrtcError
from trtc.rewrite.program import Program, Rewrite
from trtc.stages.assemble import assemble
from trtc.stages.partition import partition
from trtc.verify.compare import Difference
from trtc.verify.running import Trial, differences

Replay: TypeAlias = Callable[[int], Program]  # the program after that many rewrites


def blame(trial: Trial, journal: Sequence[Rewrite], replay: Replay) -> str:
    """Bisect on the number of rewrites made."""

    def agrees(count: int) -> bool:
        try:
            program = replay(count)
            found = next(differences(assemble(program, partition(program), profiled=False), [trial]))
            return isinstance(found, Difference) and found.agrees
        except TrtcError:
            return False

    good, bad = -1, len(journal) + 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if agrees(middle) else (good, middle)
    if bad == 0 and any(each.rule == FREE_BATCH for each in journal):
        return "--batch changes them, unless the model magnifies how onnxruntime rounds on a batch; see docs/shapes.md"
    if not 0 < bad <= len(journal):
        return "no rule is to blame: this is a fault in trtc itself; please report it"
    return f"the first rewrite to change them is rule {journal[bad - 1].rule}, at {journal[bad - 1].node}"

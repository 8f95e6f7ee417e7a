"""Finding the first rewrite that changed the outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from trtc.batch.stacked_reference import DYNAMIC_BATCH
from trtc.errors import RunError, TrtcError
from trtc.onnx_io.forked import guarded
from trtc.onnx_io.save import is_large, to_proto
from trtc.reference.running import Loaded, Trial, load_reference
from trtc.rewrite.program import Program
from trtc.runtime.host import EVALUATOR, Evaluated
from trtc.stages.assemble import Assembly, assemble
from trtc.stages.partition import partition
from trtc.support.compare import Difference
from trtc.verify.original import Original
from trtc.verify.piecewise import Pieces
from trtc.verify.rounding_ties import infinite_quantizer

Replay: TypeAlias = Callable[[int], Program]  # the program after that many rewrites

_HELP = "  help: a later onnx and onnxruntime may agree (Python 3.10 gets none); --no-verify takes the result as it is"
_EVALUATOR_SECONDS = 5  # it is slow, and only adds to a message


def blame(original: Original, result: Assembly, trial: Trial, replay: Replay) -> str:
    """Bisect on the number of rewrites made. Rounding that the model magnifies is nobody's fault."""
    if node := infinite_quantizer(original.source.model):
        return (
            f'"{node.outputs[0].name}" is quantized with a scale that is not finite, so the original is undefined\n'
            "  help: quantize the model again, leaving out the nodes that carry a mask's -inf"
        )
    if _evaluator_agrees(original, result, trial):
        return f"no rule is to blame: the result matches the original in {EVALUATOR}, and onnxruntime differs\n{_HELP}"
    journal = original.program.journal

    def agrees(count: int) -> bool:
        try:
            assembly = _assembled(program := replay(count))
            found = Loaded(assembly).outcome(trial)
            if isinstance(found, Difference) and not found.agrees and found.may_be_rounding:
                found = Pieces(original, program, assembly).compare(trial).difference
            return isinstance(found, Difference) and found.agrees
        except TrtcError:
            return False

    good, bad = -1, len(journal) + 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if agrees(middle) else (good, middle)
    if bad == 0 and any(each.rule == DYNAMIC_BATCH for each in journal):
        return "--batch changes them, unless the model magnifies how onnxruntime rounds on a batch; see docs/shapes.md"
    if bad == 0 and (runtime := _other_runtime(replay(0), original.runs.runtime)):
        return (
            f"no rule is to blame: the original runs in {original.runs.runtime} and its unchanged copy in {runtime}, "
            f"and these disagree\n{_HELP}"
        )
    if not 0 < bad <= len(journal):
        return "no rule is to blame: this is a fault in trtc itself; please report it"
    return f"the first rewrite to change them is rule {journal[bad - 1].rule}, at {journal[bad - 1].node}"


def _evaluator_agrees(original: Original, result: Assembly, trial: Trial) -> bool:
    model = original.source.model
    if original.runs.runtime == EVALUATOR or is_large(model):
        return False
    try:
        expected = original.outputs(guarded(lambda: Evaluated(to_proto(model)), _EVALUATOR_SECONDS).run, trial.feed)
    except RunError:
        return False
    found = Loaded(result).outcome(Trial(trial.feed, expected))
    return isinstance(found, Difference) and found.agrees


def _assembled(program: Program) -> Assembly:
    return assemble(program, partition(program), profiled=False)


def _other_runtime(program: Program, runtime: str) -> str | None:
    """What runs `program`, if that is not `runtime`."""
    try:
        models = _assembled(program).models
        return next((used for model in models if (used := load_reference(model).runtime) != runtime), None)
    except TrtcError:
        return None

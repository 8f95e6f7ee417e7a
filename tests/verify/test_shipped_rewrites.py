"""The shipped rules and passes are checked where they fire, as a user's always are."""

import attrs
import numpy as np
import pytest

from support import corpus_cases, floats, parse
from trtc.compiler.job import Job
from trtc.support.progress import silent
from trtc.verify.per_rewrite.check import check_rewrites
from trtc.verify.per_rewrite.recorder import Recorder

KINDS = ("idioms", "models", "reports", "architectures")
BUDGET = 1 << 17
LEFT_TO_THE_RUNTIME = "trim_at_run_time"  # it hands over a longer tensor, so only the whole model shows it right

checked = set()  # by earlier cases in this process


def is_new(edit, rewrite):
    """Each rule is checked once for each operator, and types and ranks of its operands."""
    operands = tuple((edit.fact(value).dtype, edit.fact(value).rank) for value in edit.root.inputs)
    signature = rewrite.rule, edit.root.op_type, operands
    if signature in checked or rewrite.rule == LEFT_TO_THE_RUNTIME:
        return False
    checked.add(signature)
    return True


def verdicts(model, target, picks):
    class Picking(Recorder):
        def record(self, edit, rewrite):
            if picks(edit, rewrite):
                super().record(edit, rewrite)

    job = attrs.evolve(Job.read(model, target, {}, silent), recorder=Picking(trusted=()))
    job.legalize(*job.lift())
    return list(check_rewrites(job.recorder.firings, budget=BUDGET))


@pytest.mark.parametrize("case", [case for kind in KINDS for case in corpus_cases(kind)])
def test_every_kind_of_rewrite_in_the_corpus(case):
    found = verdicts(case / "model.onnx", "orin", is_new)
    assert [f"{each.firing}: {each.fault}" for each in found if each.fault] == []


@pytest.mark.parametrize("target", ["nano", "orin", "rtx"])
def test_the_rewrites_of_a_small_network_are_all_compared(target):
    graph = """g (float16[n, 4, 8] x, int32[n, 4] i) => (y, z) {
        a = LayerNormalization(x, gain)  b = Gelu(a)  c = Mish(b)  y = HardSwish(c)
        m = Mod(i, seven)  z = ArgMax<axis=1, select_last_index=1>(m) }"""
    found = verdicts(
        parse(graph, 20, gain=np.float16(floats(8)), seven=np.int32(7)), target, lambda edit, rewrite: True
    )
    assert found and [(each.fault, each.obstacle) for each in found] == [(None, None)] * len(found)

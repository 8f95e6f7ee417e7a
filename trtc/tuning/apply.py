"""Applying the tuning rules to a stage."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from trtc.analysis.work import Work
from trtc.ir.dtypes import F16
from trtc.pat.load import load_rules
from trtc.rewrite.driver import Driver
from trtc.rewrite.patterns import Pattern
from trtc.rewrite.program import Program
from trtc.tuning import RULES
from trtc.tuning.conv_as_matmul import conv_as_matmul
from trtc.tuning.patches import patches_as_matmul
from trtc.tuning.projections import MergeProjections
from trtc.tuning.split_k import split_k
from trtc.tuning.token_padding import pad_tokens


@functools.cache
def local_rules() -> list[Pattern]:
    return [*load_rules([Path(__file__).with_name("arithmetic.pat")]), patches_as_matmul]


def tune(program: Program, work: Work, rules: Collection[str], processors: int | None) -> dict[str, int]:
    """How often each rule fired. With `processors`, float32 GEMMs are split to fill so many multiprocessors."""
    passes: dict[str, Callable[[Program], None]] = {"pad_tokens": pad_tokens}
    if any(program.fact(node.outputs[0]).dtype == F16 for node in program.nodes("MatMul")):
        passes["merge_projections"] = MergeProjections().run  # which compiling has done in float32
    if processors:
        passes["split_k"] = functools.partial(split_k, work=work, processors=processors)
        passes["conv_as_matmul"] = functools.partial(conv_as_matmul, work=work, processors=processors)
    Driver(program, [each for each in local_rules() if each.name in rules]).run()
    for name in (name for name in passes if name in rules):
        passes[name](program)
    Driver(program, []).run(everything=False)
    return dict(Counter(each.rule for each in program.journal if each.rule in RULES))

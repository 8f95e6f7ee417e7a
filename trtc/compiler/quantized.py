"""Compiling a model that is quantized already from its float form, if the budget allows the difference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from trtc.accuracy.budget import Budget
from trtc.accuracy.deviation import Deviation
from trtc.accuracy.samples import Sample
from trtc.compiler.compiled import Compiled
from trtc.compiler.job import Job
from trtc.errors import RunError, TrtcError, UsageError, VerificationError
from trtc.ir.nodes import op_of
from trtc.onnx_io.emit import emit
from trtc.onnx_io.lift import lift
from trtc.onnx_io.load import Source
from trtc.quantization.budget import INT8_DB, is_within, pooled
from trtc.quantization.dequantize import dequantize
from trtc.quantization.feeds import NEEDS, calibration_feeds
from trtc.reference.running import load_reference
from trtc.verify.original import Original


class TooFar(Exception):
    """Even in floats, the model misses the budget against its quantized form."""

    def __init__(self, found: Mapping[str, Deviation], budget: Budget) -> None:
        super().__init__(
            f"without its quantization the model differs too much: {_worst(found, budget)}; "
            "--inputs gives real inputs to judge it on, and --accuracy changes the budget"
        )


def from_floats(job: Job, compile: Callable[[Job], Compiled]) -> Compiled:
    if job.options.precision == "int8" and job.options.target.name == "nano":
        raise UsageError("--precision int8: the GPUs of the Jetson Nano, TX1 and TX2 have no INT8; use fp16")
    if job.options.calibrate is not None:
        calibration_feeds(job.options.calibrate, job.source, job.options.shapes)  # refuses a missing folder now
    floats, needs_ranges = _dequantized(job), job.options.precision == "int8" and job.options.calibrate is None
    if needs_ranges and not (floats and floats.carried):
        raise UsageError(f"--precision int8 has to see each tensor's range on real inputs\n  help: give {NEEDS}")
    if floats is None:
        return compile(job)
    try:
        compiled = compile(floats)
    except TooFar as error:
        if job.options.precision == "int8":
            raise VerificationError(f"--precision int8: {error}") from None
        compiled = compile(job)
        return attrs.evolve(compiled, manifest=attrs.evolve(compiled.manifest, quantization=f"was kept: {error}"))
    source = (job.stateful.original if job.stateful else job.source).identify()
    return attrs.evolve(compiled, manifest=attrs.evolve(compiled.manifest, source=source))


def as_quantized(source: Source, original: Original, samples: Sequence[Sample]) -> list[Sample]:
    """With the outputs of `source`, the quantized form of `original`."""
    try:
        session = load_reference(source.model, source.file)
        return [attrs.evolve(each, expected=original.outputs(session.run, each.feed)) for each in samples]
    except RunError as error:
        raise TrtcError(f"the quantized model cannot be compared with its float form: {error}") from None


def describe_dropping(job: Job, original: Original, samples: Sequence[Sample], rows: Mapping[str, int]) -> str:
    """`samples` have the float form's outputs. The default budget is INT8's, as they differ by INT8's rounding."""
    assert job.quantized
    standard, names = as_quantized(job.quantized, original, samples), list(samples[0].expected)
    budget = Budget.read(job.options.accuracy, names, INT8_DB)
    each_found = [theirs.deviations(ours.expected, rows) for theirs, ours in zip(standard, samples)]
    found = {name: pooled([each[name] for each in each_found]) for name in names}
    if budget.metric:
        is_good = all(budget.metric(theirs.expected, ours.expected) for theirs, ours in zip(standard, samples))
    else:
        is_good = all(is_within(found[name], budget.snr_db[name]) for name in names)
    if not is_good:
        raise TooFar(found, budget)
    return f"was dropped, after which {_worst(found, budget)}; the other figures are against that float model"


def _worst(found: Mapping[str, Deviation], budget: Budget) -> str:
    name = min(found.keys() & budget.snr_db, key=lambda name: found[name].snr_db - budget.snr_db[name])
    return f'"{name}" {found[name]} (the budget is {budget.snr_db[name]:g} dB)'


def _dequantized(job: Job) -> Job | None:
    """Under fp16, Q/DQ that the target runs in INT8 stay as they are."""
    ops = {op_of(node) for node in job.source.model.graph}
    if not any(word in op for op in ops for word in ("QuantizeLinear", "QLinear")):
        return None
    if job.options.precision == "fp16":
        as_it_is = lift(job.source, job.options.target)
        if all(map(as_it_is.is_legal, as_it_is.nodes("QuantizeLinear", "DynamicQuantizeLinear"))):
            return None
    program = lift(attrs.evolve(job.source, fixed={}, image=None))
    carried = dequantize(program)
    if not program.journal:
        return None
    floats = attrs.evolve(job.source, model=emit(program), path=None)
    return attrs.evolve(job, source=floats, quantized=job.source, carried=carried)

"""What `--precision fp16` or `int8` did, in a few lines."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trtc.runtime.manifest import Accuracy, Int8, Manifest

# The rules that compute a quantized activation, or a layer that reads one, in floats.
_EMULATING = ("conv_integer", "dynamic_quantize", "matmul_integer", "ms_quantized_", "quantize_in_floats", "quantized_")


def describe_quantization(manifest: Manifest, before: int, after: int) -> Iterator[str]:
    """Of a model that was quantized already. `before` and `after` count its nodes."""
    if manifest.quantization:
        yield f"the model's own quantization {manifest.quantization}"
    if any(rule.startswith(_EMULATING) for rule in manifest.rules):
        yield (
            f"TensorRT cannot run this form in INT8, so it is emulated in floats ({before} nodes -> {after}): "
            "exact, but more work than the float model"
        )
        if manifest.accuracy is None:
            yield "--precision int8 converts it to true INT8, and --precision fp16 drops it, within the accuracy budget"


def describe_accuracy(accuracy: Accuracy) -> Iterator[str]:
    share = f"{accuracy.multiply_adds:.0%} of the multiply-adds, in {accuracy.fp16_layers} of {accuracy.layers}"
    if accuracy.int8:
        yield from _describe_int8(accuracy.int8, accuracy)
    else:
        yield f"{share} Conv and MatMul layers"
    if not accuracy.int8 and accuracy.fp16_layers < accuracy.layers:
        reason, (name, *_) = next(iter(accuracy.float32.items()))
        yield f'the largest in float32 is "{name}": {reason}; --report gives every node\'s reason'
    if not accuracy.snr_db:
        yield f"ranges are those of {accuracy.judged_on}; the outputs were not compared"
        return
    name = min(accuracy.snr_db, key=lambda name: accuracy.snr_db[name] - accuracy.budget_db[name])
    budget = "your metric accepts that" if accuracy.by_metric else f"the budget is {accuracy.budget_db[name]:g}"
    yield (
        f'"{name}" has {accuracy.snr_db[name]:.0f} dB of signal to noise ({budget}); '
        f"largest error {accuracy.largest_error:.1g} of the peak"
    )
    is_short = accuracy.snr_db[name] < accuracy.budget_db[name]
    if is_short and not accuracy.by_metric and name not in (accuracy.outliers or ()):
        yield f'near ties or rounding move "{name}" in float32 too, so the budget allows for that'
    if accuracy.outliers:
        names = ", ".join(f'"{each}"' for each in accuracy.outliers)
        yield f"even TF32 moves a few elements of {names} far, so the budget leaves out the worst 1%"
    advice = "; give real ones with --inputs" if accuracy.judged_on.startswith("generated") else ""
    yield f"simulated on {accuracy.judged_on}{advice}"


def _describe_int8(int8: Int8, accuracy: Accuracy) -> Iterator[str]:
    others = [each for each in int8.layers if each.reason]
    share = math.floor(int8.multiply_adds * 1000 + 1e-6) / 1000
    yield (
        f"{share:.1%} of the multiply-adds, in {len(int8.layers) - len(others)} of {len(int8.layers)} Conv and MatMul "
        f"layers; {accuracy.multiply_adds:.1%} in fp16"
    )
    if harmful := [each for each in others if each.snr_db is not None]:
        yield f'the budget keeps {len(harmful)} out of INT8, "{harmful[0].name}" first; --report ranks them all'
    elif len(others) == len(int8.layers) and others:
        yield f'"{others[0].name}" is not in INT8: {others[0].reason}; --report gives every layer\'s reason'
    yield f"calibrated on {int8.calibrated_on} samples" if int8.calibrated_on else "the ranges are the model's own"

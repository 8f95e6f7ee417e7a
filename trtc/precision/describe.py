"""What `--precision fp16` did, in a few lines."""

from __future__ import annotations

from collections.abc import Iterator

from trtc.runtime.manifest import Accuracy


def describe_accuracy(accuracy: Accuracy) -> Iterator[str]:
    share = f"{accuracy.multiply_adds:.0%} of the multiply-adds, in {accuracy.fp16_layers} of {accuracy.layers}"
    yield f"{share} Conv and MatMul layers"
    if accuracy.fp16_layers < accuracy.layers:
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
    if accuracy.outliers:
        names = ", ".join(f'"{each}"' for each in accuracy.outliers)
        yield f"even TF32 moves a few elements of {names} far, so the budget leaves out the worst 1%"
    advice = "; give real ones with --inputs" if accuracy.judged_on.startswith("generated") else ""
    yield f"simulated on {accuracy.judged_on}{advice}"

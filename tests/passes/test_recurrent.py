"""Variants of RNN, GRU and LSTM."""

import numpy as np
import pytest

from control_support import compiled_ops
from support import floats, parse, skip_on_old_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = 'direction = "bidirectional"'


def layer(op, options, full=True, dtype=np.float32):
    """A layer with hidden size 2 and two feeds for it. `full` gives it every optional operand."""
    directions, gates, batch_first = 1 + (BOTH in options), GATES[op] * 2, "layout" in options
    shapes = {"w": (gates, 3), "r": (gates, 2), "b": (2 * gates,), "p": (6,)}
    weights = {name: floats(directions, *shape, seed=len(shape) + ord(name)) for name, shape in shapes.items()}
    kind = "float" if dtype == np.float32 else "float16"
    x, state = ("n, t, 3", f"n, {directions}, 2") if batch_first else ("t, n, 3", f"{directions}, n, 2")
    extra = (', "", h' if batch_first else ", lengths, h") + ", h, p" * (op == "LSTM") if full else ""
    results = ["y", "last", "cell"][: 2 + (op == "LSTM")]
    declared = ", ".join(f"{kind}[{', '.join('?' * (4 if name == 'y' else 3))}] {name}" for name in results)
    model = parse(
        f"""g ({kind}[{x}] x, int32[n] lengths, {kind}[{state}] h) => ({declared}) {{
            {", ".join(results)} = {op}<hidden_size = 2, {options}>(x, w, r, b{extra}) }}""",
        **{name: array.astype(dtype) for name, array in weights.items()},
    )
    order = (1, 0, 2) if batch_first else (0, 1, 2)
    feeds = [
        {
            "x": floats(max(lengths), len(lengths), 3).transpose(order).astype(dtype),
            "lengths": np.array(lengths, np.int32),
            "h": floats(directions, len(lengths), 2, seed=1).transpose(order).astype(dtype),
        }
        for lengths in ([1], [5, 2, 4])
    ]
    return model, feeds


@pytest.mark.parametrize(
    ("op", "options", "stays"),
    [
        ("LSTM", f"input_forget = 1, {BOTH}", True),
        ("LSTM", 'input_forget = 1, activations = ["HardSigmoid", "Tanh", "Tanh"]', False),
        ("LSTM", f"clip = 0.4, {BOTH}", False),
        ("LSTM", f'{BOTH}, activations = ["Sigmoid", "Tanh", "Relu", "HardSigmoid", "Softsign", "Tanh"]', False),
        ("LSTM", 'activations = ["Sigmoid", "ScaledTanh", "Affine"], activation_alpha = [1.5, 0.5], activation_beta = [0.7, 0.1]', False),
        ("LSTM", "layout = 1", True),
        ("GRU", f"clip = 0.4, linear_before_reset = 1, {BOTH}", True),
        ("GRU", 'clip = 0.4, direction = "reverse", activations = ["Sigmoid", "LeakyRelu"], activation_alpha = [0.3]', False),
        ("GRU", f'linear_before_reset = 1, {BOTH}, activations = ["Sigmoid", "Tanh", "Sigmoid", "Softplus"]', False),
        ("GRU", 'activations = ["Sigmoid", "ThresholdedRelu"]', False),
        ("GRU", "layout = 1", True),
        ("RNN", f'clip = 0.9, {BOTH}, activations = ["Tanh", "Relu"]', False),
        ("RNN", f'{BOTH}, activations = ["Tanh", "LeakyRelu"], activation_alpha = [0.3, 0.3], activation_beta = [0.0, 0.0]', False),
        ("RNN", "layout = 1", True),
    ],
)  # fmt: skip
def test_variant(op, options, stays):
    skip_on_old_onnxruntime("runs a plain RNN with lengths differently from later releases", op == "RNN" and not stays)
    assert (
        op in compiled_ops(*layer(op, options, full="layout" not in options), "rtx" if op == "GRU" else "orin")
    ) == stays


def test_float16_with_lengths():
    assert "GRU" in compiled_ops(*layer("GRU", BOTH, dtype=np.float16), "rtx")

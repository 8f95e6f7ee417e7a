"""Folding in numpy gives onnxruntime's answer to the bit."""

import sys
from pathlib import Path

import numpy as np
import pytest

import trtc
from support import floats, ops, parse, run
from trtc.ir.nodes import walk
from trtc.onnx_io.lift import lift
from trtc.rewrite.builder import Builder
from trtc.rewrite.fold import fold
from trtc.support import worker

ODD = np.float32([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, np.inf, -np.inf, np.nan, 1e-45, 3e38])
X = np.concatenate([ODD, floats(132) * 9]).reshape(12, 12)
FAR = 2**63 - 1

CASES = [
    *(
        (op, [X.astype(dtype)])
        for op in ("Abs", "Ceil", "Floor", "Reciprocal", "Round")
        for dtype in (np.float32, np.float64)
    ),
    *((op, [X, ODD[:, None]]) for op in ("Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")),
    *((op, [X > 0, X.T > 1]) for op in ("And", "Or")),
    ("Sign", [np.nan_to_num(X)]),
    ("Sum", [X, ODD, floats(12, 1)]),
    *((op, [X[1:], *axes]) for op in ("ReduceMax", "ReduceMin") for axes in ([], [[-1]], [np.int64([])])),
    ("Not", [X > 0]),
    ("Div", [floats(12, 12).astype(np.float16), floats(12, seed=1).astype(np.float16)]),
    *(("Clip", [X, np.float32(lo), np.float32(hi)]) for lo, hi in ((-1, 2), (0, 255), (2, -1), (-np.inf, np.inf))),
    ("Clip", [np.arange(-50, 50), -3, 7]),
    *(
        ("Range", list(np.array(each, dtype)))
        for each in ((3, 300, 2), (99, -70, -2))
        for dtype in (np.int32, np.int64)
    ),
    ("Tile", [X, [2, 3]]),
    ("Tile", [X, [0, 1]]),
    ("Slice", [X, [1], [-2]]),
    ("Slice", [X, [-1, 2], [-FAR, FAR], [-1, 0], [-2, 3]]),
    ("Slice", [X, [5], [FAR], [1], [-1]]),
    ("Slice", [X, [-99], [-99], [1], [-1]]),
    ("Slice", [X, [9], [2], [0], [1]]),
    ("Slice", [X, [1], [9], [0], [FAR]]),
]


@pytest.mark.parametrize(("op", "operands"), CASES, ids=[op for op, _ in CASES])
def test_a_kernel_agrees_with_onnxruntime(op, operands, monkeypatch):
    monkeypatch.delattr("trtc.onnx_io.evaluate.evaluate_node")
    weights = {f"w{index}": each for index, each in enumerate(operands)}
    model = parse(f"g () => (y) {{ y = {op}({', '.join(weights)}) }}", **weights)
    program = lift(model)
    (folded,), (expected,) = fold(program, next(walk(program.graph))), run(model)
    np.testing.assert_array_equal(folded, expected, strict=True)
    assert np.array_equal(np.signbit(folded)[expected == 0], np.signbit(expected)[expected == 0])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere onnxruntime runs in this process")
def test_one_process_folds_every_other_node_and_then_ends(monkeypatch):
    children, fork = [], worker._fork
    monkeypatch.setattr(worker, "_fork", lambda: children.append(fork()) or children[-1])
    model = parse("g (float[9] x) => (float[9] y) { a = Exp(w)  b = Sin(a)  c = Cos(b)  y = Add(x, c) }", w=floats(9))
    assert ops(trtc.compile(model, "rtx", verify=False).model) == ["Add"]
    assert len(children) == 1 and not Path(f"/proc/{children[0]}").exists()


def test_a_builder_folds_small_arithmetic_and_leaves_what_would_be_large():
    program = lift(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    b = Builder(program, program.graph)
    np.testing.assert_array_equal(b.array(b.Div(b.constant(X), 3)), X / np.float32(3), strict=True)
    assert not b.created
    assert b.Add(floats(2000, 1), floats(2000)).const_value is None

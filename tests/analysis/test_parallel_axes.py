"""Every lane is checked by running the node: picking positions before it must equal picking them after it."""

import numpy as np
import pytest

from support import assert_same, floats, parse, run
from trtc.analysis.parallel_axes import lanes
from trtc.onnx_io.lift import lift

CONSTANTS = {
    "one": np.array([1]),
    "two": np.array([2]),
    "axis": np.array(1),
    "merged": np.array([0, -1]),
    "pads": np.array([0, 1, 0, 0, 0, 0]),
    "repeats": np.array([1, 1, 2]),
    "scales": np.array([1, 1, 2], np.float32),
    "kernel": floats(2, 4, 3),
    "gain": floats(5),
    "gates": floats(1, 5, 5),
}
X = (3, 4, 5)
CASES = [
    ("Add(a, b)", [X, (4, 1)], 3),
    ("Softmax <axis = 1> (a)", [X], 2),
    ("CumSum(a, axis)", [X], 2),
    ("Concat <axis = -1> (a, b)", [X, X], 2),
    ("ReduceMax <keepdims = 0> (a, one)", [X], 2),
    ("ArgMax(a)", [X], 2),
    ("Transpose <perm = [1, 2, 0]> (a)", [X], 3),
    ("Reshape(a, merged)", [X], 1),
    ("Unsqueeze(a, one)", [X], 3),
    ("Slice(a, one, two, one)", [X], 2),
    ("Pad(a, pads)", [X], 2),
    ("Tile(a, repeats)", [X], 2),
    ('Resize(a, "", scales)', [X], 2),
    ("Gather <axis = 1> (a, axis)", [X], 2),
    ("Conv(a, kernel)", [X], 1),
    ("LayerNormalization(a, gain)", [X], 2),
    ("Trilu(a)", [X], 1),
    ("MatMul(a, b)", [X, (3, 5, 6)], 3),
    ("MatMul(a, b)", [X, (5,)], 2),
    ("MatMul(a, b)", [(4,), X], 2),
    ("Gemm <transA = 1> (a, b, c)", [(4, 3), (4, 5), (5,)], 2),
    ('Einsum <equation = "bij,bj->ib"> (a, b)', [X, (3, 5)], 2),
    ("RNN <hidden_size = 5> (a, gates, gates)", [X], 1),
]


@pytest.mark.parametrize(("call", "shapes", "count"), CASES)
def test_lanes_commute_with_picking_positions(call, shapes, count):
    feed = {name: floats(*shape, seed=seed) for seed, (name, shape) in enumerate(zip("abc", shapes))}

    def model(arrays):
        inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in arrays.items())
        return parse(f"g ({inputs}) => (float[] y) {{ result = {call} y = Cast <to = 1> (result) }}", **CONSTANTS)

    program = lift(model(feed))
    found = lanes(program.analysis, next(program.nodes()))
    assert len(found) == count
    (whole,), picks = run(model(feed), **feed), [2, 0]
    for lane in found:
        picked = feed | {"abc"[index]: feed["abc"[index]].take(picks, axis) for index, axis in lane.operands.items()}
        assert_same(run(model(picked), **picked), [whole.take(picks, lane.results[0])])

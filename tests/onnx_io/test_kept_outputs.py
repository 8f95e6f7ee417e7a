"""`--outputs`."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtc
from support import assert_same, floats, ops, parse, saved_and_loaded, verified
from trtc.cli import main
from trtc.errors import UsageError

HEAD = """g (float[n, 4] x, float[n, 4] extra, bool flag) => (float[n, 4] y) {
    [project] h = MatMul(x, w)
    s = Shape(h)
    r = Relu(h)
    u = mine.Unknown(r, extra, big)
    y = If(flag) <then_branch = a () => (float[n, 4] p) { p = Add(u, h) }, else_branch = b () => (float[n, 4] q) { q = Neg(r) }>
}"""
W, X = floats(4, 4), floats(3, 4, seed=1)


def head():
    return parse(HEAD, domains=["mine"], w=W, big=floats(9, 9))


def test_what_follows_need_not_be_legal_and_unused_inputs_go(tmp_path):
    feed = {"x": X, "extra": X, "flag": np.array(True)}
    result = verified(head(), outputs="r, h", inputs=feed, fix_inputs="flag=true", max_shapes="x:5x4,extra:5x4")
    assert ops(result.model) == ["MatMul", "Relu"]
    assert [each.name for each in result.manifest.inputs] == ["x"]
    loaded = saved_and_loaded(result, tmp_path)
    for given in (feed, {"x": X}):
        found = loaded.run(given)
        assert list(found) == ["r", "h"]
        assert_same(list(found.values()), [np.maximum(X @ W, 0), X @ W])


def test_the_callers_model_is_left_alone():
    model = ir.from_proto(head())
    verified(model, outputs=["s", "x", "w"])
    assert ir.to_proto(model) == ir.to_proto(ir.from_proto(head()))


def test_a_branch_keeps_what_it_captures():
    graph = HEAD.replace("mine.Unknown(r, extra, big)", "Add(r, extra)").replace("    y = If", "    z = If")
    model = parse(graph.rstrip("}") + "y = Abs(z) }", w=W)
    assert verified(model, outputs="z").manifest.unused_inputs is None


def test_a_stale_shape_a_comma_and_nodes_out_of_order():
    model = parse(
        'g (float[1, 4] x) => (float[1, 4] y) <float[7, 7] "a,b"> { y = Neg("a,b") "a,b" = Relu(t) t = Abs(x) }'
    )
    (output,) = verified(model, outputs="a,b", batch="1:4").manifest.outputs
    assert (output.name, output.dtype, output.shape) == ("a,b", "float32", ["batch", 4])


@pytest.mark.parametrize(
    ("name", "message"),
    [("extr", 'did you mean "extra"'), ("project", 'is a node.*gives "h"'), ("p", "inside a branch"), (",", "at least one")],
)  # fmt: skip
def test_a_name_that_is_no_tensor_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        trtc.check(head(), "orin", outputs=name)


def test_from_a_file_with_external_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(head(), "m.onnx", save_as_external_data=True, size_threshold=0)
    np.savez("feed.npz", x=X, extra=X)
    assert main(["check", "m.onnx", "-t", "orin"]) == 1
    assert (
        main(["compile", "m.onnx", "-t", "orin", "--outputs", "h", "--precision", "fp16", "--require", "end_to_end"])
        == 0
    )
    assert 'the input "extra"' in capsys.readouterr().out
    assert main(["run", "m.trtc", "--inputs", "feed.npz", "-o", "result.npz"]) == 0
    assert_same([np.load("result.npz")["h"]], [X @ W], 3e-3)

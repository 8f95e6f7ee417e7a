"""Boolean-mask indexing made dense."""

import numpy as np
import pytest

import trtc
from support import assert_same, corpus_cases, corpus_feeds, floats, ops, parse, run, skip_on_old_onnxruntime
from trtc.bench.models import fetch
from trtc.onnx_io.emit import emit
from trtc.onnx_io.lift import lift
from trtc.pass_manager.manager import PassManager
from trtc.passes.data_dependent.dense_masks import DenseMasks
from trtc.pipeline.default import default_pipeline
from trtc.targets import find_target

CONSTANTS = {
    **{name: np.array([n]) for name, n in {"zero": 0, "one": 1, "two": 2, "flat": -1, "end": 2**63 - 1}.items()},
    **{name: np.array(n) for name, n in {"i0": 0, "i1": 1, "i4": 4, "last": -1, "hundred": 100}.items()},
    "w": floats(4, 4),
    "half": np.float32(0.5),
}
SELECT = "at = NonZero(mask) index = Transpose(at) rows = GatherND(x, index)"
COUNT = "shape = Shape(rows) n = Gather(shape, i0) n1 = Unsqueeze(n, zero)"


def model_of(body, inputs="", result="float[b, t, 4]"):
    signature = f"g (float[b, t, 4] x, bool[b, t] mask {inputs}) => ({result} y)"
    return parse(f"{signature} {{ {body} }}", **CONSTANTS)


def densified(model, target="rtx"):
    program = lift(model, find_target(target))
    PassManager(default_pipeline().patterns, [DenseMasks()]).run(program)
    return emit(program)


def feeds(may_be_empty=True):
    """Masks that select some, one, all and none of the rows. The others are poisoned."""
    some = np.array([[1, 0, 1], [0, 1, 1]], bool)
    for mask in [some, np.arange(6).reshape(2, 3) == 4, np.ones((1, 1), bool), *[some & False] * may_be_empty]:
        x = floats(*mask.shape, 4)
        x[~mask] = [np.nan, np.inf, -np.inf, 1e30]
        yield {"x": x, "mask": mask}


def check(model, extra=lambda mask: {}, may_be_empty=True):
    dense = densified(model)
    assert not {"NonZero", "Compress"} & set(ops(dense))
    for feed in feeds(may_be_empty):
        feed |= extra(feed["mask"])
        assert_same(run(dense, **feed), run(model, **feed))
    return dense


@pytest.mark.parametrize(
    "work",
    [
        "new = Tanh(rows)",
        "hidden = MatMul(rows, w) new = Softmax(hidden)",
        "turned = Transpose(rows) mixed = MatMul(w, turned) new = Transpose(mixed)",
        "left, right = Split <axis = 1, num_outputs = 2> (rows) new = Concat <axis = 1> (right, left)",
        "shape = Shape(rows) ones = ConstantOfShape <value = float[1] {1}> (shape) new = Max(ones, rows)",
        "mean = ReduceMean(rows, zero) new = Sub(rows, mean)",
        "new = Softmax <axis = 0> (rows)",
        "new = CumSum <reverse = 1> (rows, i0)",
        f"{COUNT} r = Range(i0, n, i1) c = Cast <to = 1> (r) u = Unsqueeze(c, one) new = Add(rows, u)",
        f"{COUNT} c = Cast <to = 1> (n) new = Div(rows, c)",
        "c = Cast <to = 1> (index) s = ReduceSum(c, one) new = Add(rows, s)",
    ],
)
def test_rows_that_are_written_back_become_a_where(work):
    dense = check(model_of(f"{SELECT} {work} y = ScatterND(x, index, new)"))
    assert not {"ScatterND", "GatherND"} & set(ops(dense))


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"])
@pytest.mark.parametrize(("axes", "result"), [(", zero", "float[1, 4]"), ("", "float[1, 1]")])
def test_reductions_leave_out_unselected_rows(kind, axes, result):
    skip_on_old_onnxruntime("gives NaN for the LogSumExp of -inf alone", kind == "LogSumExp" and not axes)
    check(model_of(f"{SELECT} y = Reduce{kind}(rows {axes})", result=result))


def test_products_summed_over_rows():
    check(model_of(f"{SELECT} turned = Transpose(rows) y = MatMul(turned, rows)", result="float[4, 4]"))


@pytest.mark.parametrize("nth", ["i0", "last"])
def test_nth_selected_row(nth):
    check(model_of(f"{SELECT} y = Gather(rows, {nth})", result="float[4]"), may_be_empty=False)


@pytest.mark.parametrize(
    "use",
    [
        "new = Gather(w, picked)",
        "q = Div(hundred, picked) c = Cast <to = 1> (q) u = Unsqueeze(c, one) new = Add(rows, u)",
        "q = Mod(hundred, picked) c = Cast <to = 1> (q) u = Unsqueeze(c, one) new = Add(rows, u)",
        "u = Unsqueeze(picked, one) e = GatherElements <axis = 1> (rows, u) new = Add(rows, e)",
        f"""{COUNT} r = Range(i0, n, i1) a = Unsqueeze(r, one) u = Unsqueeze(picked, one)
            pairs = Concat <axis = 1> (a, u) e = GatherND(rows, pairs) c = Unsqueeze(e, one) new = Add(rows, c)""",
        f"""{COUNT} r = Range(i0, n, i1) a = Mul(r, i4) places = Add(a, picked) all = Reshape(rows, flat)
            e = Gather(all, places) c = Unsqueeze(e, one) new = Add(rows, c)""",
    ],
)
@pytest.mark.parametrize("garbage", [0, 10**6])
def test_garbage_is_never_an_index_or_a_divisor(use, garbage):
    model = model_of(f"{SELECT} picked = GatherND(k, index) {use} y = ScatterND(x, index, new)", ", int64[b, t] k")
    check(model, lambda mask: {"k": np.where(mask, 3, garbage)})


MASKED_SCATTER = """
    column = Unsqueeze(mask, flat) full = Shape(x) wide = Expand(column, full)
    everywhere = NonZero(wide) places = Transpose(everywhere) sizes = Shape(places) count = Gather(sizes, zero)
    source = Reshape(new, flat) used = Slice(source, zero, count, zero) y = ScatterND(x, places, used)"""


def test_masked_scatter_of_the_selected_rows():
    dense = check(model_of(f"{SELECT} new = MatMul(rows, w) {MASKED_SCATTER}"))
    assert not {"ScatterND", "CumSum"} & set(ops(dense))


@pytest.mark.parametrize("spare", [0, 2])
def test_masked_scatter_from_another_tensor(spare):
    check(model_of(MASKED_SCATTER, ", float[m, 4] new"), lambda mask: {"new": floats(mask.sum() + 1 + spare, 4)})


def test_fill_whose_length_is_the_sum_of_the_mask():
    body = """at = NonZero(mask) index = Transpose(at) all = Reshape(mask, flat) ones = Cast <to = 7> (all)
        n = ReduceSum(ones) four = Unsqueeze(i4, zero) shape = Concat <axis = 0> (n, four)
        new = Expand(half, shape) y = ScatterND(x, index, new)"""
    assert ops(check(model_of(body))).count("Where") == 1


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_rows_scattered_elsewhere(reduction):
    body = f"""{SELECT} to = GatherND(k, index) column = Unsqueeze(to, one)
        y = ScatterND <reduction = "{reduction}"> (table, column, rows)"""
    model = model_of(body, ", int64[b, t] k, float[8, 4] table", "float[8, 4]")

    def targets(mask):
        return {"k": np.where(mask, np.arange(mask.size).reshape(mask.shape) - 3, 99), "table": floats(8, 4)}

    check(model, targets)


def test_mask_within_a_mask():
    inner = """first = Gather <axis = 1> (rows, i0) big = Greater(first, half) at2 = NonZero(big)
        index2 = Transpose(at2) few = GatherND(rows, index2) less = Neg(few) new = ScatterND(rows, index2, less)"""
    check(model_of(f"{SELECT} {inner} y = ScatterND(x, index, new)"))


@pytest.mark.parametrize("axis", ["<axis = 0>", "<axis = -1>", ""])
@pytest.mark.parametrize("length", [2, 3, 12])
def test_compress_with_a_condition_of_any_length(axis, length):
    model = parse(
        f"g (float[n, 3] x, bool[m] keep) => (float y) {{ r = Compress {axis} (x, keep) y = ReduceSum <keepdims = 0> (r) }}"
    )
    dense, feed = densified(model), {"x": floats(3, 3), "keep": np.arange(length) % 3 != 1}
    assert not {"NonZero", "Compress"} & set(ops(dense))
    assert_same(run(dense, **feed), run(model, **feed))


@pytest.mark.parametrize(
    "work",
    [
        "new = Slice(rows, flat, lowest, zero, flat)",
        "turned = Transpose(rows) pairs = MatMul(rows, turned) new = MatMul(pairs, rows)",
        "head = Slice(rows, zero, one, zero) new = Add(rows, head)",
        "new = Add(rows, other)",
    ],
)
def test_rows_that_depend_on_each_other_are_left_alone(work):
    model = model_of(f"{SELECT} lowest = Neg(end) {work} y = ScatterND(x, index, new)", ", float[m, 4] other")
    assert "NonZero" in ops(densified(model, "orin"))


@pytest.mark.parametrize(("points", "stays_sparse"), [(100, False), (10_000, True)])
def test_features_of_pairs_are_not_made_dense_at_any_cost(points, stays_sparse):
    model = parse(
        f"""g (float[{points}, 64] x, bool[{points}, {points}] near) => (float[1, 64] y) {{
            pairs = NonZero(near) first = Gather(pairs, i0) rows = Gather(x, first) y = ReduceSum(rows, zero)
        }}""",
        **CONSTANTS,
    )
    assert ("NonZero" in ops(densified(model, "orin"))) == stays_sparse


def test_mask_over_an_inner_axis():
    body = """line = Gather(mask, i0) at = NonZero(line) index = Squeeze(at, zero) columns = Gather <axis = 1> (x, index)
        clean = IsNaN(columns) counted = Cast <to = 1> (clean) y = ReduceSum(counted, one)"""
    check(model_of(body, result="float[b, 1, 4]"))


def test_mask_inside_a_branch():
    then = f"then () => (float[b, t, 4] a) {{ {SELECT} new = Tanh(rows) a = ScatterND(x, index, new) }}"
    other = "other () => (float[b, t, 4] c) { c = Neg(x) }"
    model = model_of(f"y = If <then_branch = {then}, else_branch = {other}> (flag)", ", bool flag")
    dense = check(model, lambda mask: {"flag": np.array(True)})
    assert "NonZero" not in {node.op_type for node in dense.graph.all_nodes()}


def test_rows_that_are_an_output_are_left_alone():
    assert "NonZero" in ops(densified(model_of(f"{SELECT} y = Tanh(rows)", result="float[?, 4]"), "orin"))


@pytest.mark.parametrize("target", ["orin", "rtx"])
@pytest.mark.parametrize(
    "case",
    corpus_cases("idioms", ["compress-masked-sum", "nonzero-masked-update", "pad-computed-pads", "onehot-shape-tensor"])
    + corpus_cases("models", ["wav2vec2-dynamo", "keras-ocr-ctc"]),
)
def test_corpus(case, target):
    result = trtc.compile(case / "model.onnx", target, verify=False)
    (stage,) = result.stages
    assert not {"NonZero", "Compress", "GatherND", "OneHot"} & set(ops(stage))
    for feed in corpus_feeds(case):
        assert_same(run(stage, **feed), run(case / "model.onnx", **feed), 1e-4)


@pytest.mark.parametrize("target", ["orin", "rtx"])
def test_largest_selected_integer(target):
    model = parse("g (int64[n] x, bool[n] keep) => (int64[1] y) { kept = Compress(x, keep) y = ReduceMax(kept) }")
    (stage,) = trtc.compile(model, target, verify=False).stages
    assert run(stage, x=[-7, 9, -3], keep=[True, False, True])[0] == [-3]


@pytest.mark.download
@pytest.mark.parametrize("voice", ["piper", "piper-cori"])
def test_piper_is_dense_and_small(voice):
    nodes = [op for stage in trtc.compile(fetch(voice), "rtx").stages for op in ops(stage)]
    assert not {"NonZero", "ScatterND", "GatherND"} & set(nodes)
    assert len(nodes) <= 1250

"""An unknown is fine; a wrong fact is not."""

import itertools

import numpy as np
import pytest
from factcheck import FactChecker

from support import corpus_cases, corpus_feeds, floats, parse
from trtc.analysis import dims
from trtc.analysis.dims import Origin
from trtc.onnx_io.lift import lift
from trtc.profiles.request import ShapeRequest

ANY_SIZE = ShapeRequest(allow_empty=True)


def resized_feeds(program, feed, count=12):
    """The feed with its free axes cut or repeated: to 0, to 1, and to sizes near what they were."""
    shapes = {value.name: program.fact(value).shape for value in program.graph.inputs}
    original = {
        dims.as_symbol(dim): size for name, shape in shapes.items() for dim, size in zip(shape, feed[name].shape)
    }
    original.pop(None, None)
    random = np.random.default_rng(0)
    choices = [dict.fromkeys(original, size) for size in (0, 1)]
    choices += [original | {symbol: size} for symbol in original for size in (0, 1)]
    choices += [{s: max(size + int(random.integers(-3, 9)), 0) for s, size in original.items()} for _ in range(3)]
    for sizes in choices[:count]:
        resized = {}
        for name, array in feed.items():
            for axis, dim in enumerate(shapes[name]):
                array = array.take(np.arange(dims.evaluate(dim, sizes)) % array.shape[axis], axis)
            resized[name] = array
        yield resized


@pytest.mark.parametrize("case", corpus_cases("idioms") + corpus_cases("models"))
def test_facts_hold_on_the_corpus(worker, case):
    program = lift(case / "model.onnx", request=ANY_SIZE)
    checker, feeds = FactChecker(program, worker), corpus_feeds(case)
    assert all(checker.check(feed) for feed in feeds)
    for feed in resized_feeds(program, feeds[0]):
        checker.check(feed)


def check_at_all_small_sizes(worker, model, largest=6):
    program = lift(model, request=ANY_SIZE)
    checker, accepted = FactChecker(program, worker), 0
    symbols = list(program.inputs.symbols)
    for sizes in itertools.product(range(largest + 1), repeat=len(symbols)):
        shapes = {
            v.name: [dims.evaluate(d, dict(zip(symbols, sizes))) for d in program.fact(v).shape]
            for v in program.graph.inputs
        }
        accepted += checker.check({name: floats(*shape) for name, shape in shapes.items()})
    assert accepted


BOUNDS = [-(2**63) + 1, -5, -2, -1, 0, 1, 3, 2**31 - 1, 2**63 - 1]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_with_constant_bounds(worker, step):
    pairs = list(itertools.product(range(len(BOUNDS)), repeat=2))
    nodes = "\n".join(f"s{i}_{j} = Slice(x, b{i}, b{j}, axis, step)" for i, j in pairs)
    joined = ", ".join(f"s{i}_{j}" for i, j in pairs)
    bounds = {f"b{i}": [bound] for i, bound in enumerate(BOUNDS)}
    graph = f"g (float[n] x) => (float[m] y) {{ {nodes} y = Concat<axis=0>({joined}) }}"
    check_at_all_small_sizes(worker, parse(graph, axis=[0], step=[step], **bounds))


SIZE_GRAPHS = {
    "slice_by_sizes": "d = Sub(n, m) e = Neg(m) s = Slice(a, d, n) t = Slice(a, m, n) u = Slice(a, e, n) y = Concat<axis=0>(s, t, u)",
    "broadcast": "y = Add(a, b)",
    "expand": "y = Expand(a, m)",
    "truncating_division": "d = Sub(n, m) q = Div(d, two) r = Mod(d, two) f = Mod<fmod=1>(d, two) c = Concat<axis=0>(q, r, f) y = Cast<to=1>(c)",
    "division_by_a_size": "d = Add(m, one) e = Sub(one, n) q = Div(e, d) r = Mod(e, d) c = Concat<axis=0>(q, r) y = Cast<to=1>(c)",
    "comparisons": "l = Less(n, m) e = Equal(n, m) o = Or(l, e) x = Xor(o, l) w = Where(x, n, two) y = ConstantOfShape(w)",
    "reshape_by_zero": "t = Concat<axis=0>(m, n) o = Expand(zero_f, t) r = Concat<axis=0>(n, m) q = Reshape(o, r) y = Reshape(q, minus)",
    "reshape_rest": "t = Concat<axis=0>(minus, two) r = Reshape(a, t) y = Flatten<axis=0>(r)",
    "ranges": "s = Squeeze(n) t = Squeeze(m) k = Squeeze(two) j = Neg(k) u = Range(s, t, k) v = Range(s, t, j) c = Concat<axis=0>(u, v) y = Cast<to=1>(c)",
    "uneven_split": "p, q, r = Split<num_outputs=3>(a) y = Concat<axis=0>(r, q, p)",
    "pad_and_tile": "d = Sub(m, two) p = Concat<axis=0>(one, d) q = Pad(a, p) y = Tile(q, m)",
    "empty_reductions": "i = Cast<to=6>(a) c = Clip(i, lo, hi) x = ReduceMax(c) s = ReduceSum(c) j = Concat<axis=0>(x, s) y = Cast<to=1>(j)",
    "wrap_around": "k = Mul(n, big) c = Cast<to=3>(k) d = Cast<to=6>(k) e = Cast<to=1>(c) f = Cast<to=1>(d) y = Add(e, f)",
    "selection": "g = Greater(a, zero_f) z = NonZero(g) t = Transpose(z) y = GatherND(a, t)",
}  # fmt: skip


@pytest.mark.parametrize("body", SIZE_GRAPHS.values(), ids=SIZE_GRAPHS)
def test_arithmetic_on_sizes(worker, body):
    graph = f"g (float[N] a, float[M] b) => (float[] y) {{ n = Shape(a) m = Shape(b) {body} }}"
    constants = {"one": [1], "two": [2], "minus": [-1], "big": [10**9 + 77], "zero_f": np.float32(0)}
    check_at_all_small_sizes(worker, parse(graph, **constants, lo=np.int32(-1), hi=np.int32(1)))


WINDOWS = [
    f"{op}<{attributes}>({operands})"
    for op, operands, kernel in [
        ("Conv", "x, w", ""),
        ("MaxPool", "x", "kernel_shape=[3], "),
        ("ConvTranspose", "x, w", ""),
    ]
    for attributes in [
        kernel + each
        for each in ("strides=[2]", "strides=[3], pads=[1,2]", 'strides=[2], auto_pad="SAME_LOWER"', "dilations=[2]")
    ]
] + [
    f"AveragePool<kernel_shape=[{k}], strides=[{s}], pads=[{p},{p}], ceil_mode=1>(x)"
    for k, s, p in [(2, 2, 1), (3, 2, 0), (2, 3, 0)]
]


@pytest.mark.parametrize("node", WINDOWS)
def test_windows(worker, node):
    graph = f"g (float[1,1,n] x) => (float[] z) {{ y = {node} z = Neg(y) }}"
    check_at_all_small_sizes(worker, parse(graph, w=floats(1, 1, 3)), largest=12)


def facts_of(model):
    program = lift(model)
    return [program.fact(value) for value in program.graph.outputs]


def test_contents_survive_the_two_dimensional_detour_of_pytorch_pads():
    (pads,) = facts_of(
        parse(
            """g (float[n] x) => (int64[4] y) {
                n = Shape(x)  extra = Add(n, one)  flat = Concat<axis=0>(one, extra, zeros)
                pairs = Reshape(flat, two_wide)  flipped = Slice(pairs, minus, far, zero, minus)
                sides = Transpose(flipped)  y = Reshape(sides, minus) }""",
            one=[1], zeros=[0, 0], two_wide=[-1, 2], minus=[-1], far=[-(2**63) + 1], zero=[0],
        )
    )  # fmt: skip
    assert list(map(str, pads.content)) == ["0", "1", "0", "n + 1"]


def test_a_shape_that_depends_on_data_says_so():
    selected, kept = facts_of(parse("g (float[n] x) => (int64[] y, float[] z) { y = NonZero(x)  z = Relu(x) }"))
    assert selected.shape_depends_on_data
    assert kept.shape_origin == Origin.SHAPE


def test_value_ranges_follow_integer_arithmetic():
    graph = "g (int32[n] x) => (int32[] y) { c = Clip(x, lo, hi)  s = Mul(c, c)  y = Sub(s, hi) }"
    (fact,) = facts_of(parse(graph, lo=np.int32(0), hi=np.int32(9)))
    assert fact.bounds == (-9, 72)

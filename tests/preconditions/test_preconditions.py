"""An input that a compiled model would answer wrongly is refused, and an ordinary one costs nothing."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import trtc
from support import assert_runs_alike, assert_same, floats, needs_rtx, ops, parse, run, saved_and_loaded
from trtc.backend.tensorrt import build_folder
from trtc.cli import main
from trtc.errors import UsageError, VerificationError
from trtc.onnx_io.save import to_proto
from trtc.runtime.host import Reference
from trtc.runtime.model import Model, OnnxRunner
from trtc.serving.batching import largest_batch

TIMES = np.array([1_700_000_000, 1_700_000_100])
LARGE = np.array([5, 70_000])


def in_32_bits(model):
    """As TensorRT 8 computes: every int64 result wraps around."""

    def wrap(graph):
        declared = (*graph.value_info, *graph.output)
        wide = {each.name for each in declared if each.type.tensor_type.elem_type == TensorProto.INT64}
        for position, node in reversed(list(enumerate(graph.node))):
            for each in (each for each in node.attribute if each.HasField("g")):
                wrap(each.g)
            for index, name in enumerate(node.output):
                if name in wide:
                    node.output[index] = f"{name}.64"
                    graph.node.insert(position + 1, helper.make_node("Cast", [f"{name}.32"], [name], to=7))
                    graph.node.insert(position + 1, helper.make_node("Cast", [f"{name}.64"], [f"{name}.32"], to=6))

    proto = onnx.shape_inference.infer_shapes(to_proto(model))
    wrap(proto.graph)
    return proto


def on_host_and_device(result, folder):
    stages = zip(result.manifest.stages, result.stages)
    runners = [OnnxRunner(stage, Reference(in_32_bits(model))) for stage, model in stages]
    return saved_and_loaded(result, folder), Model(result.manifest, runners, "tensorrt")


def flags(result):
    return [flag for stage in result.manifest.stages for flag in stage.flags or ()]


def case(signature, body, good, bad, **weights):
    return parse(f"g {signature} {{ {body} }}", **weights), good, bad


VECTOR, PAIR = "(int64[n] x) => (int64[] y)", "(int64[n] x, int64[n] z) => (int64[] y)"
SQUARE = "t () => (int64[n] a) { a = Mul(x, x) }"
OVERFLOWS = {
    "midpoint": case(
        PAIR, "s = Add(x, z) y = Div(s, k)", {"x": TIMES // 2, "z": TIMES // 2}, {"x": TIMES, "z": TIMES}, k=2
    ),
    "hash": case(
        PAIR,
        "s = Mul(x, k) u = Add(s, z) y = Mod(u, p)",
        {"x": [42_000, -3], "z": [50_000, 6]},
        {"x": [50_000, 3], "z": [5, 6]},
        k=50257,
        p=10007,
    ),
    "last_bit": case(
        PAIR, "y = Mul(x, z)", {"x": [-(2**16), 2**31 - 1], "z": [2**15, 1]}, {"x": [2**16], "z": [2**15]}
    ),
    "image_sum": case(
        "(uint8[1, 3, height, width] x) => (int64 y)",
        "w = Cast<to=7>(x) y = ReduceSum<keepdims=0>(w)",
        {"x": np.full((1, 3, 1920, 1920), 150, np.uint8)},
        {"x": np.full((1, 3, 1920, 1920), 220, np.uint8)},
    ),
    "microseconds": case(
        "(float[n] x) => (int64[n] y)",
        "a = Mul(x, k) y = Cast<to=7>(a)",
        {"x": np.float32([1, -2000])},
        {"x": np.float32([1, 3600])},
        k=np.float32(1e6),
    ),
    "cast_to_32_bits": case(
        "(float[n] x) => (int32[n] y)",
        "a = Exp(x) w = Cast<to=7>(a) s = Add(w, w) y = Cast<to=6>(s)",
        {"x": np.float32([0, 21.4])},
        {"x": np.float32([23])},
    ),
    "mean_of_int32": case(
        "(int32[n] x) => (int32[1] y)", "y = ReduceMean(x)", {"x": np.int32(LARGE)}, {"x": np.int32(TIMES)}
    ),
    "running_sum": case(VECTOR, "y = CumSum(x, k)", {"x": LARGE}, {"x": TIMES}, k=0),
    "product": case(VECTOR, "y = ReduceProd(x)", {"x": np.arange(1, 13)}, {"x": np.arange(1, 14)}),
    "power": case(VECTOR, "y = Pow(x, k)", {"x": [1290, -7]}, {"x": [1291]}, k=3),
    "negation": case(VECTOR, "y = Abs(x)", {"x": -TIMES}, {"x": [-(2**31)]}),
    "matmul": case(
        "(int64[n, 12] x) => (int64[n, 2] y)",
        "y = MatMul(x, w)",
        {"x": np.full((2, 12), 5000)},
        {"x": np.full((2, 12), 70_000)},
        w=np.arange(24).reshape(12, 2) * 300,
    ),
    "scatter": case(
        "(int64[2] x) => (int64[1] y)",
        'y = ScatterElements<reduction="add">(zero, at, x)',
        {"x": LARGE},
        {"x": TIMES},
        zero=[0],
        at=[0, 0],
    ),
    "sizes": case(
        "(float[n] x) => (int64 y)", "s = Size(x) y = Mul(s, k)", {"x": floats(20)}, {"x": floats(30)}, k=10**8
    ),
    "unsigned": case(
        "(uint32[n] x) => (int64[n] y)", "y = Cast<to=7>(x)", {"x": np.uint32(TIMES)}, {"x": np.uint32(2 * TIMES)}
    ),
    "wide_input": case(VECTOR, "y = Clip(x, a, b)", {"x": TIMES}, {"x": [5, 2**40]}, a=0, b=2**63 - 1),
    "at_a_shrunk_limit": case(
        "(int64[n] x) => (bool[n] y)", "y = Less(x, k)", {"x": TIMES}, {"x": [2**31 - 1]}, k=2**40
    ),
    "only_a_shrunk_limit": case(
        "(int64[n] x, bool[n] m) => (int64[1] y)",
        "f = Where(m, x, k) y = ReduceMin(f)",
        {"x": TIMES, "m": [False, True]},
        {"x": TIMES, "m": [False, False]},
        k=2**63 - 1,
    ),
    "branch": case(
        "(int64[n] x, bool c) => (int64[n] y)",
        f"y = If(c) <then_branch = {SQUARE}, else_branch = e () => (int64[n] b) {{ b = Add(x, x) }}>",
        {"x": LARGE, "c": False},
        {"x": LARGE, "c": True},
    ),
    "loop": case(
        "(int64[2] x, int64 trips) => (int64[2] y)",
        """y = Loop(trips, go, x) <body = b (int64 i, bool c, int64[2] s) => (bool d, int64[2] u) {
            d = Identity(c)  t = Mul(s, s)  r = Add(t, x)  u = Mod(r, p) }>""",
        {"x": [3, 200], "trips": 2},
        {"x": [3, 200], "trips": 9},
        go=True,
        p=1_000_003,
    ),
    "scan": case(
        "(int64[n, 2] x) => (int64[2] y, int64[n, 2] all)",
        """y, all = Scan(zeros, x) <num_scan_inputs=1, body = b (int64[2] s, int64[2] e) => (int64[2] u, int64[2] v) {
            u = Add(s, e)  v = Neg(u) }>""",
        {"x": [TIMES // 2] * 2},
        {"x": [TIMES] * 2},
        zeros=[0, 0],
    ),
    "before_a_cut": case(
        "(int64[n] x) => (int64[m] y)",
        "s = Mul(x, x) r = Mod(s, k) c = ReduceMax<keepdims=0>(r) y = Range(zero, c, one)",
        {"x": [5, 40_000]},
        {"x": LARGE},
        k=97,
        zero=0,
        one=1,
    ),
}

FLOAT = "(float[n] x) => (float[] y)"
OTHERS = {
    "fmod": case(
        FLOAT,
        "y = Mod<fmod=1>(x, k)",
        {"x": np.float32([4e11, -3.5, np.inf])},
        {"x": np.float32([1, 1e15])},
        k=np.float32(7),
    ),
    "fmod_by_data": case(
        "(float[n] x, float[n] d) => (float[n] y)",
        "y = Mod<fmod=1>(x, d)",
        {"x": np.float32([1e20, 3, np.inf]), "d": np.float32([3e10, 0, 2])},
        {"x": np.float32([1e3]), "d": np.float32([3e-10])},
    ),
    "integers_as_floats": case(
        "(int32[n] x) => (int32[n] y)",
        "y = Shrink<lambd=1.5, bias=1.0>(x)",
        {"x": np.int32([2**24 - 1, -9])},
        {"x": np.int32([2**24 + 3])},
    ),
    "unique": case(FLOAT, "y = Unique(x)", {"x": np.float32([2, np.inf, 2])}, {"x": np.float32([2, np.nan, 1])}),
}


def arrays(feed):
    return {name: np.asarray(each) for name, each in feed.items()}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_of_32_bits_is_refused_alike_on_the_host_and_the_device(name, tmp_path):
    model, good, bad = OVERFLOWS[name]
    messages = set()
    for loaded in on_host_and_device(trtc.compile(model, "orin", verify=False), tmp_path):
        assert_runs_alike(model, loaded, **good)
        with pytest.raises(UsageError, match=r"(?s)32.*help: choose a target") as refusal:
            loaded.run(arrays(bad))
        messages.add(str(refusal.value))
    assert len(messages) == 1


@pytest.mark.parametrize("name", ["midpoint", "hash", "microseconds", "loop"])
def test_a_target_with_int64_checks_nothing(name, tmp_path):
    model, _, bad = OVERFLOWS[name]
    result = trtc.compile(model, "rtx")
    assert not flags(result) and not any(each.range for each in result.manifest.inputs)
    assert_runs_alike(model, saved_and_loaded(result, tmp_path), **bad)


@pytest.mark.parametrize("target", ["orin", "rtx"])
@pytest.mark.parametrize("name", OTHERS)
def test_what_a_rule_requires_of_its_operands_is_enforced(name, target, tmp_path):
    model, good, bad = OTHERS[name]
    loaded = saved_and_loaded(trtc.compile(model, target), tmp_path)
    assert_runs_alike(model, loaded, **good)
    with pytest.raises(UsageError, match="help: "):
        loaded.run(bad)


def test_a_uint64_is_ranked_only_within_31_bits(tmp_path):
    model = parse("g (int64[n] x) => (int64[1] y) { u = Cast<to=13>(x) y = ArgMax(u) }")
    loaded = saved_and_loaded(trtc.compile(model, "orin", verify=False), tmp_path)
    assert loaded.run({"x": [3, 2**31 - 9, 0]})["y"] == [1]
    with pytest.raises(UsageError, match="ranks a uint64"):
        loaded.run({"x": [3, -1]})


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", ["midpoint", "hash", "wide_input", "fmod"])
def test_given_inputs_that_break_a_precondition_are_an_error(name, verify):
    model, good, bad = (OVERFLOWS | OTHERS)[name]
    assert trtc.compile(model, "orin", inputs=[good], verify=verify).manifest.verification.verified == verify
    with pytest.raises((UsageError, VerificationError), match=r"^--inputs: "):
        trtc.compile(model, "orin", inputs=[good, bad], verify=verify)


def test_integers_that_may_be_anything_are_refused_only_if_they_overflow(tmp_path):
    model = parse(f"g {PAIR} {{ y = Sub(x, z) }}")
    assert_runs_alike(model, saved_and_loaded(trtc.compile(model, "orin"), tmp_path), x=TIMES, z=TIMES[::-1])


def test_a_range_gives_way_to_a_flag_for_given_inputs_that_are_fine(tmp_path):
    model = parse(
        "g (int64[2] x, int64[2] z) => (float[2] y) { d = Sub(x, z)  f = Cast<to=1>(d)  y = MatMul(f, w) }",
        w=floats(2, 2),
    )
    plain, feed = trtc.compile(model, "orin"), {"x": TIMES, "z": TIMES[::-1]}
    assert not flags(plain) and ops(plain.model) == ops(model)
    assert any('"x" is from -1073741823 to 1073741823' in each for each in plain.manifest.preconditions)
    with pytest.raises(UsageError, match=r'(?s)"x" holds 1700000100.*compile with one as --inputs'):
        saved_and_loaded(plain, tmp_path).run(feed)
    loaded = saved_and_loaded(trtc.compile(model, "orin", inputs=[feed]), tmp_path)
    assert_runs_alike(model, loaded, **feed)
    with pytest.raises(UsageError, match='at "d" overflows'):
        loaded.run({"x": TIMES, "z": -TIMES})


IDS = {"x": np.array([[50_256, 0, 262_143]]), "mask": np.array([[1, 1, 0]])}


@pytest.mark.parametrize(
    "body",
    [
        "i = Add(x, one) y = Gather(table, i)",
        "c = CumSum(mask, one) p = Mul(c, mask) i = Add(p, one) y = Gather(table, i)",
        "c = CumSum(mask, one) p = Sub(c, one) y = Cast<to=1>(p)",
        "p = Mul(x, x) i = Cast<to=6>(p) y = Cast<to=1>(i)",
        "r = Mod(x, seven) p = Mul(r, seven) y = Cast<to=1>(p)",
        "f = Cast<to=1>(x) s = Sigmoid(f) t = Mul(s, byte) i = Cast<to=7>(t) y = Cast<to=1>(i)",
        "f = Cast<to=1>(x) a = ArgMax<axis=1>(f) n = Size(x) p = Mul(a, n) y = Cast<to=1>(p)",
    ],
)
def test_ordinary_integers_need_no_flag(body, tmp_path):
    weights = {"one": 1, "seven": 7, "byte": np.float32(255), "table": floats(2**18 + 1)}
    layer = "u = Unsqueeze(y, last)  out = MatMul(u, w)"
    graph = f"g (int64[batch, tokens] x, int64[batch, tokens] mask) => (float[] out) {{ {body}  {layer} }}"
    model = parse(graph, **weights, last=[-1], w=floats(1, 4))
    result = trtc.compile(model, "orin", verify=False)
    assert len(result.model.graph.outputs) == 1 and result.manifest.format == 1
    for loaded in on_host_and_device(result, tmp_path):
        assert_runs_alike(model, loaded, **IDS)


def test_the_length_of_a_long_mask_needs_no_flag():
    model = parse(
        """g (int64[1, samples] mask) => (bool[1, samples] y) {
            length = ReduceSum(mask)  n = Size(mask)  places = Range(zero, n, one)  y = Less(places, length) }""",
        zero=0,
        one=1,
    )
    result = trtc.compile(model, "orin", verify=False)
    assert not flags(result) and result.manifest.inputs[0].range.max == (2**31 - 1) // 480_000


def test_a_cast_that_is_only_clipped_saturates(tmp_path):
    model = parse("g (float[n] x) => (int64[n] y) { e = Exp(x) i = Cast<to=7>(e) y = Clip(i, a, b) }", a=1, b=9)
    result = trtc.compile(model, "orin")
    assert not flags(result)
    for loaded in on_host_and_device(result, tmp_path):
        assert_runs_alike(model, loaded, x=np.float32([-5, 1, 22, 30]))


def test_a_flag_lets_requests_be_joined(tmp_path):
    model = parse("g (int64[1, 4] x) => (int64[1, 4] y) { s = Mul(x, x) y = Mod(s, p) }", p=977)
    result = trtc.compile(model, "orin", batch="1:2:8")
    manifest = result.save(tmp_path / "out")
    assert [each.name for each in manifest.outputs] == ["y"]
    assert [each.name for each in manifest.stages[0].outputs] == ["y", "trtc_flag"]
    assert largest_batch(tmp_path / "out", manifest) == 8
    assert run(result.model, x=[[1, 2, 3, 4], [1, 70_000, 3, 4]])[1].tolist() == [0, 1]


def test_a_flag_survives_fp16(tmp_path):
    model = parse(
        "g (int64[n] x) => (float[n, 64] y) { s = Mul(x, x) i = Mod(s, p) e = Gather(t, i) y = MatMul(e, t) }",
        p=64,
        t=floats(64, 64),
    )
    result = trtc.compile(model, "orin", precision="fp16")
    assert result.manifest.accuracy.fp16_layers == 1
    loaded = saved_and_loaded(result, tmp_path)
    assert_same([loaded.run({"x": [5, 46_340]})["y"]], run(model, x=[5, 46_340]), 1e-2)
    with pytest.raises(UsageError, match="overflows"):
        loaded.run({"x": LARGE})


@pytest.mark.parametrize("target", ["orin", "nano"])
@pytest.mark.parametrize("name", ["hash", "branch", "loop", "scan", "before_a_cut"])
def test_a_network_with_flags_is_legal_and_verified(name, target):
    result = trtc.compile(OVERFLOWS[name][0], target, inputs=[OVERFLOWS[name][1]])
    assert flags(result) and result.manifest.verification.verified
    for stage in result.stages:
        assert not trtc.check(stage, target, disable="preconditions").fixed


@needs_rtx
@pytest.mark.parametrize("parser", [False, True])
def test_a_network_with_flags_builds(parser, tmp_path):
    trtc.compile(OTHERS["fmod_by_data"][0], "rtx").save(tmp_path / "out")
    (stage,) = build_folder(tmp_path / "out", parser=parser, quick=True).stages
    assert [each.name for each in stage.flags] == ["trtc_flag"] == [stage.ports[-1].name]


def test_the_command_refuses_and_writes_nothing(tmp_path, capsys):
    model, _, bad = OVERFLOWS["hash"]
    trtc.compile(model, "orin").save(tmp_path / "out")
    np.savez(tmp_path / "feed.npz", **bad)
    files = ["--inputs", str(tmp_path / "feed.npz"), "-o", str(tmp_path / "got.npz")]
    assert main(["run", str(tmp_path / "out"), *files]) == 2
    assert "overflows the 32 bits" in capsys.readouterr().err and not (tmp_path / "got.npz").exists()


def test_a_folder_with_flags_has_a_format_that_older_readers_refuse(tmp_path):
    trtc.compile(OVERFLOWS["hash"][0], "orin").save(tmp_path / "out")
    data = json.loads((path := tmp_path / "out/manifest.json").read_text())
    assert data["format"] == 2
    data["stages"][0]["flags"][0]["name"] = "gone"
    path.write_text(json.dumps(data))
    with pytest.raises(UsageError, match='damaged: no stage gives "gone"'):
        trtc.load(tmp_path / "out")


def test_a_range_that_the_user_gave_for_an_integer_is_enforced(tmp_path):
    model = parse(
        "g (int32[1] k, float[3] x) => (float[3] y) { c = Less(k, ten) y = Where(c, x, z) }",
        ten=np.int32(10),
        z=floats(3),
    )
    shapes = {"min_shapes": {"k": [1]}, "opt_shapes": {"k": [2]}, "max_shapes": {"k": [5]}}
    loaded = saved_and_loaded(trtc.compile(model, "rtx", **shapes), tmp_path)
    assert_runs_alike(model, loaded, k=np.int32([5]), x=floats(3))
    with pytest.raises(UsageError, match=r'"k" holds \[12\], outside the compiled range'):
        loaded.run({"k": [12], "x": floats(3)})


def test_more_boxes_than_float32_can_number_are_refused():
    model = parse("g (float[1, n, 4] b, float[1, 1, n] s) => (int64[m, 3] y) { y = NonMaxSuppression(b, s, k) }", k=[9])
    with pytest.raises(UsageError, match="16777216"):
        trtc.compile(model, "rtx", verify=False, dims={"n": f"1:100:{2**25}"})

"""Types that a target lacks, inside the model and at its edges."""

import ml_dtypes
import numpy as np
import pytest

import trtc
from support import floats, ops, parse, skip_on_old_onnxruntime
from trtc.errors import UsageError
from trtc.runtime.validate import converted
from typed_support import TARGETS, check, integers

NARROW = ["int8", "uint8", "int16", "uint16", "uint32", "uint64"]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("target", TARGETS)
def test_arithmetic_wraps_around(dtype, target):
    skip_on_old_onnxruntime("gets Max wrong for int64 beyond 31 bits", (dtype, target) == ("uint32", "rtx"))
    a, b = integers(dtype, 40), integers(dtype, 40, seed=5) >> np.arange(40, dtype=dtype) % 7
    if target == "orin" and dtype in ("uint32", "uint64"):  # `wide` has 32 bits there, and so has a uint64
        a, b = a >> np.array(a.itemsize * 8 - 15, dtype), b >> np.array(b.itemsize * 8 - 15, dtype)
    b[(b == 0) | (b == -1)] = 3
    t = f"{dtype}[40]"
    model = parse(f"""g ({t} a, {t} b) => ({t} rest, {t} most, bool[40] less, float[40] real, int64[40] wide) {{
        product = Mul(a, b)
        gap = Sub(product, a)
        rest = Mod(gap, b)
        most = Max(gap, a, b)
        less = LessOrEqual(gap, b)
        real = Cast<to=1>(gap)
        wide = Cast<to=7>(gap)
    }}""")
    gap = a * b - a
    expected = [gap % b, np.maximum.reduce([gap, a, b]), gap <= b, gap.astype(np.float32), gap.astype(np.int64)]
    check(model, target, expected, a=a, b=b)


@pytest.mark.parametrize(("target", "stage_dtype"), [("orin", "uint8"), ("rtx", "uint8"), ("nano", "int32")])
def test_images_stay_bytes_where_the_target_reads_them(target, stage_dtype):
    model = parse("g (uint8[2,3] x) => (uint8[3,2] y, uint8[2,3] same) { y = Transpose(x) same = Identity(x) }")
    manifest = check(model, target, x=integers("uint8", 2, 3)).manifest
    assert {each.dtype for each in (*manifest.inputs, *manifest.outputs)} == {"uint8"}
    assert {each.dtype for each in (*manifest.stages[0].inputs, *manifest.stages[0].outputs)} == {stage_dtype}


def test_an_image_is_cast_once():
    model = parse("g (uint8[n,3] x) => (float[3,n] y) { t = Transpose(x) y = Cast<to=1>(t) }")
    assert ops(check(model, "orin", x=integers("uint8", 2, 3)).model) == ["Cast", "Transpose"]


def test_pooling_bytes():
    model = parse("g (int8[1,1,4,4] x) => (int8[1,1,3,3] y) { y = MaxPool<kernel_shape=[2,2]>(x) }")
    check(model, "orin", x=integers("int8", 1, 1, 4, 4))


def test_values_carried_by_control_flow():
    model = parse(
        """g (uint8[3] x, bool c) => (uint8[3] y, uint8[3] z) {
        y = Loop(trips, yes, x) <body = body (int64 i, bool go, uint8[3] v) => (bool again, uint8[3] w) {
            again = Identity(go)
            w = Mul(v, x)
        }>
        z = If(c) <
            then_branch = a () => (uint8[3] r) { r = Add(x, y) },
            else_branch = b () => (uint8[3] s) { s = Identity(x) }>
    }""",
        trips=3,
        yes=True,
    )
    check(model, "orin", x=np.uint8([3, 7, 201]), c=np.array(True))


def test_float64_becomes_float32_and_says_so():
    model = parse("g (double[4] x) => (double[4] y) { low = Min(x, most) y = Tanh(low) }", most=np.finfo(float).max)
    manifest = check(model, "orin", x=floats(4).astype(np.float64)).manifest
    assert (manifest.inputs[0].dtype, manifest.stages[0].inputs[0].dtype) == ("float64", "float32")
    assert any("float64" in each and "digits" in each for each in manifest.preconditions)
    assert trtc.compile(model, "orin").manifest.verification.verified


@pytest.mark.parametrize(("code", "dtype"), [(16, ml_dtypes.bfloat16), (17, ml_dtypes.float8_e4m3fn)])
def test_a_cast_through_a_small_float_still_rounds(code, dtype):
    x = np.concatenate([floats(57) * 9, np.float32([0, 1, -2, 1e-3, 1 + 2**-8, 1 + 2**-4, np.nan])])
    model = parse(f"g (float[64] x) => (float[64] y) {{ small = Cast<to={code}>(x) y = Cast<to=1>(small) }}", 19)
    check(model, "orin", [x.astype(dtype).astype(np.float32)], tolerance=0, x=x)


@pytest.mark.parametrize(
    ("array", "dtype"), [(np.int64([2**31]), "int32"), (np.uint64([2**63]), "int32"), (np.float64([1e39]), "float32")]
)
def test_the_runtime_refuses_what_an_engine_cannot_hold(array, dtype):
    with pytest.raises(UsageError, match=f"does not fit the {dtype}"):
        converted("x", array, np.dtype(dtype))


def test_a_layer_that_lacks_bfloat16_gets_float32():
    model = parse("g (bfloat16[2,4] x) => (bfloat16[2,4] y) { y = LpNormalization(x) }", 22)
    graph = trtc.compile(model, "rtx", verify=False).model.graph
    assert graph[0].op_type == graph[-1].op_type == "Cast"
    assert graph.outputs[0].dtype.name == "BFLOAT16"


def test_bfloat16_inputs_and_outputs_survive_a_target_without_them():
    x = floats(2, 4).astype(ml_dtypes.bfloat16)
    check(parse("g (bfloat16[2,4] x) => (bfloat16[2,4] y) { y = Mul(x, x) }"), "orin", [x * x], x=x)

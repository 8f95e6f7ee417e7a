"""Every limit in the target tables is what makes some small graph illegal."""

import functools

import pytest

from support import parse
from trtc.onnx_io.lift import lift
from trtc.pipeline.blockers import find_blockers
from trtc.targets import find_target
from trtc.targets.limits import LIMITS


def branch(inputs, then, otherwise="e = Abs(x)"):
    return f"""(bool c, {inputs}) => (y) {{
        y = If(c) <then_branch = a () => (t) {{{then}}}, else_branch = b () => (e) {{{otherwise}}}>
    }}"""


def loop(body, limits="n, c"):
    return f"""(float[2] x, int64 n, bool c) => (y) <int64 big = {{4294967296}}> {{
        y = Loop({limits}, x) <body = b (int64 i, bool go, v) => (on, next) {{on = Not(go) {body}}}>
    }}"""


def rnn(call, weights="1,1,1"):
    return f"(float[1,1,1] x, float[{weights}] w) => (y) {{y = {call}}}"


def resize(shape, scales, attributes='mode="nearest"'):
    rank = len(shape.split(","))
    return f"(float[{shape}] x) => (y) <float[{rank}] s = {{{scales}}}> {{y = Resize<{attributes}>(x, , s)}}"


# A release, a part of the reason that it must give, and the graph.
# fmt: off
CASES = [
    # types.py
    ("rtx", "integer inputs are not supported", "(int32[2] x) => (y) {y = Relu(x)}"),
    ("trt-8.5", "rejected, or compared in float32", "(int32[2,3] x) => (y) {y = ArgMax(x)}"),
    ("trt-8.5", "integer inputs are not supported", "(int32[2] x) => (y) {y = Sign(x)}"),
    ("rtx", "base and the exponent", "(float[2] x, int32[2] p) => (y) {y = Pow(x, p)}"),
    ("rtx", "rejected, or rounded", "(int32[2] x) => (y) {y = ReduceMean(x)}"),
    ("rtx", "bool inputs", "(bool[2] x) => (y) {y = ReduceMax(x)}"),
    ("trt-8.5", "bool inputs", "(bool[2] a, bool[2] b) => (y) {y = Equal(a, b)}"),
    ("trt-8.2", "bool inputs", "(bool[2] x, int32[2] i) => (y) {y = Gather(x, i)}"),
    ("trt-8.2", "bool inputs", "(bool[2] c, bool[2] a, bool[2] b) => (y) {y = Where(c, a, b)}"),
    ("trt-8.2", "casting to bool", "(float[2] x) => (y) {y = Cast<to=9>(x)}"),
    ("rtx", "negative integers", "(int32[2] a, int32[2] b) => (y) {y = Mod(a, b)}"),
    ("rtx", "need fmod=1", "(float[2] a, float[2] b) => (y) {y = Mod<fmod=1>(a, b)}"),
    ("rtx", "loses precision", "(float[2] a) => (y) <float b = {3}> {y = Mod<fmod=1>(a, b)}"),
    ("rtx", "float32 Div is approximate", "(float[2] a, float[2] b) => (y) {q = Div(a, b) y = Floor(q)}"),
    ("rtx", "input and the grid", "(float16[1,1,2,2] x, float[1,2,2,2] g) => (y) {y = GridSample(x, g)}"),
    ("rtx", "bfloat16 inputs", "(bfloat16[2] x) => (y) {y = Mish(x)}"),
    ("trt-8.2", "floating-point inputs are not supported", "(float a, float b, float c) => (y) {y = Range(a, b, c)}"),
    ("trt-8.5", "can overflow", "(uint8[2] x) => (y) <int64 k = {16777216}> {w = Cast<to=7>(x) y = Mul(w, k)}"),
    ("trt-8.5", "the fill value", "(int64[1] n) => (y) {y = ConstantOfShape<value=int64[1] {4294967296}>(n)}"),
    ("rtx", "zero point must be constants",
     "(float[2] x, float s) => (y) <int8 z = {0}> {y = QuantizeLinear(x, s, z)}"),
    ("rtx", "symmetric int8", "(float[2] x) => (y) <float s = {1}, int8 z = {3}> {y = QuantizeLinear(x, s, z)}"),
    ("rtx", "scale must be positive",
     "(float[2] x) => (y) <float s = {-1}, int8 z = {0}> {y = QuantizeLinear(x, s, z)}"),
    ("rtx", "block_size and precision",
     "(float[1,4] x) => (y) <float[1,2] s = {1,1}, int8[1,2] z = {0,0}> {y = QuantizeLinear<block_size=2>(x, s, z)}"),
    ("trt-8.5", "scale must be float32",
     "(float16[2] x) => (y) <float16 s = {15360}, int8 z = {0}> {y = QuantizeLinear(x, s, z)}"),
    ("trt-8.5", "defaults to axis=0",
     "(float[2,2] x) => (y) <float[2] s = {1,2}, int8[2] z = {0,0}> {y = QuantizeLinear(x, s, z)}"),
    ("trt-7.1", "explicit quantization",
     "(float[2] x) => (y) <float s = {1}, int8 z = {0}> {y = QuantizeLinear(x, s, z)}"),
    ("rtx", "int8 input must be", "(int8[2] x) => (y) <float s = {1}, int8 z = {0}> {y = DequantizeLinear(x, s, z)}"),
    # operands.py
    ("rtx", "axes input must be a constant", "(float[2,3] x, int64[1] a) => (y) {y = ReduceSum(x, a)}"),
    ("rtx", "axes input must be a constant", "(float[2,3] x, int64[1] a) => (y) {y = Slice(x, a, a, a)}"),
    ("rtx", "axis input must be a constant", "(float[2,3] x, int64 a) => (y) {y = CumSum(x, a)}"),
    ("rtx", "depth input must be a constant", "(int64[2,3] i, int64 d, float[2] v) => (y) {y = OneHot(i, d, v)}"),
    ("trt-8.5", "K must be a constant", "(float[9] x, int64[1] k) => (y) {y, i = TopK(x, k)}"),
    ("trt-7.1", "min, max, pads and value", "(float[2] x, float lo) => (y) {y = Clip(x, lo)}"),
    ("rtx", "size must be a constant", "(int64 n) => (y) {y = HannWindow(n)}"),
    ("rtx", "frame_step, window and frame_length",
     "(float[1,16,1] x, int64 step, float[4] w) => (y) {y = STFT(x, step, w)}"),
    ("trt-8.5", "start and end", "(float[n,3] x) => (y) {y = Shape<start=1>(x)}"),
    ("trt-7.1", "allowzero", "(float[2,3] x, int64[1] s) => (y) {y = Reshape<allowzero=1>(x, s)}"),
    ("rtx", "axes input is required", "(float[1,3] x) => (y) {y = Squeeze(x)}"),
    ("rtx", "axes input is required", "(float[2,3] x, int64[1] a, int64[1] b) => (y) {y = Slice(x, a, b)}"),
    ("rtx", "axes input is not supported",
     "(float[2,3] x) => (y) <int64[2] p = {1,1}, int64[1] a = {0}> {y = Pad(x, p, , a)}"),
    ("rtx", "constant_value must be a scalar",
     "(float[2] x, float[1] v) => (y) <int64[2] p = {1,1}> {y = Pad(x, p, v)}"),
    ("trt-8.5", "mode=wrap", '(float[2] x) => (y) <int64[2] p = {1,1}> {y = Pad<mode="wrap">(x, p)}'),
    ("trt-8.5", "must not be negative", "(float[4] x) => (y) <int64[2] p = {-1,1}> {y = Pad(x, p)}"),
    ("rtx", "give wrong values", '(float[4] x) => (y) <int64[2] p = {-1,1}> {y = Pad<mode="reflect">(x, p)}'),
    ("trt-8.5", "upper defaults to 0", "(float[2,2] x) => (y) {y = Trilu(x)}"),
    ("rtx", "dynamic shapes", "(float[n,2] x) => (y) {y = EyeLike(x)}"),
    ("rtx", "cannot be a shape tensor",
     "(int64[2] i) => (y) <int64 d = {3}, int64[2] v = {0,1}> {y = OneHot(i, d, v)}"),
    ("trt-8.5", "sequence_lens", "(float[3,2] x, int64[2] n) => (y) {y = ReverseSequence(x, n)}"),
    ("rtx", "reduction attribute",
     '(float[4] x, int64[2] i, float[2] u) => (y) {y = ScatterElements<reduction="add">(x, i, u)}'),
    ("trt-8.5", "negative indices", "(float[4] x, int64[2,1] i) => (y) {y = GatherND(x, i)}"),
    ("rtx", "updates must not be longer", "(float[2] x, int64[n] i, float[n] u) => (y) {y = ScatterElements(x, i, u)}"),
    ("rtx", "updates must not be longer", "(float[2] x, int64[4] i, float[4] u) => (y) {y = ScatterElements(x, i, u)}"),
    ("trt-8.5", "at most 7 dimensions", "(float[2,2,2,2,2] x, int64[2,2,2,2] i) => (y) {y = Gather(x, i)}"),
    ("rtx", "at most 3840", "(float[5000] x) => (y) <int64[1] k = {3841}> {y, i = TopK(x, k)}"),
    ("trt-8.2", "at most 1024", "(float[5000] x) => (y) <int64[1] k = {1025}> {y, i = TopK(x, k)}"),
    ("trt-8.5", "last four", "(float[2,2,2,2,2] x) => (y) {y = ArgMax(x)}"),
    ("rtx", "at least 2-D", "(float[2] x) => (y) {y = Softmax(x)}"),
    ("rtx", "noop_with_empty_axes", "(float[2] x) => (y) {y = ReduceSum<noop_with_empty_axes=1>(x)}"),
    ("rtx", "reducing a scalar", "(float x) => (y) {y = ReduceSum(x)}"),
    ("trt-8.5", "Log(Sum(Exp(x)))", "(float[2] x) => (y) {y = ReduceLogSumExp(x)}"),
    ("trt-7.1", "flattened to 2-D", "(float[2,3,4] x) => (y) {y = Softmax<axis=1>(x)}"),
    ("rtx", "Log(Softmax(x))", "(float[2,3] x) => (y) {y = LogSoftmax(x)}"),
    ("rtx", "default alpha and gamma", "(float[2] x) => (y) {y = Selu(x)}"),
    ("rtx", "min > max", "(float[2] x) => (y) <float lo = {2}, float hi = {1}> {y = Clip(x, lo, hi)}"),
    ("rtx", "vector times a batch", "(float[3] a, float[2,3,4] b) => (y) {y = MatMul(a, b)}"),
    ("trt-8.5", "one-element output", "(float[1,2] a) => (y) <float[2,1] w = {1,2}> {y = MatMul(a, w)}"),
    ("rtx", "must be 2-D", "(float[2,2,3] a, float[3,4] b) => (y) {y = Gemm(a, b)}"),
    ("rtx", "at most 2 inputs", '(float[2,2] x) => (y) {y = Einsum<equation="ii->i">(x)}'),
    ("rtx", "signal must be real",
     "(float[1,16,2] x) => (y) <int64 step = {2}, float[2] w = {1,1}> {y = STFT(x, step, w)}"),
    ("rtx", "training_mode=1",
     "(float[2,3] x, float[3] p) => (y) {y, m, v = BatchNormalization<training_mode=1>(x, p, p, p, p)}"),
    ("trt-8.5", "needs cuDNN", "(float[1,3,4] x, float[3] p) => (y) {y = InstanceNormalization(x, p, p)}"),
    ("rtx", "at least 3-D",
     "(float[2,4] x, float[4] p) => (y) {y = GroupNormalization<num_groups=2>(x, p, p)}"),
    ("rtx", "epsilon", "(float[2,2,2,2] x) => (y) {y = MeanVarianceNormalization(x)}"),
    ("rtx", "Mean and InvStdDev", "(float[2,4] x, float[4] p) => (y, mean) {y, mean = LayerNormalization(x, p)}"),
    ("rtx", "fused attention kernel", "(float[1,2,3,4] x) => (y) {y = Attention(x, x, x)}"),
    ("rtx", "must be 4-D", "(float[1,3,8] x, float[1,3,2] t) => (y) {y = RotaryEmbedding<num_heads=2>(x, t, t)}"),
    ("rtx", "must not be dynamic", "(float[2,n] x) => (y) {y = Hardmax(x)}"),
    ("trt-8.5", "tiling a dynamic dimension", "(float[n] x) => (y) <int64[1] r = {2}> {y = Tile(x, r)}"),
    ("trt-8.5", "bools cannot be concatenated", "(bool[n] x) => (y) {y = Concat<axis=0>(x, x)}"),
    # spatial.py
    ("rtx", "at most 3 spatial", "(float[1,1,2,2,2,2] x, float[1,1,1,1,1,1] w) => (y) {y = Conv(x, w)}"),
    ("trt-8.2", "weights and the bias must be constants",
     "(float[1,1,2,2] x, float[1,1,1,1] w) => (y) {y = Conv(x, w)}"),
    ("rtx", "shape of the weights", "(float[1,1,8,8] x, float[m,1,1,1] w) => (y) {y = Conv(x, w)}"),
    ("rtx", "output_shape and auto_pad",
     '(float[1,1,4] x, float[1,1,3] w) => (y) {y = ConvTranspose<auto_pad="SAME_UPPER">(x, w)}'),
    ("rtx", "strides and dilations",
     "(float[1,1,4] x, float[1,1,3] w) => (y) {y = ConvTranspose<strides=[2], dilations=[2]>(x, w)}"),
    ("rtx", "not added to the output_padding",
     "(float[1,1,4] x, float[1,1,3] w, float[1] b) => (y) "
     "{y = ConvTranspose<strides=[2], output_padding=[1]>(x, w, b)}"),
    ("rtx", "dilations are not supported", "(float[1,1,8] x) => (y) {y = MaxPool<kernel_shape=[2], dilations=[2]>(x)}"),
    ("rtx", "ceil_mode=1", "(float[1,1,5] x) => (y) {y = LpPool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)}"),
    ("rtx", "kernel volume", "(float[1,1,400,400] x) => (y) {y = MaxPool<kernel_shape=[400,400]>(x)}"),
    ("rtx", "Indices output", "(float[1,1,8] x) => (y, i) {y, i = MaxPool<kernel_shape=[2]>(x)}"),
    ("rtx", "p must be 1 or 2", "(float[1,1,8] x) => (y) {y = LpPool<kernel_shape=[2], p=3>(x)}"),
    ("rtx", "an odd p", "(float[1,1,8] x) => (y) {y = GlobalLpPool<p=1>(x)}"),
    ("rtx", "size odd and at most 15", "(float[1,8,2,2] x) => (y) {y = LRN<size=4>(x)}"),
    ("rtx", "antialias", resize("1,1,4,4", "1,1,2,2", 'mode="linear", antialias=1')),
    ("rtx", "coordinate_transformation_mode",
     resize("1,1,4,4", "1,1,2,2", 'coordinate_transformation_mode="half_pixel_symmetric"')),
    ("rtx", "a size such as 2 * n - 1",
     "(float[n] x) => (y) <float[2] t = {1, 2}, int64[1] one = {1}> {n = Shape(x) d = Add(n, n) s = Sub(d, one) y = Resize(t, , , s)}"),
    ("trt-8.2", "scales input must be a constant", "(float[1,1,4,4] x, float[4] s) => (y) {y = Resize(x, , s)}"),
    ("trt-8.2", "mode=cubic is not supported", resize("1,1,4,4", "1,1,2,2", 'mode="cubic"')),
    ("rtx", "innermost dimensions", resize("2,1,4,4", "2,1,1,1", 'mode="linear"')),
    ("rtx", "size * scale", resize("1,1,5,5", "1,1,1.5,1.5")),
    ("rtx", "fewer than 4 dimensions", resize("1,1,n", "1,1,2")),
    ("rtx", "must be 4-D", "(float[1,1,2,2,2] x, float[1,2,2,2,3] g) => (y) {y = GridSample(x, g)}"),
    ("rtx", "mode=cubic uses different weights",
     '(float[1,1,2,2] x, float[1,2,2,2] g) => (y) {y = GridSample<mode="cubic">(x, g)}'),
    # control.py
    ("trt-7.1", "condition must be a constant", branch("float[2] x", "t = Neg(x)")),
    ("rtx", "same rank", branch("float[2] x, float[2,2] m", "t = Neg(m)")),
    ("rtx", "same shape", branch("float[2] x, float[3] m", "t = Neg(m)")),
    ("rtx", "no input shape satisfies both",
     branch("float[1,n] x, float[2,1] a, float[3,1] b", "t = MatMul(x, a)", "e = MatMul(x, b)")),
    ("rtx", "also a shape tensor",
     "(float[2] x, int64[1] n) => (y, z) <int64[1] k = {1}> {c = Equal(n, k) z = ConstantOfShape(n) y = If(c) "
     "<then_branch = a () => (t) {t = Neg(x)}, else_branch = b () => (e) {e = Abs(x)}>}"),
    ("rtx", "can fail inside an If branch", branch("float[2] x", "t = Elu(x)")),
    ("rtx", "per-step output must be used", branch("float[1,1,1] x", "steps, t = RNN<hidden_size=1>(x, x, x)")),
    ("rtx", "squeezed dimension must be 1",
     branch("float[2] x, float[2,n] m", "a = Constant<value_ints=[1]>() t = Squeeze(m, a)")),
    ("rtx", "non-constant pads after a Slice",
     branch("float[4] x, int64[1] a, int64[2] p",
            "s = Slice(x, a, a) q = Pad(s, p) t = ReduceSum(q)", "e = ReduceSum(x)")),
    ("rtx", "loop-carried tensor must keep its shape", loop("next = Concat<axis=0>(v, x)")),
    ("rtx", "must not change between iterations",
     loop("r = Range(n, i, n) s = ReduceSum(r) f = Cast<to=1>(s) next = Add(v, f)")),
    ("rtx", "scan output needs a trip count",
     "(float[2] x, bool c) => (y, all) {y, all = Loop(, c, x) "
     "<body = b (int64 i, bool go, float[2] v) => (on, next, each) {on = Not(go) next = Neg(v) each = Abs(v)}>}"),
    ("rtx", "trip count that fits in int32", loop("next = Neg(v)", "big, c")),
    ("rtx", "cond input is required", loop("next = Neg(v)", "n, ")),
    ("rtx", "reads the iteration number",
     branch("float[2] x, bool k",
            "n = Constant<value_int=3>() t = Loop(n, k, x) <body = b (int64 i, bool go, float[2] v) => (on, next) "
            "{on = Identity(go) f = Cast<to=1>(i) next = Add(v, f)}>")),
    ("rtx", "final value of a loop-carried tensor must be used",
     branch("float[2] x, int64 n, bool k",
            "s = Neg(x) t, last = Loop(n, k, x, s) "
            "<body = b (int64 i, bool go, float[2] v, float[2] w) => (on, p, q) "
            "{on = Identity(go) p = Add(v, w) q = Neg(w)}>")),
    ("rtx", "at least one state variable",
     "(float[3,2] x) => (y) {y = Scan(x) <num_scan_inputs=1, body = b (float[2] v) => (w) {w = Neg(v)}>}"),
    ("rtx", "negative scan_input_axes",
     "(float[2] s, float[2,3] x) => (y) {y = Scan(s, x) "
     "<num_scan_inputs=1, scan_input_axes=[-1], body = b (float[2] v, float[2] w) => (next) {next = Add(v, w)}>}"),
    ("rtx", "layout", rnn("RNN<hidden_size=1, layout=1>(x, w, w)")),
    ("rtx", "hidden_size", rnn("RNN(x, w, w)")),
    ("rtx", "same activations",
     rnn('RNN<hidden_size=1, direction="bidirectional", activations=["Tanh", "Relu"]>(x, w, w)', "2,1,1")),
    ("rtx", "activation is not supported", rnn('RNN<hidden_size=1, activations=["Softplus"]>(x, w, w)')),
    ("rtx", "sequence_lens is supported only with float32",
     "(float16[1,1,1] x, int32[1] n) => (y) {y = RNN<hidden_size=1>(x, x, x, , n)}"),
    ("rtx", "can fail after an RNN", "(float[1,1,1] x) => (y) {h = RNN<hidden_size=1>(x, x, x) y = Elu(h)}"),
    ("rtx", "sequence length of 0",
     "(float[1,1,1] x, int32[1] n) => (y, h) {y, h = RNN<hidden_size=1>(x, x, x, , n, x)}"),
    ("rtx", "input_forget=1", rnn("LSTM<hidden_size=1, input_forget=1>(x, w, w)", "1,4,1")),
    ("rtx", "clip is applied to the cell state", rnn("LSTM<hidden_size=1, clip=1.0>(x, w, w)", "1,4,1")),
    # data_dependent.py
    ("trt-8.5", "dtype attribute", "(float[2] x) => (y) {y = RandomUniformLike<dtype=10>(x)}"),
    ("rtx", "input must not be a constant", "() => (y) <float[2] x = {1,2}> {y = RandomUniformLike(x)}"),
    ("trt-8.5", "scalar input", "(float x) => (y) {y = NonZero(x)}"),
    ("trt-8.5", "sorted by score across classes",
     "(float[1,9,4] b, float[1,2,9] s) => (y) {y = NonMaxSuppression(b, s)}"),
    ("trt-8.5", "5000 highest-scoring", "(float[1,5001,4] b, float[1,1,5001] s) => (y) {y = NonMaxSuppression(b, s)}"),
    ("trt-8.5", "missing score_threshold", "(float[1,9,4] b, float[1,1,9] s) => (y) {y = NonMaxSuppression(b, s)}"),
    ("trt-8.5", "max_output_boxes_per_class",
     "(float[1,9,4] b, float[1,1,9] s, int64[1] k, float[1] t) => (y) {y = NonMaxSuppression(b, s, k, t, t)}"),
    # shapes.py
    ("rtx", "comparison of floats",
     "(float[n] x) => (y) <float k = {2.5}> {s = Shape(x) f = Cast<to=1>(s) c = Less(f, k) t = Cast<to=7>(c) y = Tile(x, t)}"),
    ("rtx", "at most one dimension",
     "(float[2] x, int64 k) => (y) <bool[1,1] c = {1}, int64[1] f = {-1}> {w = Where(c, k, k) t = Reshape(w, f) y = Tile(x, t)}"),
    # strong_typing.py
    ("trt-10.3", "1 - z", "(float16[1,1,1] x, float16[1,3,1] w) => (y) {y = GRU<hidden_size=1>(x, w, w, , , x)}"),
    ("trt-10.16", "needs its initial state", "(float16[1,1,1] x) => (y) {y = RNN<hidden_size=1>(x, x, x)}"),
    ("trt-10.16", "alpha=1 and beta=1", "(float16[2,2] x) => (y) {y = Gemm<beta=0.5>(x, x, x)}"),
    ("trt-10.3", "input and the parameters",
     "(float16[1,2,3] x, float[2] p) => (y) {y = BatchNormalization(x, p, p, p, p)}"),
    ("trt-10.3", "combined with float32 constants", "(float16[2] x) => (y) {y = Celu(x)}"),
    ("trt-10.3", "to detect one sign", "(float16[2] x) => (y) {y = IsInf<detect_negative=0>(x)}"),
    # myelin.py
    ("trt-8.5", "one-element infinite constant", "(float[2] x) => (y) <float k = {-inf}> {y = Max(x, k)}"),
    ("trt-8.5", "broadcast as [N,1] x [1,M]", "(float[n,1] a, float[1,m] b) => (y) {c = Less(a, b) y = Cast<to=1>(c)}"),
    # rtx_branches.py
    ("trt-8.5", "cannot build this operator there", loop("p = Constant<value_ints=[0, 0]>() next = Pad(v, p)")),
    ("trt-8.5", "has no count_include_pad",
     loop("s = Constant<value_ints=[1, 1, 2]>() r = Reshape(v, s) a = AveragePool<kernel_shape=[1], count_include_pad=1>(r) next = Squeeze(a)")),
    ("rtx", "a Loop or Scan in a branch",
     branch("float[2] x, int64 n, bool k",
            "t = Loop(n, k, x) <body = b (int64 i, bool go, float[2] v) => (on, next) "
            "{on = Identity(go) f = Cast<to=1>(i) next = Add(v, f)}>")),
    ("rtx", "nested If",
     branch("float[n] x, bool k",
            "t = If(k) <then_branch = a () => (p) {p = Neg(x)}, else_branch = b () => (q) {q = Abs(x)}>")),
    ("rtx", "TopK in a branch",
     branch("float[9] x, int64[1] k", "v, i = TopK(x, k) t = ReduceSum(v)", "e = ReduceSum(x)")),
    ("rtx", "Conv or ConvTranspose in a branch",
     branch("float[1,1,8] x, float[1,1,k] w", "v = Conv(x, w) t = ReduceSum(v)", "e = ReduceSum(x)")),
    ("rtx", "Slice in a branch",
     branch("float[9] x, float[n] m",
            "a = Constant<value_ints=[0]>() b = Shape(m) v = Slice(x, a, b) t = ReduceSum(v)", "e = ReduceSum(x)")),
]
# fmt: on


@functools.cache
def triggered(release, words, graph):
    """The limits with `words` whose whole reason some node gets. One that only cannot be ruled out adds to it."""
    target = find_target(release)
    found = {(each.op, each.reason) for each in find_blockers(lift(parse(f"g {graph}", opset=23), target))}
    return [
        limit
        for limit in LIMITS
        if words in limit.reason and limit.releases(*target.releases)
        if any((op, limit.reason) in found for op in limit.ops.split())
    ]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}: {case[1]}")
def test_a_case_triggers_one_limit(case):
    assert len(triggered(*case)) == 1


def test_every_limit_has_a_case():
    covered = [limit for case in CASES for limit in triggered(*case)]
    assert [(each.ops, each.reason) for each in LIMITS if each not in covered] == []

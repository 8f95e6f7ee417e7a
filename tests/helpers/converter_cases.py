"""Small graphs that between them use every converter.

In a graph's text, `#2.0` and `#[1, 2]` are constants, `#i32(2)` one of a given type, and `#(3, 4)` random weights.
Every result that no node reads is an output. An input's name may be followed by the range of its values: `i<0..3>`.
"""

import ast
import json
import re

import attrs
import numpy as np
import onnx

from support import parse
from trtc.ir.dtypes import BY_SHORT_NAME

# The sizes of the free axes in each of the two feeds.
SIZES = ({"n": 2, "m": 7, "k": 6, "e": 0}, {"n": 1, "m": 10, "k": 9, "e": 3})
_LITERAL = re.compile(r"#(?:(\w*)\(([^()]*)\)|(\[[^#()]*\]|-?[\w.]+))")
_DOMAIN = re.compile(r"= ([A-Za-z][\w.]*)\.\w+ ?[<(]")
_RANGE = re.compile(r"(\w+)<(-?\d+)\.\.(-?\d+)>")


@attrs.frozen
class Case:
    inputs: str
    body: str
    opset: int = 17
    since: tuple[int, int] = (8, 5)  # for a form that is newer than its operator

    def model(self):
        weights, rng = {}, np.random.default_rng(0)

        def constant(found):
            dtype, inside, plain = found.groups()
            value = np.array(ast.literal_eval(plain or inside))
            if dtype == "":
                value = rng.standard_normal(value.ravel()) / 2
            natural = np.float32 if value.dtype.kind == "f" else value.dtype
            weights[name := f"const{len(weights)}"] = value.astype(BY_SHORT_NAME[dtype].numpy() if dtype else natural)
            return name

        text = f"g ({_RANGE.sub(lambda found: found[1], self.inputs)}) => () {{ {_LITERAL.sub(constant, self.body)} }}"
        model = parse(text, self.opset, set(_DOMAIN.findall(text)), **weights)
        model.ir_version = 8 if self.opset <= 18 else 10
        inferred = {each.name: each for each in onnx.shape_inference.infer_shapes(model).graph.value_info}
        for name in (name for node in model.graph.node for name in node.output if name):
            if len(re.findall(rf"\b{name}\b(?!\s*[(<])", self.body)) == 1:
                model.graph.output.append(inferred.get(name) or onnx.helper.make_tensor_value_info(name, 1, None))
        return model

    def feed(self, sizes, seed):
        rng, feed = np.random.default_rng(seed), {}
        ranges = {name: (int(lo), int(hi)) for name, lo, hi in _RANGE.findall(self.inputs)}
        for each in self.model().graph.input:
            shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in each.type.tensor_type.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(_type(each))
            lo, hi = ranges.get(each.name, (0, 1) if dtype.kind == "b" else (-3, 3))
            drawn = rng.uniform(lo, hi, shape) if dtype.kind == "f" else rng.integers(lo, hi + 1, shape)
            feed[each.name] = np.asarray(drawn, dtype)
        return feed

    def write(self, folder, static=False):
        """As a case folder. Returns it."""
        folder.mkdir(parents=True)
        onnx.save(self.model(), folder / "model.onnx")
        feeds = [self.feed(SIZES[0] if static else sizes, seed) for seed, sizes in enumerate(SIZES)]
        for index, feed in enumerate(feeds):
            np.savez(folder / f"feed{index}.npz", **feed)
        shapes = {}
        for name in feeds[0]:
            lo, hi = (pick([feed[name].shape for feed in feeds], axis=0).tolist() for pick in (np.min, np.max))
            if feeds[0][name].dtype.kind != "i" or len(lo) > 1 or lo != hi:
                shapes[name] = {"min": lo, "opt": hi, "max": hi}
        for name, lo, hi in _RANGE.findall(self.inputs):
            if name.startswith("size"):  # a shape tensor
                shapes[name] = {at: [int(n)] * feeds[0][name].size for at, n in (("min", lo), ("opt", hi), ("max", hi))}
        (folder / "case.json").write_text(json.dumps({"shapes": shapes}))
        return folder


def _type(value):
    return value.type.tensor_type.elem_type


def each_of(ops, arguments):
    return "".join(f" y_{op} = {op} {arguments} " for op in ops.split())


CASES = {
    # TensorRT 8 compiles several kernels for each pointwise output, so these are split to build side by side.
    "rounding": Case("float[n, m] x", each_of("Abs Ceil Floor Identity Neg Round Sign", "(x)")),
    "trigonometry": Case("float[n, m] x<0..1>", each_of("Acos Asin Atan Cos Sin Tan", "(x)")),
    "hyperbolic": Case("float[n, m] x<0..1>", each_of("Asinh Atanh Cosh Erf Exp Sinh", "(x)")),
    "large_numbers": Case("float[n, m] x<1..200>", each_of("Acosh Log Reciprocal Sqrt Softplus", "(x)")),
    "activations": Case("float[n, m] x", each_of("Elu HardSigmoid LeakyRelu Relu Selu Sigmoid Softsign Tanh", "(x)")),
    "defined_activations": Case(
        "float[n, m] x", "a = Celu(x)  b = HardSwish(x)  c = Shrink <bias=0.2, lambd=0.7> (x)  d = LogSoftmax(x)"
    ),
    "parameterized_activations": Case(
        "float[n, 3, m] x, float lo",
        """a = ThresholdedRelu <alpha=0.5> (x)  b = PRelu(x, #(3, 1))  c = Clip(x, #0.0, #1.5)  d = Clip(x, lo)
        e = Clip(x, , #1.0)  f = Softmax <axis=1> (x)  g = Sigmoid(lo)""",
    ),
    "newer_activations": Case(
        "float[n, m] x, int64[n] i",
        """a = Gelu(x)  b = Gelu <approximate="tanh"> (x)  c = Mish(x)  d = CastLike(i, x)
        f = Floor(x)  q = Div(x, f)  g = IsInf(q)  h = IsInf <detect_negative=0> (q)""",
        opset=20,
    ),
    "hardmax": Case("float[n, 3, m] x", "a = Hardmax(x)  b = Hardmax <axis=1> (x)"),
    "arithmetic": Case(
        "float[n, 1, m] x, float[3, 1] y, float[m] p<1..3>",
        each_of("Add Sub Mul Div Greater Less GreaterOrEqual LessOrEqual Equal", "(x, y)")
        + each_of("Sum Mean Max Min", "(x, y, p)")
        + """ a = Pow(p, x)  b = Pow(x, #2.0)  c = Mod <fmod=1> (x, p)  root = Sqrt(x)  d = IsNaN(root)
        low = Less(root, #1.0)  e = Where(low, x, y)  f = GreaterOrEqual(root, #1.0)""",
    ),
    "integers": Case(
        "int64[n, m] x<-20..20>, int64[m] y<1..5>, int32[n, m] z",
        each_of("Add Sub Mul Div Max Min Greater Equal", "(x, y)")
        + each_of("Abs Neg", "(z)")
        + """ low = Max(x, #0)  size = Max(y, #1)  a = Mod(low, size)  b = ReduceSum(x, #[1])  c = ReduceMax <axes=[0]> (z)
        d = ReduceProd <axes=[0]> (z)""",
    ),
    "logic": Case(
        "bool[n, m] p, bool[m] q",
        each_of("And Or Xor", "(p, q)")
        + """ row = Unsqueeze(q, #[0])  a = Not(p)  b = Concat <axis=0> (row, row)  c = Transpose(p)  d = Slice(p, #[1], #[4], #[1])
        e = Cast <to=1> (p)  f = Cast <to=7> (p)  g = Expand(q, #[2, 1])""",
    ),
    "casts": Case(
        "float[n, m] x, int64[n, m] i",
        """whole = Cast <to=7> (x)  a = Cast <to=1> (whole)  b = Cast <to=9> (i)  c = Cast <to=6> (i)
        r = Relu(x)  truth = Cast <to=9> (r)  d = Cast <to=1> (truth)  e = Cast <to=6> (x)""",
    ),
    "bytes": Case("uint8[n, m] u<0..255>", "x = Cast <to=1> (u)  half = Mul(x, #0.5)  y = Cast <to=2> (half)"),
    "half": Case(
        "float[n, 8] x, float16[n, 8] h",
        """big = Mul(x, #100000.0)  small = Div(big, #99999.0)  a = Add(small, x)  narrow = Cast <to=10> (small)
        w = Cast <to=10> (#(8, 4))  sum = Add(narrow, h)  b = MatMul(sum, w)
        wide = Cast <to=1> (h)  c = Mul(wide, #100000.0)""",
    ),
    "reshapes": Case(
        "float[n, m, 6] x, float[k] v, float s",
        """a = Reshape(x, #[0, -1, 3])  b = Flatten <axis=2> (x)  u = Unsqueeze(x, #[0, 3])  c = Squeeze(u, #[0])
        shape = Shape(x)  order = Gather(shape, #[1, 2, 0])  d = Reshape(x, order)  e = Transpose <perm=[2, 0, 1]> (x)
        f = Concat <axis=-2> (x, x)  g, h = Split <axis=2> (x, #[2, 4])  i, j = Split <axis=-1> (x)
        column = Unsqueeze(v, #[1, 2, 3])  wide = Expand(column, shape)  l = Neg(wide)  o = Tile(x, #[2, 1, 2])
        p = Size(x)  q = Shape(v)  r = Reshape(s, #[1, 1])  t = Expand(s, shape)""",
    ),
    "blocks": Case(
        "float[n, 8, m, 4] x",
        """up = DepthToSpace <blocksize=2> (x)  a = SpaceToDepth <blocksize=2> (up)
        b = DepthToSpace <blocksize=2, mode="CRD"> (x)""",
    ),
    "slices": Case(
        "float[n, m, k] x",
        """a = Slice(x, #[1], #[-1], #[1])  b = Slice(x, #[-1], #[-9223372036854775807], #[2], #[-1])
        c = Slice(x, #[0, 2], #[9223372036854775807, 8], #[1, -1], #[2, 3])  d = Slice(x, #[8], #[2], #[1], #[-2])
        shape = Shape(x)  last = Gather(shape, #[2])  gap = Sub(last, #[8])  e = Slice(x, gap, last, #[1])""",
    ),
    "pads": Case(
        "float[n, m, k] x, int64[n, m] i, float fill",
        """a = Pad(x, #[0, 1, 2, 0, 3, 0])  b = Pad(x, #[1, 0, 0, 0, 0, 2], fill)  e = Pad(i, #[0, 1, 0, 2], #7)
        c = Pad <mode="reflect"> (x, #[0, 2, 1, 0, 1, 3])  d = Pad <mode="edge"> (x, #[0, 2, 1, 0, 1, 3])
        shape = Shape(x)  pads = Concat <axis=0> (#[0, 0, 1], shape)  f = Pad(x, pads)""",
    ),
    "newer_layout": Case(
        "float[n, m, k] x, int64[1] size_axis<1..2>",
        """a = Pad <mode="wrap"> (x, #[0, 2, 1, 0, 1, 3])  b = Pad(x, #[0, -1, 2, 0, 1, -2])  c = Shape <start=1> (x)
        d, e = Split <axis=1, num_outputs=2> (x)  f = Slice(x, #[1], #[4], size_axis)""",
        opset=19,
    ),
    "shape_tensors": Case(
        "float[n, m] x, int64[2] size<1..4>, int64 size_limit<1..9>, int64[1] size_start<-3..3>",
        """a = ConstantOfShape <value=float[1] {1.5}> (size)  b = Range(#0, size_limit, #1)  c = Tile(x, size)
        d = Slice(x, size_start, #[100], #[1])""",
    ),
    "empty": Case(
        "float[e, 3] x, float[n, 3] y",
        "a = Relu(x)  b = Concat <axis=0> (x, y)  c = Transpose(x)  d = ReduceSum(x, #[1])",
    ),
    "passthrough": Case("float[n] x, float[n] unused", "a = Identity(x)  b = Identity(x)  c = Identity(#[1.0, 2.0])"),
    "creation": Case(
        "float[n, m] x, int64[n, m] i<-4..3>",
        """shape = Shape(x)  length = Gather(shape, #1)  a = Range(#0, length, #1)  b = Range(length, #1, #-2)
        real = Cast <to=1> (length)  c = Range(#0.5, real, #0.75)  d = ConstantOfShape(shape)
        e = ConstantOfShape <value=int64[1] {3}> (shape)  f = Trilu(x)  g = Trilu <upper=0> (x, #1)
        h = OneHot(i, #4, #[0.5, 2.0])  j = OneHot <axis=0> (i, #4, #[0.0, 1.0])""",
    ),
    "eye": Case("float[3, 4] x", "eye = EyeLike <k=1> (x)  a = Add(eye, x)"),
    "windows": Case(
        "float[m] x", "length = Size(x)  " + each_of("HannWindow HammingWindow BlackmanWindow", "(length)")
    ),
    "stft": Case("float[n, 32, 1] x", "a = STFT(x, #4, #(8,))"),
    "gathers": Case(
        "float[n, m, 5] x, int64[3, 2] i<-5..4>, int64[n, m, 2] j<-5..4>, int32[n, m] whole",
        """a = Gather <axis=1> (x, i)  b = Gather <axis=-1> (x, #-1)  c = GatherElements <axis=2> (x, j)
        d = GatherND <batch_dims=1> (x, j)  e = Gather <axis=1> (whole, i)  f = Gather(#(5, 3), j)""",
    ),
    "gather_bools": Case("bool[m, 5] p, int64[n, 2] i<0..4>", "a = Gather(p, i)"),
    "gather_nd_bools": Case("bool[m, 5] p, int64[n, 3, 2] i<0..4>", "picked = GatherND(p, i)  a = Not(picked)"),
    "where_bools": Case("bool[n, m] p, bool[m] q, bool[n, m] r", "a = Where(p, q, r)"),
    "scatters": Case(
        "float[m, 4] x, float[2, 4] rows, int64[m, 1] i<-4..3>, float[m, 1] u",
        "a = ScatterND(x, #[[1], [-1]], rows)  b = ScatterElements <axis=1> (x, i, u)",
    ),
    "reverse_sequence": Case("float[5, 3, 2] x, int64[3] lengths<1..5>", "a = ReverseSequence(x, lengths)"),
    "non_zero": Case(
        "float[n, m] x",
        """positive = Greater(x, #0.0)  places = NonZero(positive)  rows = Transpose(places)  a = GatherND(x, rows)
        never = Greater(x, #9.0)  b = NonZero(never)""",
    ),
    "reductions": Case(
        "float[n, m, 4] x, float[n, m] p<1..200>",
        each_of("ReduceMax ReduceMin ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceSumSquare", "<axes=[-1]> (x)")
        + """ a = ReduceSum <keepdims=0> (x)  b = ReduceLogSum <axes=[1]> (p)
        c = ReduceLogSumExp <axes=[0, 1], keepdims=0> (x)""",
    ),
    "ranking": Case(
        "float[n, m, 4] x, float[m] v",
        """ties = Floor(x)  a = ArgMax <axis=1> (ties)  b = ArgMin <axis=-1, keepdims=0, select_last_index=1> (ties)
        c, d = TopK <axis=1> (x, #[3])  e, f = TopK <largest=0> (v, #[2])""",
    ),
    "top_k_computed": Case(
        "float[n, m] x, int64[1] size<1..4>", "few = Min(size, #[4])  a, b = TopK(x, few)", since=(8, 6)
    ),
    "cumulative": Case(
        "float[n, m] x, int64[n, m] i",
        "a = CumSum(x, #1)  b = CumSum <exclusive=1, reverse=1> (x, #-1)  c = CumSum(i, #1)  d = CumSum(x, #0)",
    ),
    "products": Case(
        "float[n, m, 4] x, float[m, 4] y, float[4] v",
        """a = MatMul(x, #(4, 3))  b = MatMul(x, v)  t = Transpose(y)  c = MatMul(v, t)
        d = Gemm <transB=1, alpha=0.5, beta=2.0> (y, #(3, 4), #(3,))  e = Gemm <transA=1> (y, y)  f = MatMul(v, v)
        g = Einsum <equation="bij, kj -> bik"> (x, y)""",
    ),
    "convolutions": Case(
        "float[n, 4, m, k] x",
        """a = Conv <pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]> (x, #(6, 4, 3, 3), #(6,))
        b = Conv <group=2, auto_pad="SAME_LOWER", strides=[2, 2]> (x, #(4, 2, 2, 3))
        c = ConvTranspose <strides=[2, 2], pads=[1, 0, 1, 0], output_padding=[1, 1], group=2> (x, #(4, 3, 3, 2), #(6,))
        """,
    ),
    "signal_stack": Case(
        "float[n, 4, m] x, float[n, 1, m] mask",
        """first = Conv <pads=[1, 1]> (x, #(4, 4, 3), #(4,))  bent = LeakyRelu(first)  sum = Add(bent, x)
        kept = Mul(sum, mask)  normal = BatchNormalization(kept, #(4,), #(4,), #(4,), #[1.0, 2.0, 0.5, 0.1])
        up = ConvTranspose <strides=[2]> (normal, #(4, 2, 4))  a = MaxPool <kernel_shape=[2]> (up)  b = Tanh(sum)""",
    ),
    "computed_weights": Case("float[n, 2, m] x, float[3, 2, 3] w, float[3] bias", "a = Conv(x, w, bias)"),
    "volumes": Case(
        "float[n, 2, 4, m, 4] x", "c = Conv(x, #(2, 2, 2, 2, 2))  a = AveragePool <kernel_shape=[2, 2, 2]> (c)"
    ),
    "pools": Case(
        "float[n, 2, m, k] x",
        """a = MaxPool <kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]> (x)
        b = MaxPool <kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1> (x)
        c = AveragePool <kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1> (x)
        d = AveragePool <kernel_shape=[3, 3], strides=[2, 2], pads=[0, 1, 2, 1]> (x)
        e = AveragePool <kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER"> (x)
        f = GlobalAveragePool(x)  g = GlobalMaxPool(x)  h = GlobalLpPool <p=1> (x)""",
    ),
    "uneven_pools": Case(
        "float[n, 2, m, k] x",
        """a = AveragePool <kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1> (x)
        b = AveragePool <kernel_shape=[3, 3], pads=[0, 1, 2, 0], count_include_pad=1> (x)
        c = MaxPool <kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1> (x)
        d = LpPool <kernel_shape=[2, 3], strides=[2, 1], pads=[1, 0, 0, 1], p=1> (x)""",
    ),
    "normalizations": Case(
        "float[n, 4, m, 3] x",
        """a = InstanceNormalization(x, #(4,), #(4,))  b = LpNormalization <axis=1> (x)  c = LpNormalization <p=1> (x)
        d = LRN <size=3, alpha=0.5> (x)  e = MeanVarianceNormalization(x)""",
    ),
    "newer_normalizations": Case(
        "float[n, 4, m, 8] x",
        """a = LayerNormalization(x, #(8,), #(8,))  b = LayerNormalization <axis=-1, epsilon=0.1> (x, #(8,))
        c = GroupNormalization <num_groups=2> (x, #(4,), #(4,))  d = RMSNormalization(x, #(8,))""",
        opset=23,
    ),
    "attention": Case(
        "float[n, 4, m, 8] q, float[n, 2, k, 8] key, float[n, 2, k, 8] v, float[m, k] mask, int64[n, m] at<0..15>",
        """a = Attention(q, key, v, mask)  b = Attention <is_causal=1> (q, q, q)
        c = RotaryEmbedding(q, #(16, 4), #(16, 4), at)""",
        opset=23,
    ),
    "resizes": Case(
        "float[n, 2, m, k] x",
        """a = Resize <coordinate_transformation_mode="asymmetric", nearest_mode="floor"> (x, , #[1.0, 1.0, 2.0, 3.0])
        shape = Shape(x)  sizes = Add(shape, #[0, 0, 3, -2])  b = Resize <mode="linear"> (x, , , sizes)
        c = Resize <mode="linear", coordinate_transformation_mode="align_corners"> (x, , , sizes)
        d = Resize <mode="cubic"> (x, , #[1.0, 1.0, 2.0, 2.0])  e = Resize(x, , #[1.0, 1.0, 2.0, 2.0])""",
    ),
    "fractional_resize": Case("float[n, 2, m, k] x", 'a = Resize <mode="linear"> (x, , #[1.0, 1.0, 1.5, 0.75])'),
    "grid_samples": Case(
        "float[n, 2, m, k] x, float[n, 3, 4, 2] grid<-2..2>",
        """a = GridSample(x, grid)  b = GridSample <mode="nearest", padding_mode="border"> (x, grid)
        c = GridSample <padding_mode="reflection", align_corners=1> (x, grid)
        d = GridSample <padding_mode="reflection"> (x, grid)""",
    ),
    "suppression": Case(
        "float[n, m, 4] boxes<0..4>, float[n, 1, m] scores<0..1>",
        "a = NonMaxSuppression(boxes, scores, #[5], #[0.1], #[0.2])",
    ),
    "quantized": Case(
        "float[n, 4, 6, 6] x",
        """q = QuantizeLinear(x, #0.03125, #i8(0))  real = DequantizeLinear(q, #0.03125, #i8(0))
        w = DequantizeLinear <axis=0> (#i8([[[[1]], [[-7]], [[90]], [[3]]], [[[5]], [[-128]], [[0]], [[127]]]]),
                                       #[0.5, 0.25], #i8([0, 0]))
        a = Conv(real, w, #(2,))""",
    ),
    "branches": Case(
        "float[n, m] x",
        """total = ReduceSum <keepdims=0> (x)  positive = Greater(total, #0.0)
        a, b = If(positive) <
            then_branch = yes () => (float[n, m] p, float[n, m] q) { p = Add(x, #1.0)  q = Identity(x) },
            else_branch = no () => (float[n, m] r, float[n, m] s) {
                r = Neg(x)  shape = Shape(x)  s = ConstantOfShape(shape) }>""",
    ),
    "counted_loop": Case(
        "float[n, m] x",
        """shape = Shape(x)  trips = Gather(shape, #1)  start = ReduceSum <keepdims=0> (x, #[1])
        a, b = Loop(trips, #True, start) <body = step (int64 i, bool go, float[n] sum) => (bool on, float[n] next,
            float[n] seen) { on = Identity(go)  column = Gather <axis=1> (x, i)  next = Add(sum, column)
            seen = Mul(sum, #2.0) }>""",
    ),
    "while_loop": Case(
        "float[n] x<1..3>, int64 most<2..9>",
        """a = Loop(most, #True, x) <body = step (int64 i, bool go, float[n] v) => (bool on, float[n] next) {
            next = Mul(v, #2.0)  top = ReduceMax <keepdims=0> (next)  on = Less(top, #40.0) }>""",
    ),
    "scan": Case(
        "float[n, m] x, float[n] start",
        """a, b = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[1], body = step (float[n] sum, float[n] item) => (float[n] next, float[n] seen) {
            next = Add(sum, item)  seen = Tanh(next) }>""",
    ),
    "rnn": Case(
        "float[m, n, 3] x",
        """a, b = RNN <hidden_size=4, direction="reverse", activations=["Relu"]>
            (x, #(1, 4, 3), #(1, 4, 4), #(1, 8))""",
    ),
    "gru": Case(
        "float[m, n, 3] x, float[1, n, 4] h",
        """a, b = GRU <hidden_size=4, clip=1.5> (x, #(1, 12, 3), #(1, 12, 4), #(1, 24), , h)
        c, d = GRU <hidden_size=4, linear_before_reset=1, direction="bidirectional">
            (x, #(2, 12, 3), #(2, 12, 4), #(2, 24))""",
    ),
    "lstm": Case(
        "float[m, n, 3] x",
        'a, b, c = LSTM <hidden_size=4, direction="bidirectional"> (x, #(2, 16, 3), #(2, 16, 4), #(2, 32))',
    ),
    "lstm_of_fixed_length": Case(
        "float[7, n, 3] x, int32[n] lengths<1..7>",
        'a, b = LSTM <hidden_size=4, direction="bidirectional"> (x, #(2, 16, 3), #(2, 16, 4), #(2, 32), lengths)',
    ),
    "lstm_in_one_output": Case(
        "float[7, n, 3] x", 'a = LSTM <hidden_size=4, direction="bidirectional"> (x, #(2, 16, 3), #(2, 16, 4))'
    ),
    "lstm_in_full": Case(
        "float[m, n, 3] x, int32[n] lengths<1..7>, float[2, n, 4] h, float[2, n, 4] cell",
        """a, b, c = LSTM <hidden_size=4, direction="bidirectional">
            (x, #(2, 16, 3), #(2, 16, 4), #(2, 32), lengths, h, cell, #(2, 12))""",
    ),
    # Noise cannot be compared, so these say whether its moments are right.
    "random": Case(
        "float[n, 20000] x",
        "normal = RandomNormalLike <mean=3.0, scale=2.0> (x)  flat = RandomUniformLike <low=2.0, high=4.0> (x) "
        "fixed_normal = RandomNormal <shape=[2, 20000]> ()  fixed_flat = RandomUniform <shape=[2, 20000]> () "
        + " ".join(
            f"""{name}_square = Mul({name}, {name})  {name}_mean = ReduceMean({name}_square)
            {name}_scaled = Div({name}_mean, #{unit})  {name}_moment = Round({name}_scaled)"""
            for name, unit in {"normal": 2.6, "flat": 1.866, "fixed_normal": 0.2, "fixed_flat": 0.0666}.items()
        ),
    ),
}

# Forms that a real parser or builder got wrong. These are compiled first, and then must come out right both ways.
REWRITTEN = {
    "awkward_axes": Case(
        "float[5, 1, 2, 1, n] deep, float[4] v, float[n, 4, m] x",
        "a, b = TopK <axis=0> (deep, #[2])  c = ArgMax(v)  d = MatMul(v, x)  e = ArgMin(deep)",
    ),
    "inner_products": Case(
        "float[5] v, float[1, 1, 5] x",
        'a = MatMul(v, #(5,))  b = MatMul(x, #(5, 1))  c = Einsum <equation="i,i"> (v, #(5,))',
    ),
    "gather_to_rank_8": Case("float[1, 2, 5, 1, 2, 1, n] x", "a = Gather <axis=2> (x, #[[1, 0], [4, 2]])"),
    "tiled_bools": Case("bool[n, m] p, float[e, 2] x", "a = Tile(p, #[2, 1])  b = Tile(x, #[3, 2])"),
    "cubic_samples": Case(
        "float[n, 2, m, k] x, float[n, 3, 4, 2] at<-2..2>", 'a = GridSample <mode="bicubic"> (x, at)'
    ),
    "leaky_rnn": Case(
        "float[m, n, 3] x",
        'a = RNN <hidden_size=4, activations=["LeakyRelu"], activation_alpha=[0.3]> (x, #(1, 4, 3), #(1, 4, 4))',
    ),
    "joined_bools": Case("bool[n, m] p, float[n, m] x", "q = Greater(x, #0.0)  a = Concat <axis=1> (p, q)"),
    "suppression_by_class": Case(
        "float[n, m, 4] boxes<0..4>, float[n, 3, m] scores<-1..1>",
        "a = NonMaxSuppression <center_point_box=1> (boxes, scores, #[6], #[0.3])",
    ),
    "reverse_free_sequence": Case("float[m, 3, 2] x, int64[3] lengths<1..5>", "a = ReverseSequence(x, lengths)"),
}

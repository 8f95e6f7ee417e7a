"""Forms of operators that some target refuses or gets wrong, in the notation of `converter_cases`."""

import itertools

from converter_cases import Case


def variants(template, **choices):
    """The template once for each combination of choices, with a result name of its own for `@`."""
    combinations = (dict(zip(choices, each)) for each in itertools.product(*choices.values()))
    prefix = "".join(filter(str.isalnum, template))[:40]
    return "".join(f" {template.format(**each).replace('@', f'{prefix}_{i}')} " for i, each in enumerate(combinations))


def reshaped(sizes):
    return f" high = Reshape(x, #{sizes}) "


IMAGE = "float[n, 2, m, k] x"
REDUCTIONS = ["add", "mul", "max", "min"]
COORDINATES = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"]

# 1e999 is infinity. `wild` holds both infinities and NaN.
WILD = "r = Round(x) s = Round(y) wild = Div(r, s)"
INFINITIES = ["#1e999", "#-1e999"]

CASES = {
    "compared_with_infinity": Case(
        "float[n, m] x<-1..1>, float[n, m] y<-1..1>",
        WILD
        + variants("@ = {op}(wild, {c})", op=["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"], c=INFINITIES)
        + variants("@ = IsInf <detect_negative={a}, detect_positive={b}> (wild)", a=[0, 1], b=[0, 1]),
    ),
    "masked_with_infinity": Case(
        "float[n, m] x, bool[n, 1] rows, bool[m] columns",
        variants("@ = Where({mask}, {c}, x)", mask=["rows", "columns"], c=INFINITIES)
        + variants("@ = {op}(x, {c})", op=["Add", "Max", "Min"], c=INFINITIES)
        + "bias = Where(columns, #0.0, #-1e999) scores = Add(x, bias) both = Where(columns, #1e999, #-1e999)",
    ),
    "filled_with_infinity": Case(
        "float[m] x, float[3] y, bool[m] c",
        "size = Shape(x) filled = ConstantOfShape <value = float[1] {-inf}> (size) a = Where(c, x, filled)"
        " spread = Expand(#1e999, size) b = Where(c, spread, x)"
        " padded = Pad(x, #[1, 2], #-1e999) big = Greater(padded, #0.0) d = Where(big, #0.0, padded)"
        " joined = Concat <axis=0> (y, #[1e999]) small = Less(joined, #0.0) e = Where(small, #0.0, joined)",
    ),
    "pairs_counted": Case(
        "float[m] x, float[m] y",
        "size = Size(x) i = Range(#0, size, #1) column = Unsqueeze(i, #[1]) p = Cast <to=6> (x) q = Cast <to=6> (y)"
        " qs = Unsqueeze(q, #[1]) before = Less(i, column) less = Less(p, qs) both = And(before, less)"
        " gap = Sub(i, column) after = Greater(gap, #0)"
        + "".join(
            f" {t}_{to} = Cast <to={to}> ({t}) {t}_sum_{to} = ReduceSum({t}_{to}, #[1])"
            f" {t}_any_{to} = ReduceMax <axes=[0]> ({t}_{to})"
            for t in ("before", "less", "both", "after")
            for to in (1, 6)
        ),
    ),
    "max_pool_dilated": Case(
        IMAGE,
        variants("@ = MaxPool <kernel_shape=[2, 3], dilations=[3, 2], strides=[2, 3], pads=[1, 0, 0, 2], ceil_mode={c}> (x)", c=[0, 1]),
    ),
    "max_pool_indices_with_ties": Case(
        IMAGE,
        "r = Round(x)"
        + variants("@, @i = MaxPool <kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 0], storage_order={s}> (r)", s=[0, 1]),
    ),
    "pools_past_the_end": Case(
        IMAGE,
        variants("@ = AveragePool <kernel_shape=[3, 2], strides=[3, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad={c}> (x)", c=[0, 1])
        + "a = MaxPool <kernel_shape=[1, 2], strides=[2, 3], ceil_mode=1> (x)",
        opset=19,
    ),
    "pools_dilated": Case(
        IMAGE,
        variants("@ = AveragePool <kernel_shape=[2, 2], dilations=[2, 3], pads=[1, 0, 1, 1], count_include_pad={c}> (x)", c=[0, 1])
        + variants("@ = LpPool <kernel_shape=[2, 2], dilations=[{d}, 1], p=3> (x)", d=[1, 2]),
        opset=19,
    ),
    "max_unpool": Case(
        IMAGE,
        """p, i = MaxPool <kernel_shape=[2, 2], strides=[2, 2]> (x)  s = Shape(x)
        a = MaxUnpool <kernel_shape=[2, 2], strides=[2, 2]> (p, i, s)""",
    ),
    "conv_transpose_implicit_pads": Case(
        IMAGE,
        variants('@ = ConvTranspose <auto_pad="{p}", strides=[2, {s}]> (x, #(2, 3, 3, 4), #(3,))', p=["SAME_UPPER", "SAME_LOWER"], s=[1, 3]),
    ),
    "conv_transpose_output_shape": Case(
        "float[n, 2, 4, 4] x, float[3] bias",
        variants("@ = ConvTranspose <output_shape={o}, strides=[2, 2]> (x, #(2, 3, 3, 3), bias)", o=[[8, 7], [10, 9]])
        + "a = ConvTranspose <output_padding=[1, 1], strides=[2, 2]> (x, #(2, 3, 3, 3), bias)"
        + "b = ConvTranspose <dilations=[2, 1], strides=[3, 2]> (x, #(2, 3, 3, 3), bias)",
    ),
    "conv_free_channels": Case(
        "float[n, k, m, 5] x, float[3, k, 2, 3] w, float[k, 2, 3, 2] t",
        """a = Conv <strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]> (x, w, #(3,))
        b = ConvTranspose <strides=[2, 3], dilations=[2, 1], pads=[1, 0, 0, 1]> (x, t, #(2,))""",
    ),
    "conv_free_kernel": Case("float[n, 4, m] x, float[6, 2, k] w", "a = Conv <group=2> (x, w)"),
    "col2im": Case(
        "float[n, 12, 15] x", "a = Col2Im <strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]> (x, #[6, 8], #[2, 3])", opset=18
    ),
    "deform_conv": Case(
        "float[n, 4, m, k] x, float[n, 36, m, k] offsets, float[n, 18, m, k] mask",
        "a = DeformConv <group=2, offset_group=2, pads=[1, 1, 1, 1]> (x, #(6, 2, 3, 3), offsets, #(6,), mask)",
        opset=19,
    ),
    "grid_sample_volume": Case(
        "float[n, 2, 3, m, 4] x, float[n, 2, k, 3, 3] grid",
        variants('@ = GridSample <mode="nearest", padding_mode="{p}", align_corners={a}> (x, grid)',
                 p=["border", "reflection"], a=[0, 1]) + "a = GridSample(x, grid)",
        opset=20,
    ),
    "affine_grids": Case(
        "float[n, 2, m, k] x, float[n, 2, 3] flat, float[2, 3, 4] solid",
        "s = Shape(x)  a = AffineGrid(flat, s)  b = AffineGrid <align_corners=1> (solid, #[2, 1, 2, 3, 4])",
        opset=20,
    ),
    "roi_align": Case(
        "float[2, 2, m, k] x, float[n, 4] corners<-3..4>, int64[n] images<0..1>",
        "regions = Add(corners, #[0.0, 0.0, 7.0, 7.0])"
        + variants('@ = RoiAlign <mode="{m}", sampling_ratio={s}, output_height=2, output_width=3, spatial_scale=0.9, '
                   'coordinate_transformation_mode="{c}"> (x, regions, images)',
                   m=["avg", "max"], s=[0, 2], c=["half_pixel", "output_half_pixel"]),
    ),
    "resize_by_fractions": Case(
        IMAGE,
        variants('@ = Resize <mode="{m}", coordinate_transformation_mode="{c}"> (x, , #[1.0, 1.0, 0.5, 1.75])',
                 m=["linear", "cubic", "nearest"], c=COORDINATES),
        opset=19,
    ),
    "resize_antialias": Case(
        IMAGE,
        variants('@ = Resize <mode="{m}", antialias=1, exclude_outside={e}, axes=[2, 3]> (x, , , #[3, 8])', m=["linear", "cubic"], e=[0, 1])
        + 'a = Resize <mode="linear", antialias=1> (x, , #[1.0, 1.0, 0.3, 0.6])',
        opset=18,
    ),
    "resize_axes": Case(
        IMAGE,
        variants('@ = Resize <mode="linear", axes=[3, 2], keep_aspect_ratio_policy="{p}"> (x, , , #[5, 12])',
                 p=["stretch", "not_larger", "not_smaller"])
        + "a = Resize <axes=[2]> (x, , #[2.0])",
        opset=18,
    ),
    "resize_crop": Case(
        IMAGE,
        variants('@ = Resize <mode="{m}", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0, '
                 "axes=[2, 3]> (x, #[0.11, -0.21, 0.83, 1.13], , #[4, 5])", m=["linear", "nearest"]),
        opset=18,
    ),
    "resize_crop_at_run_time": Case(
        f"{IMAGE}, float[8] region<0..1>",
        """s = Shape <end=2> (x)  sizes = Concat <axis=0> (s, #[7, 4])
        a = Resize <mode="linear", coordinate_transformation_mode="tf_crop_and_resize"> (x, region, , sizes)""",
    ),
    "resize_computed_scales": Case(
        IMAGE,
        """s = Shape <start=2> (x)  f = Cast <to=1> (s)  r = Div(#[12.5, 4.5], f)  scales = Concat <axis=0> (#[1.0, 1.0], r)
        a = Resize <mode="linear"> (x, , scales)""",
    ),
    "pads": Case(
        IMAGE,
        variants('@ = Pad <mode="{m}"> (x, #[2, -1, -2, 3], , #[-1, 2])', m=["constant", "reflect", "edge", "wrap"]),
        opset=19,
    ),
    "pad_cut_past_the_data": Case("int32[n, 3] x", "a = Pad(x, #[0, -4, 0, 2], #i32(7))"),
    "scatter_elements": Case(
        "float[n, 4, 3] x, int64[n, m, 3] i<-4..3>, float[n, m, 3] u, int64[n, m, 2] j<-4..3>, float[n, m, 2] v",
        variants('@ = ScatterElements <axis=1, reduction="{r}"> (x, {rest})', r=REDUCTIONS, rest=["i, u", "j, v"]),
        opset=18,
    ),
    "scatter_nd": Case(
        "int32[3, k, 2] x, int64[n, m, 2] i<-3..2>, int32[n, m, 2] u<-2..2>",
        variants('@ = ScatterND <reduction="{r}"> (x, i, u)', r=REDUCTIONS) + "a = GatherND(x, i)",
        opset=18,
    ),
    "scatter_nd_in_a_loop": Case(
        "float[3000, 2] x, int64[3000, 1] i<-99..99>, float[3000, 2] u",
        variants('@ = ScatterND <reduction="{r}"> (x, i, u)', r=["add", "max"]),
        opset=18,
    ),
    "einsums": Case(
        "float[n, m, m] x, float[m, k] w, float[k, 1] v, float s",
        variants('@ = Einsum <equation="{e[0]}"> ({e[1]})', e=[
            ("...ii->...i", "x"), ("bii", "x"), ("...ij,jk", "x, w"), ("bij,kl,jk->lbi", "x, v, w"),
            ("AB,BC->CA", "w, v"), ("jk,kj->j", "w, v"), (",ij->ji", "s, w"), ("ij,kl->ik", "w, v"),
        ]),
    ),
    "top_k_that_varies": Case(
        "float[n, m] x",
        "r = Round(x)  s = Shape <start=1> (x)  c = Min(s, #[8])"
        + variants("@, @i = TopK <largest={l}> (r, c)", l=[0, 1]),
    ),
    "selection_on_outer_axes": Case(
        "float[m, 2, n, 2, 2] x, float[m] v", "a, i = TopK <axis=0> (x, #[3])  b = ArgMax <keepdims=0> (x)  c = ArgMin(v)"
    ),
    "dft": Case(
        "float[n, m, 3, 1] real, float[n, m, 2] z",
        """a = DFT(real, , #1)  b = DFT <onesided=1> (real, #8, #1)  c = DFT <inverse=1> (z)
        d = DFT <inverse=1, onesided=1> (z)""",
        opset=20,
    ),
    "stft": Case(
        "float[n, m, 1] x, float[n, m, 2] z",
        "w = HannWindow(#4)  a = STFT(x, #2, w)  b = STFT <onesided=0> (z, #3, , #5)",
    ),
    "cumulative": Case(
        "float[n, m] x, int64 axis<-2..1>",
        variants("@ = Cum{op} <exclusive={e}, reverse={e}> (x, axis)", op=["Sum", "Prod"], e=[0, 1]),
        opset=26,
    ),
    "ngrams": Case(
        "int32[n, m] x<0..2>",
        variants('@ = TfIdfVectorizer <mode="{m}", min_gram_length=1, max_gram_length=3, max_skip_count=2, '
                 "pool_int64s=[0, 2, 1, 0, 0, 0, 2, 1, 0], ngram_counts=[0, 2, 6], ngram_indexes=[4, 0, 1, 3, 2], "
                 "weights=[0.5, 2.0, 3.0, 4.0, 5.0]> (x)", m=["TF", "IDF", "TFIDF"]),
    ),
    "windows_and_mel": Case(
        "float[n, 9] x, float[n, m] y",
        """w = MelWeightMatrix(#4, #16, #8000, #100.0, #4000.0)  a = MatMul(x, w)
        s = Shape(y)  length = Gather(s, #1)  h = HammingWindow(length)  b = Mul(y, h)""",
    ),
    "determinants": Case("float[n, 5, 5] x, float[1, 1] y", "a = Det(x)  b = Det(y)  z = Trilu(x, #1)  c = Det(z)"),
    "batch_norm_training": Case(
        "float[n, 3, m] x",
        "a, b, c = BatchNormalization <training_mode=1> (x, #(3,), #(3,), #(3,), #[1.0, 2.0, 3.0])",
    ),
    "rank_ten_shuffle": Case(
        "float[n, 512] x",
        reshaped([0] + [2] * 9) + "t = Transpose <perm=[0, 9, 7, 5, 3, 1, 8, 6, 4, 2]> (high)  a = Reshape(t, #[0, -1])",
    ),
    "rank_nine_arithmetic": Case(
        "float[n, 256] x",
        reshaped([0] + [2] * 8)
        + """p = Mul(high, #(2, 2, 1, 1, 2))  q = Softmax <axis=4> (p)  r = Concat <axis=2> (q, high)
        s = Slice(r, #[1, 0], #[4, 1], #[2, 8])  g = Gather <axis=3> (s, #[1, 0, 1])  u = Unsqueeze(g, #[1])
        a = ReduceSum <keepdims=0> (u, #[1, 2, 3, 7])""",
    ),
}  # fmt: skip

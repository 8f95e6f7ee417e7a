# PyTorch's operators, which its exporter falls back on where an opset lacks them. Every argument is an operand.

operator Expm1(x)
operator Log1p(x)
operator CumProd(x, axis)

define number(x, fallback) gives value(x) if present(x) else fallback

legalize aten_pointwise "ONNX has the same function."
  for     Op, New in [[aten.sinh, Sinh], [aten.cosh, Cosh], [aten.asinh, Asinh], [aten.acosh, Acosh], [aten.atanh,
            Atanh],
                      [aten.expm1, Expm1], [aten.log1p, Log1p], [aten.mish, Mish], [aten.hardswish, HardSwish]]
  match   Op(x: float)
  rewrite New(x)
  example (x: f32[n, 4] in -0.9..3) => Op(x)

legalize aten_silu "The input times its sigmoid."
  match   aten.silu(x: float)
  rewrite Mul(x, Sigmoid(x))
  example (x: f32[n, 4]) => aten.silu(x)

legalize aten_exp2 "A power of 2."
  match   aten.exp2(x: float)
  rewrite Pow(tensor(2, dtype(x)), x)
  example (x: f32[n, 4]) => aten.exp2(x)

legalize aten_angle "Multiply by the size of one unit in the other."
  for     Op, factor in [[aten.deg2rad, 0.017453292519943295], [aten.rad2deg, 57.29577951308232]]
  match   Op(x: float)
  rewrite Mul(x, factor)
  example (x: f32[n, 4]) => Op(x)

legalize aten_not "The logical or bitwise operator."
  match   aten.bitwise_not(x: T)
  rewrite Not(x) if T == bool else BitwiseNot(x)
  example (x: i32[n, 4]) => aten.bitwise_not(x), aten.bitwise_not(Less(x, 9))

legalize aten_truncation "Round towards zero, or take what that leaves."
  for     Op in [aten.trunc, aten.frac]
  match   Op(x: float)
  let     whole = Where(Less(x, 0), Ceil(x), Floor(x))
  rewrite whole if Op == "aten.trunc" else Sub(x, whole)
  example (x: f32[n, 4] in -3..3) => Op(x)

legalize aten_bitwise "The logical or bitwise operator."
  for     Op, Logical, Bitwise in [[aten.__and_, And, BitwiseAnd], [aten.bitwise_and, And, BitwiseAnd],
            [aten.__or_, Or, BitwiseOr], [aten.bitwise_or, Or, BitwiseOr],
            [aten.__xor_, Xor, BitwiseXor], [aten.bitwise_xor, Xor, BitwiseXor]]
  match   Op(x: T, y)
  when    dtype(y) == T or T != bool and rank(y) == 0 and rank(x) > 0 else "its operands differ in type"
  rewrite Logical(x, y) if T == bool else Bitwise(x, tensor(y, T))
  example (x: i32[n, 4]) => Op(x, 5), Op(Less(x, 9), Greater(x, -9))

legalize aten_hypot "Scale by the longer side, so that the squares cannot overflow."
  match   aten.hypot(x: T, y: T)
  let     long, short = [Max(Abs(x), Abs(y)), Min(Abs(x), Abs(y))]
  let     ratio = Where(Less(short, long), Div(short, long), 1)
  rewrite Mul(long, Sqrt(Add(Mul(ratio, ratio), 1)))
  example (x: f32[n, 4], y: f32[4]) => aten.hypot(x, y), aten.hypot(Relu(x), Relu(y))

legalize aten_logaddexp "The larger, and what the smaller adds to it."
  match   aten.logaddexp(x: T, y: T)
  rewrite Add(Max(x, y), Softplus(Where(Equal(x, y), 0, Neg(Abs(Sub(x, y))))))
  example (x: f32[n, 4], y: f32[4]) => aten.logaddexp(x, y)

legalize aten_extreme_of_numbers "The larger or smaller, or the one that is not NaN."
  for     Op, New in [[aten.fmax, Max], [aten.fmin, Min]]
  match   Op(x: T, y: T)
  rewrite New(x, y) if is_integer(T) else Where(IsNaN(x), y, Where(IsNaN(y), x, New(x, y)))
  example (x: f32[n, 4], y: f32[4]) => Op(Sqrt(x), Log(y))

legalize aten_copysign "The reciprocal shows the sign of a zero."
  match   aten.copysign(x: T, y: T)
  when    not is_integer(T)
  rewrite Where(Less(Add(y, Reciprocal(y)), 0), Neg(Abs(x)), Abs(x))
  example (x: f32[n, 4], y: f32[4]) => aten.copysign(x, y)

define filled(given, number, sizes, type) gives given if present(given) else Expand(tensor(number, type), sizes)

legalize aten_layer_norm "LayerNormalization over the last axes."
  match   aten.layer_norm(x: T, sizes, weight?, bias?, eps?, _)
  rewrite LayerNormalization(x, filled(weight, 1, sizes, T), bias, axis=-size(sizes), epsilon=number(eps, 1e-5))
  example (x: f32[n, 3, 4], w: f32[3, 4]) => aten.layer_norm(x, [3, 4], w, w, 0.1), aten.layer_norm(x, [4])

legalize aten_rms_norm "RMSNormalization over the last axes."
  match   aten.rms_norm(x: T, sizes, weight?, eps?)
  rewrite RMSNormalization(x, filled(weight, 1, sizes, T), axis=-size(sizes), epsilon=number(eps, 2.0 ** -23))
  example (x: f32[n, 3, 4], w: f32[3, 4]) => aten.rms_norm(x, [3, 4], w, 0.1), aten.rms_norm(x, [4])

legalize aten_group_norm "GroupNormalization, with 1 and 0 for absent weights."
  match   aten.group_norm(x: T[_, channels, ...], groups, weight?, bias?, eps?, _)
  rewrite GroupNormalization(x, filled(weight, 1, [channels], T), filled(bias, 0, [channels], T),
            num_groups=value(groups), epsilon=number(eps, 1e-5))
  example (x: f32[n, 4, 3], w: f32[4]) => aten.group_norm(x, 2, w, w, 0.1), aten.group_norm(x, 2)

legalize aten_grid_sampler "GridSample, whose modes PyTorch numbers."
  for     Op in [aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d]
  match   Op(x, grid, mode, padding, aligned)
  rewrite GridSample(x, grid, mode=["linear", "nearest", "cubic"][value(mode)],
            padding_mode=["zeros", "border", "reflection"][value(padding)], align_corners=value(aligned))
  example for mode, padding in [[0, 0], [1, 2], [2, 0]] (x: f32[n, 2, 4, 3], grid: f32[n, 3, 2, 2]) =>
    Op(x, grid, mode, padding, mode == 1)

legalize aten_affine_grid "AffineGrid. PyTorch puts a lone aligned pixel in the middle, and ONNX at the edge."
  match   aten.affine_grid_generator(theta, sizes, aligned)
  let     spread = [1 - value(aligned) + value(aligned) * min(length - 1, 1) for length in reversed(values(sizes)[2:])]
  rewrite AffineGrid(Mul(theta, tensor([*spread, 1], dtype(theta))), tensor(sizes, i64), align_corners=value(aligned))
  example for aligned in [true, false] (theta: f32[2, 2, 3]) => aten.affine_grid_generator(theta, [2, 1, 3, 4], aligned)

legalize aten_triangle "Trilu."
  for     Op, is_upper in [[aten.triu, 1], [aten.tril, 0]]
  match   Op(x, diagonal?)
  rewrite Trilu(x, diagonal, upper=is_upper)
  example (x: f32[n, 3, 4]) => Op(x, 1), Op(x)

legalize aten_cumulative "CumSum or CumProd. PyTorch accumulates integers in int64."
  for     Op, New in [[aten.cumsum, CumSum], [aten.cumprod, CumProd]]
  match   Op(x: T, axis)
  rewrite New(tensor(x, i64) if is_integer(T) or T == bool else x, axis)
  example (x: f32[n, 5]) => Op(x, 1)

legalize aten_running_extreme "A running maximum or minimum, and the last place that reached it."
  for     Op, combine in [[aten.cummax, "Max"], [aten.cummin, "Min"]]
  match   Op(x: T, dim)
  let     axis   = wrap(value(dim), rank(x))
  let     best   = accumulated(combine, x, axis, lowest(T) if combine == "Max" else highest(T))
  let     places = Where(Equal(x, best), positions(shape(x)[axis], axis, rank(x)), 0)
  rewrite best, accumulated("Max", places, axis, 0)
  example (x: f32[n, 6]) => Op(Round(x), 1)[1], Op(x, -1)

legalize aten_inverse "onnxruntime's Inverse."
  for     Op in [aten.inverse, aten.linalg_inv]
  match   Op(x)
  rewrite com.microsoft.Inverse(x)
  example (x: f32[n, 2, 2] in 0..1) => Op(Add(x, [[0, 3], [3, 0]]))

define repeated_heads(x, heads)
  let     lead, own, tail = [shape(x)[:-3], shape(x)[-3], shape(x)[-2:]]
  gives   reshaped(Expand(Unsqueeze(x, [-3]), [*lead, own, heads // own, *tail]), [*lead, heads, *tail])

legalize aten_attention "MatMul, Softmax, MatMul. A query that sees no key gives zeros."
  match   aten.scaled_dot_product_attention(q: T[..., count, width], key, val, mask?, dropout?, causal?, scale?,
            grouped?)
  when    number(dropout, 0) == 0 else "it has dropout"
  let     k, v    = [repeated_heads(x, shape(q)[-3]) if number(grouped, 0) != 0 else x for x in [key, val]]
  let     raw     = MatMul(Mul(q, value(scale) if present(scale) else 1 / sqrt(width)), moved(k, -1, -2))
  let     is_bool = present(mask) and dtype(mask) == bool
  let     hidden  = Greater(positions(shape(k)[-2], 1, 2), positions(count, 0, 2)) if number(causal, 0) != 0
                    else none if not present(mask) else Not(mask) if is_bool else Less(mask, -largest(T))
  let     scores  = Add(raw, mask) if present(mask) and not is_bool else raw
  let     weights = Where(hidden, 0, Softmax(Where(hidden, -largest(T), scores)))
            if present(hidden) else Softmax(scores)
  rewrite MatMul(weights, v)
  example (q: f32[n, 4, 3, 2], k: f32[n, 2, m, 2], mask: bool[3, m]) =>
    aten.scaled_dot_product_attention(q, k, k, mask, 0.0, false, 0.3, true),
    aten.scaled_dot_product_attention(q, q, q, none, 0.0, true), aten.scaled_dot_product_attention(k, k, k)

legalize aten_antialiased_resize "Resize with antialias."
  for     Op, mode in [[aten._upsample_bilinear2d_aa, "linear"], [aten._upsample_bicubic2d_aa, "cubic"]]
  match   Op(x: _[batch, channels, _, _], sizes?, aligned, scales?)
  when    value(aligned) == 0 else "align_corners is not supported"
  when    present(sizes) != present(scales) else "it needs either sizes or scales"
  rewrite Resize(x, none, tensor([1, 1, *values(scales)], f32) if present(scales) else none,
            Concat([batch, channels], tensor(sizes, i64), axis=0) if present(sizes) else none,
            mode=mode, antialias=1, cubic_coeff_a=-0.5, exclude_outside=1)
  example (x: f32[n, 2, 7, 9]) => Op(x, [3, 4], false), Op(x, none, false, [0.5, 0.75])

legalize aten_col2im "Col2Im."
  match   aten.col2im(x, sizes, kernel, dilation, padding, stride)
  let     y = Col2Im(Unsqueeze(x, [0]) if rank(x) == 2 else x, sizes, kernel,
                dilations=values(dilation), pads=values(padding) * 2, strides=values(stride))
  rewrite Squeeze(y, [0]) if rank(x) == 2 else y
  example (x: f32[n, 8, 6]) => aten.col2im(x, [4, 4], [2, 2], [1, 2], [1, 0], [2, 1])

legalize aten_nearest_exact "Gather the pixel under the centre of each new one, along each axis."
  for     Op in [aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d]
  match   Op(x, sizes?, scales?)
  when    present(sizes) != present(scales) else "it needs either sizes or scales"
  let     given = values(default(sizes, scales))
  let     first, others, old = [given[0], given[1:], shape(x)[-len(given)]]
  when    present(sizes) or first % 1 == 0 or constant(old) else "a fractional scale needs a static size"
  let     new   = first if present(sizes) else old * value(tensor(first, i64)) if first % 1 == 0
                  else value(tensor(old * first // 1, i64))
  let     step  = divided(tensor(old, f32), tensor(new, f32)) if present(sizes) else tensor(1 / first, f32)
  let     at    = Cast(full_precision(Mul(Add(tensor(positions(new, 0, 1), f32), 0.5), step)), to=i64)
  let     y     = Gather(x, Min(at, old - 1), axis=-len(given))
  rewrite y if len(others) == 0 else Op(y, others) if present(sizes) else Op(y, none, others)
  example (x: f32[n, 2, 6, m]) => Op(x, [9, 4]), Op(x, none, [1.5, 2.0])

# [size, count]: each column averages the elements of one window.
define windows(size, count, type)
  let     at, window = [positions(size, 0, 2), positions(count, 1, 2)]
  let     inside = And(Greater(Mul(Add(at, 1), count), Mul(window, size)), Less(Mul(at, count), Mul(Add(window, 1),
            size)))
  let     ones   = Where(inside, 1.0, 0.0)
  gives   tensor(Div(ones, ReduceSum(ones, [0])), type)

legalize aten_adaptive_average "A MatMul along each axis."
  for     Op in [aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d, aten.adaptive_avg_pool3d]
  match   Op(x: T, sizes)
  let     axis, others = [-size(sizes), values(sizes)[1:]]
  let     weights = windows(shape(x)[axis], values(sizes)[0], T)
  let     y = MatMul(Transpose(weights), x) if axis == -2 else moved(MatMul(moved(x, axis, -1), weights), -1, axis)
  rewrite Op(y, others) if len(others) > 0 else y
  example (x: f32[n, 5, m, 7]) => Op(x, [3, 4]), Op(x, [2]), Op(x, [2, 3, 4])

# A window that is shorter than the longest repeats its last element.
define window_maxima(x, axis, count)
  let     size, window = [shape(x)[axis], positions(count, 0, 2)]
  let     last = Div(Sub(Mul(Add(window, 1), size), 1), count)
  let     at   = Min(Add(Div(Mul(window, size), count), positions((size + count - 1) // count + 1, 1, 2)), last)
  gives   ReduceMax(Gather(x, at, axis=axis), [axis], keepdims=0)

legalize aten_adaptive_maximum "Gather the windows along each axis."
  match   aten.adaptive_max_pool2d(x, sizes)
  rewrite window_maxima(window_maxima(x, -2, values(sizes)[0]), -1, values(sizes)[1])
  example (x: f32[n, 2, m, 7]) => aten.adaptive_max_pool2d(x, [3, 4])

define kth_smallest(x, k, axis, keeps)
  let     smallest, places = TopK(x, [k], axis=axis, largest=0)
  gives   [Gather(each, [k - 1] if keeps != 0 else k - 1, axis=axis) for each in [smallest, places]]

legalize aten_kth_value "The last of the smallest."
  match   aten.kthvalue(x, k, dim, keeps)
  rewrite *kth_smallest(x, value(k), value(dim), value(keeps))
  example (x: f32[n, 5]) => aten.kthvalue(x, 2, -1, true), aten.kthvalue(x, 4, 1, false)[1]

legalize aten_median "The middle value; of two, the lower."
  match   aten.median(x, dim?, keeps?)
  let     flat, axis = [x if present(dim) else Reshape(x, [-1]), number(dim, 0)]
  let     middle, place = kth_smallest(flat, (shape(flat)[axis] + 1) // 2, axis, number(keeps, 0))
  rewrite middle, place
  example (x: f32[n, 4]) => aten.median(x), aten.median(x, 0, true), aten.median(x, -1, false)[1]

legalize aten_flip "Reverse one axis."
  for     Op, axis in [[aten.flipud, 0], [aten.fliplr, 1]]
  match   Op(x)
  rewrite mirrored(x, axis)
  example (x: f32[n, 3]) => Op(x)

legalize aten_matrix_transpose "Swap the last two axes."
  match   aten.mT(x)
  rewrite moved(x, -1, -2)
  example (x: f32[n, 2, 3]) => aten.mT(x)

legalize aten_rot90 "Reverse one axis or both, and for an odd number of turns swap them."
  match   aten.rot90(x, given, dims)
  let     turns, axes = [value(given) % 4, wrap(values(dims), rank(x))]
  let     half  = mirrored(x, axes[1]) if turns in [1, 2] else x
  let     whole = mirrored(half, axes[0]) if turns in [2, 3] else half
  rewrite Transpose(whole, perm=put(range(rank(x)), axes, reversed(axes))) if turns % 2 == 1 else whole
  example for turns in [-1, 0, 1, 2] (x: f32[n, 2, 3]) => aten.rot90(x, turns, [-1, 0])

legalize aten_fft_shift "Roll each axis by half its length."
  for     Op, sign in [[aten.fft_fftshift, 1], [aten.fft_ifftshift, -1]]
  match   Op(x, dims?)
  let     axes = values(dims) if present(dims) else range(rank(x))
  rewrite aten.roll(x, [sign * (length // 2) for length in take(shape(x), wrap(axes, rank(x)))], axes)
  example (x: f32[2, 3, 5]) => Op(x), Op(x, [-1])

legalize aten_take_along "GatherElements, once the other axes are broadcast."
  match   aten.take_along_dim(x, indices, dim)
  let     axis = wrap(value(dim), rank(x))
  rewrite GatherElements(Expand(x, put(shape(indices), [axis], [1])), Expand(indices, put(shape(x), [axis], [1])),
            axis=axis)
  example (x: f32[n, 4, 3], i: i64[n, 2, 1] in 0..3) => aten.take_along_dim(x, i, 1)

legalize aten_isin "Compare each element with every one of the set."
  match   aten.isin(x: T, set: T, _, inverts)
  let     count = ReduceSum(Where(Equal(Unsqueeze(x, [-1]), Reshape(set, [-1])), 1.0, 0.0), [-1], keepdims=0)
  rewrite Less(count, 1) if value(inverts) != 0 else Greater(count, 0)
  example for inverts in [true, false] (x: i64[n, 4] in 0..5) => aten.isin(x, [1, 4], false, inverts)

legalize aten_count_nonzero "Sum a mask."
  match   aten.count_nonzero(x, dims?)
  rewrite ReduceSum(Where(Cast(x, to=bool), 1, 0), Reshape(dims, [-1]) if present(dims) else none, keepdims=0)
  example (x: f32[n, 4]) => aten.count_nonzero(Relu(x), -1), aten.count_nonzero(Relu(x))

legalize aten_roll "Swap the two ends of an axis."
  match   aten.roll(x, shifts, dims)
  when    size(dims) >= 1 and size(dims) == size(shifts)
  let     axis, shift = [values(dims)[0], values(shifts)[0]]
  let     length = shape(x)[axis]
  let     split  = -shift % length
  let     y      = Concat(sliced(x, axis, split, length), sliced(x, axis, 0, split), axis=axis)
  rewrite aten.roll(y, values(shifts)[1:], values(dims)[1:]) if size(dims) > 1 else y
  example (x: f32[n, 3, 5]) => aten.roll(x, [1, -7], [1, 2])

define unfolded(x, dim, length, step)
  let     axis   = wrap(dim, rank(x))
  let     starts = Mul(positions((shape(x)[axis] - length) // step + 1, 0, 2), step)
  gives   moved(Gather(x, Add(starts, positions(length, 1, 2)), axis=axis), axis + 1, -1)

legalize aten_unfold "Gather the windows."
  match   aten.unfold(x, dim, length, step)
  rewrite unfolded(x, value(dim), value(length), value(step))
  example (x: f32[n, 7, 2]) => aten.unfold(x, 1, 3, 2)

operator com.microsoft.UnfoldTensor(x, dim=-1, size=1, step=1)
legalize ms_unfold "Gather the windows."
  match   com.microsoft.UnfoldTensor(x, dim=dim, size=length, step=step)
  rewrite unfolded(x, dim, length, step)
  example (x: f32[n, 7, 2]) => com.microsoft.UnfoldTensor(x, dim=1, size=3, step=2) gives aten.unfold(x, 1, 3, 2)

legalize aten_embedding "Gather the rows."
  match   aten.embedding(table, indices, *_)
  rewrite Gather(table, indices)
  example (table: f32[5, 2], i: i64[n, 3] in 0..4) => aten.embedding(table, i, -1, false, false)

legalize aten_channel_shuffle "Transpose the groups and their channels."
  match   aten.channel_shuffle(x: _[batch, channels, *rest], given)
  let     grouped = reshaped(x, [batch, value(given), channels // value(given), product(rest)])
  rewrite reshaped(Transpose(grouped, perm=[0, 2, 1, 3]), shape(x))
  example (x: f32[n, 6, 2, m]) => aten.channel_shuffle(x, 2)

legalize aten_diag_embed "Spread the last axis over the main diagonal."
  match   aten.diag_embed(x: _[..., length], 0, first, second)
  when    sorted(wrap([value(first), value(second)], rank(x) + 1)) == [rank(x) - 1, rank(x)]
          else "the diagonal must lie in the last two axes"
  rewrite Where(Equal(positions(length, 0, 2), positions(length, 1, 2)), Unsqueeze(x, [-1]), 0)
  example (x: f32[n, m]) => aten.diag_embed(x, 0, -2, -1)

legalize aten_diag "The diagonal of a matrix, or the matrix of a diagonal."
  match   aten.diag(x, offset)
  rewrite aten.diag_embed(x, offset, 0, 1) if rank(x) == 1 else aten.diagonal(x, offset, 0, 1)
  example (x: f32[3, n], v: f32[n]) => aten.diag(x, 1), aten.diag(v, 0)

legalize aten_diagonal "Gather along the two axes, laid out as one."
  match   aten.diagonal(x, given, first, second)
  let     axes   = wrap([value(first), value(second)], rank(x))
  let     others = without(range(rank(x)), axes)
  let     rows, columns = take(shape(x), axes)
  let     top, left = [max(-value(given), 0), max(value(given), 0)]
  let     flat   = reshaped(Transpose(x, perm=others + axes), [*take(shape(x), others), rows * columns])
  let     steps  = positions(max(min(rows - top, columns - left), 0), 0, 1)
  rewrite Gather(flat, Add(Mul(steps, columns + 1), top * columns + left), axis=-1)
  example for offset in [-1, 0, 2] (x: f32[3, n, 4]) => aten.diagonal(x, offset, -1, 0)

legalize aten_diff "Each element less the one before it."
  match   aten.diff(x: float | int, 1, dim)
  rewrite Sub(sliced(x, value(dim), 1, END), sliced(x, value(dim), 0, -1))
  example (x: f32[n, 4]) => aten.diff(x, 1, -1)

legalize aten_searchsorted "Count the elements that come before each value."
  match   aten.searchsorted(sequence: T, x: T, narrow?, right?)
  let     edges  = Unsqueeze(sequence, [-2]) if rank(sequence) > 1 else sequence
  let     after  = Less(Unsqueeze(x, [-1]), edges) if number(right, 0) != 0 else LessOrEqual(Unsqueeze(x, [-1]), edges)
  rewrite ReduceSum(tensor(Where(after, 0, 1), i32 if number(narrow, 0) != 0 else i64), [-1], keepdims=0)
  example for right in [true, false] (x: f32[n, 4]) => aten.searchsorted([-1.0, 0.0, 0.0, 1.0], Round(x), false, right)

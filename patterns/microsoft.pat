# The fused operators that onnxruntime's optimizer writes. A rule misses a node with an attribute that it does not name.

define plus(x, bias) gives Add(x, bias) if present(bias) else x

legalize ms_gelu "The Gelu from before ONNX had one."
  match   com.microsoft.Gelu(x)
  rewrite Gelu(x)
  example (x: f32[n, 8]) => com.microsoft.Gelu(x)

legalize ms_bias_gelu "Add the bias, then Gelu."
  match   com.microsoft.BiasGelu(x, bias)
  rewrite Gelu(Add(x, bias))
  example (x: f32[n, 8], b: f32[8]) => com.microsoft.BiasGelu(x, b)

legalize ms_fast_gelu "Add any bias, then the tanh approximation of Gelu."
  match   com.microsoft.FastGelu(x, bias?)
  rewrite Gelu(plus(x, bias), approximate="tanh")
  example (x: f32[n, 8], b: f32[8]) => com.microsoft.FastGelu(x, b), com.microsoft.FastGelu(x)

operator com.microsoft.QuickGelu(x, alpha=1.702)
legalize ms_quick_gelu "The sigmoid approximation of Gelu."
  match   com.microsoft.QuickGelu(x, alpha=alpha)
  rewrite Mul(x, Sigmoid(Mul(x, alpha)))
  example (x: f32[n, 8]) => com.microsoft.QuickGelu(x), com.microsoft.QuickGelu(x, alpha=1.0)

legalize ms_bias_split_gelu "Gate one half of the channels by Gelu of the other."
  match   com.microsoft.BiasSplitGelu(x: _[..., width], bias)
  let     sum = Add(x, bias)
  rewrite Mul(Slice(sum, [0], [width // 2], [-1]), Gelu(Slice(sum, [width // 2], [width], [-1])))
  example (x: f32[n, 2, 4], b: f32[4]) => com.microsoft.BiasSplitGelu(x, b)
    gives Mul(Gather(Add(x, b), [0, 1], axis=2), Gelu(Gather(Add(x, b), [2, 3], axis=2)))

legalize ms_bias_add "Add a bias and a residual."
  match   com.microsoft.BiasAdd(x, bias, skip)
  rewrite Add(Add(x, bias), skip)
  example (x: f32[n, 2, 4], b: f32[4]) => com.microsoft.BiasAdd(x, b, x) gives Sum(x, b, x)

operator com.microsoft.SkipLayerNormalization(x, skip, gamma, beta?, bias?, epsilon=1e-12)
legalize ms_skip_layer_norm "Add the residual and any bias, then LayerNormalization."
  match   com.microsoft.SkipLayerNormalization(x, skip, gamma, beta?, bias?, epsilon=eps)
  let     sum = plus(Add(x, skip), bias)
  rewrite LayerNormalization(sum, gamma, beta, epsilon=eps), none, none, sum
  example (x: f32[n, 3, 8], s: f32[n, 3, 8], g: f32[8], b: f32[8]) => com.microsoft.SkipLayerNormalization(x, s, g, b, g)
  example (x: f32[n, 3, 8], s: f32[n, 3, 8], g: f32[8]) => com.microsoft.SkipLayerNormalization(x, s, g, epsilon=0.1)

operator com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma, bias?, epsilon=1e-12)
legalize ms_skip_rms_norm "Add the residual and any bias, then RMSNormalization."
  match   com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma, bias?, epsilon=eps)
  let     sum = plus(Add(x, skip), bias)
  rewrite RMSNormalization(sum, gamma, epsilon=eps), none, none, sum
  example (x: f32[n, 3, 8], s: f32[n, 3, 8], g: f32[8]) => com.microsoft.SkipSimplifiedLayerNormalization(x, s, g, g)

operator SimplifiedLayerNormalization(x, scale, axis=-1, epsilon=1e-5, stash_type=1)
legalize simplified_layer_norm "RMSNormalization under the old name that onnxruntime gives it."
  match   SimplifiedLayerNormalization(x, scale, **rest)
  rewrite RMSNormalization(x, scale, **rest)
  example (x: f32[n, 3, 8], g: f32[8]) => SimplifiedLayerNormalization(x, g, epsilon=0.1)
    gives RMSNormalization(x, g, epsilon=0.1)

operator com.microsoft.FusedMatMul(a, b, alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
operator com.microsoft.TransposeMatMul(a, b, alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
define arranged(x, swaps, moves_batch)
  let     axes = [*range(1, rank(x) - 1), 0, rank(x) - 1] if moves_batch != 0 else range(rank(x))
  gives   Transpose(x, perm=axes[:-2] + reversed(axes[-2:]) if swaps != 0 else axes)

legalize ms_fused_matmul "Transpose, multiply and scale."
  for     Op in [com.microsoft.FusedMatMul, com.microsoft.TransposeMatMul]
  match   Op(a, b, alpha=alpha, transA=swaps_a, transB=swaps_b, transBatchA=moves_a, transBatchB=moves_b)
  rewrite Mul(MatMul(arranged(a, swaps_a, moves_a), arranged(b, swaps_b, moves_b)), alpha)
  example (a: f32[n, 2, 3], b: f32[4, 3]) => Op(a, b, transB=1, alpha=0.5)
  example (a: f32[3, n, 2], b: f32[n, 3, 4]) => com.microsoft.FusedMatMul(a, b, transA=1, transBatchA=1)

operator com.microsoft.EmbedLayerNormalization(*operands, epsilon=1e-12, mask_index_type=1)
legalize ms_embed_layer_norm "Add up the word, position and segment embeddings, then LayerNormalization."
  match   com.microsoft.EmbedLayerNormalization(
            ids: _[batch, length], segments?, words, places, kinds?, gamma, beta, mask?, positions?,
            epsilon=eps, mask_index_type=index_type)
  when    index_type in [0, 1]
  let     placed = Gather(places, positions if present(positions) else Range(0, tensor(length, i64), 1))
  let     plain  = Add(Gather(words, ids), placed)
  let     sum    = Add(plain, Gather(kinds, segments)) if present(segments) else plain
  let     counts = ReduceSum(Cast(Equal(mask, 1), to=i32), [1], keepdims=0) if present(mask)
                   else Expand(tensor(0, i32), [batch])
  rewrite LayerNormalization(sum, gamma, beta, epsilon=eps), counts, sum
  example (ids: i32[n, 3] in 0..4, mask: i32[n, 3] in 0..1, table: const f32[5, 8], g: const f32[8]) =>
    com.microsoft.EmbedLayerNormalization(ids, mask, table, table, table, g, g, mask)[1]

operator com.microsoft.RotaryEmbedding(x, ids, cos, sin,
  interleaved=0, num_heads=0, rotary_embedding_dim=0, scale=1.0, is_packed_batching=0)
legalize ms_rotary_embedding "ONNX's RotaryEmbedding, with a position for every token."
  match   com.microsoft.RotaryEmbedding(x: _[batch, ..., length, width], ids, cos: _[_, half], sin,
            interleaved=pairs, num_heads=heads, rotary_embedding_dim=turned)
  when    turned in [0, 2 * half]
  let     count     = shape(x)[1] if rank(x) == 4 else heads if turned > 0 else width // (2 * half)
  let     positions = Add(Range(0, tensor(length, i64), 1), ids) if rank(ids) < 2 else ids
  rewrite RotaryEmbedding(x, cos, sin, Expand(positions, [batch, length]),
            interleaved=pairs, num_heads=count, rotary_embedding_dim=2 * half)
  example (x: f32[n, 3, 16], ids: i64[n, 3] in 0..8, cos: f32[9, 4], sin: f32[9, 4]) =>
    com.microsoft.RotaryEmbedding(x, ids, cos, sin, interleaved=1)
  example (x: f32[n, 2, 3, 8], cos: f32[9, 2], sin: f32[9, 2]) =>
    com.microsoft.RotaryEmbedding(x, [5], cos, sin, num_heads=2, rotary_embedding_dim=4)
  reject  (x: f32[n, 2, 3, 8], cos: f32[9, 4]) => com.microsoft.RotaryEmbedding(x, [5], cos, cos, scale=2.0)

legalize ms_expand_dims "ExpandDims is Unsqueeze."
  match   com.microsoft.ExpandDims(x, axis: const)
  rewrite Unsqueeze(x, values(axis))
  example (x: f32[n, 2]) => com.microsoft.ExpandDims(x, tensor(-2, i32)) gives Reshape(x, [-1, 1, 2])

operator com.microsoft.CDist(x, y, metric="sqeuclidean")
legalize ms_distances "The distance between every pair of rows, by one MatMul."
  match   com.microsoft.CDist(x, y, metric=metric)
  when    metric in ["euclidean", "sqeuclidean"]
  let     norms   = Add(ReduceSumSquare(x, [1]), ReduceSumSquare(y, [1], keepdims=0))
  let     squared = Max(Sub(norms, Mul(full_precision(MatMul(x, Transpose(y))), 2)), 0)
  rewrite Sqrt(squared) if metric == "euclidean" else squared
  example (x: f32[n, 4], y: f32[m, 4]) => com.microsoft.CDist(x, y, metric="euclidean")

define to_channels_first(x) gives moved(x, -1, 1)

define group_normalized(x, gamma, beta, groups, eps, is_last, activation)
  when    activation in [0, 1] else "its activation is not supported"
  let     y = GroupNormalization(to_channels_first(x) if is_last != 0 else x, tensor(gamma, dtype(x)),
                tensor(beta, dtype(x)), num_groups=groups, epsilon=eps)
  let     z = Mul(y, Sigmoid(y)) if activation == 1 else y
  gives   moved(z, 1, -1) if is_last != 0 else z

operator com.microsoft.GroupNorm(x, gamma, beta, groups=1, epsilon=1e-5, channels_last=1, activation=0)
legalize ms_group_norm "GroupNormalization with the channels first, and any SiLU."
  match   com.microsoft.GroupNorm(x, gamma, beta, groups=groups, epsilon=eps, channels_last=is_last, activation=silu)
  rewrite group_normalized(x, gamma, beta, groups, eps, is_last, silu)
  example for flag in [0, 1] (x: f32[n, 4, m, 4], g: f32[4], b: f32[4]) =>
    com.microsoft.GroupNorm(x, g, b, groups=2, channels_last=flag, activation=flag)

operator com.microsoft.SkipGroupNorm(x, gamma, beta, skip, bias?, groups=1, epsilon=1e-5, channels_last=1, activation=0)
legalize ms_skip_group_norm "Add the residual and any bias, then GroupNormalization."
  match   com.microsoft.SkipGroupNorm(x, gamma, beta, skip, bias?, groups=groups, epsilon=eps, activation=silu)
  let     sum = plus(Add(x, Unsqueeze(skip, [1, 2]) if rank(skip) == 2 else skip), bias)
  rewrite group_normalized(sum, gamma, beta, groups, eps, 1, silu), sum
  example (x: f32[n, 3, m, 4], s: f32[n, 4], g: f32[4]) => com.microsoft.SkipGroupNorm(x, g, g, s, g, groups=2),
    com.microsoft.SkipGroupNorm(x, g, g, Neg(Abs(x)), groups=1, activation=1)[1]

operator com.microsoft.NhwcConv(x, w, bias?, auto_pad="NOTSET", dilations=none, group=1, kernel_shape=none, pads=none,
  strides=none)
legalize ms_nhwc_conv "Conv with the channels first."
  match   com.microsoft.NhwcConv(x, w, bias?, **rest)
  rewrite moved(Conv(to_channels_first(x), to_channels_first(w), bias, **rest), 1, -1)
  example (x: f32[n, 5, m, 4], w: f32[6, 3, 2, 2], b: f32[6]) =>
    com.microsoft.NhwcConv(x, w, b, group=2, pads=[1, 0, 0, 1], strides=[2, 1])

legalize ms_gemm_fast_gelu "MatMul, any bias, and the tanh approximation of Gelu."
  match   com.microsoft.GemmFastGelu(x, w, bias?)
  rewrite Gelu(plus(MatMul(x, w), bias), approximate="tanh")
  example (x: f32[n, 2, 3], w: f32[3, 4], b: f32[4]) => com.microsoft.GemmFastGelu(x, w, b)

operator com.microsoft.BiasSoftmax(x, bias, axis=1, is_inner_broadcast=0)
legalize ms_bias_softmax "Add the bias, then Softmax over all the axes from `axis` on."
  match   com.microsoft.BiasSoftmax(x, bias, axis=axis, is_inner_broadcast=is_inner)
  let     width = product(shape(x)[axis:])
  let     rows  = Reshape(bias, [-1, 1, width] if is_inner != 0 else [1, -1, width])
  let     count = size(bias) // width
  let     stack = Reshape(x, [count, -1, width] if is_inner != 0 else [-1, count, width])
  rewrite reshaped(Softmax(Add(stack, rows)), shape(x))
  example (x: f32[n, 2, 3, 4], inner: f32[n, 1, 1, 4], outer: f32[2, 3, 4]) =>
    com.microsoft.BiasSoftmax(x, inner, axis=3, is_inner_broadcast=1), com.microsoft.BiasSoftmax(x, outer, axis=2)

legalize ms_complex_product "Multiply numbers whose last axis has the real and the imaginary part."
  for     Op, sign in [[com.microsoft.ComplexMul, 1], [com.microsoft.ComplexMulConj, -1]]
  match   Op(x: _[..., 2], y: _[..., 2])
  let     turned = Mul(Gather(x, [1, 0], axis=-1), [-sign, sign])
  rewrite Add(Mul(x, sliced(y, -1, 0, 1)), Mul(turned, sliced(y, -1, 1, 2)))
  example (x: f32[n, 3, 2], y: f32[3, 2]) => Op(x, y)

operator com.microsoft.Rfft(x, signal_ndim=1, onesided=1, normalized=0)
legalize ms_rfft "A one-sided DFT of the last axis."
  match   com.microsoft.Rfft(x: _[*lead, length])
  let     spectra = DFT(reshaped(x, [product(lead), length, 1]), none, 1, onesided=1)
  rewrite reshaped(spectra, [*lead, length // 2 + 1, 2])
  example (x: f32[n, 2, 8]) => com.microsoft.Rfft(x)

operator com.microsoft.Irfft(x, signal_ndim=1, onesided=1, normalized=0)
legalize ms_irfft "Complete the spectrum by its symmetry, and take the real part of the inverse DFT."
  match   com.microsoft.Irfft(x: _[*lead, bins, 2])
  let     half  = reshaped(x, [product(lead), bins, 2])
  let     whole = Concat(half, Mul(mirrored(sliced(half, 1, 1, bins - 1), 1), [1, -1]), axis=1)
  rewrite reshaped(Gather(DFT(whole, none, 1, inverse=1), 0, axis=2), [*lead, 2 * (bins - 1)])
  example (x: f32[n, 2, 5, 2]) => com.microsoft.Irfft(x)

legalize ms_gemma_rotary_embedding "Weigh the queries and keys, and their turned halves, by cosines and sines."
  match   com.microsoft.GemmaRotaryEmbedding(angles, q: T, turned_q, k, turned_k)
  let     cos, sin = [Unsqueeze(tensor(x, T), [1]) for x in [Cos(angles), Sin(angles)]]
  rewrite Add(Mul(q, cos), Mul(turned_q, sin)), Add(Mul(k, cos), Mul(turned_k, sin))
  example (a: f32[n, 3, 4], q: f32[n, 2, 3, 4], k: f32[n, 2, 3, 4]) =>
    com.microsoft.GemmaRotaryEmbedding(a, q, k, k, q)[1]

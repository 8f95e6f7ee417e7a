# The fused operators that onnxruntime's optimizer writes. A rule misses a node with an attribute that it does not name.
# Attention is in passes/contrib/.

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
  rewrite Gelu(Add(x, bias) if present(bias) else x, approximate="tanh")
  example (x: f32[n, 8], b: f32[8]) => com.microsoft.FastGelu(x, b), com.microsoft.FastGelu(x)

legalize ms_quick_gelu "The sigmoid approximation of Gelu."
  match   com.microsoft.QuickGelu(x, alpha=alpha)
  rewrite Mul(x, Sigmoid(Mul(x, default(alpha, 1.702))))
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

legalize ms_skip_layer_norm "Add the residual and any bias, then LayerNormalization."
  match   com.microsoft.SkipLayerNormalization(x, skip, gamma, beta?, bias?, epsilon=eps)
  let     sum = Add(Add(x, skip), bias) if present(bias) else Add(x, skip)
  rewrite LayerNormalization(sum, gamma, beta, epsilon=default(eps, 1e-12)), none, none, sum
  example (x: f32[n, 3, 8], s: f32[n, 3, 8], g: f32[8], b: f32[8]) => com.microsoft.SkipLayerNormalization(x, s, g, b, g)
  example (x: f32[n, 3, 8], s: f32[n, 3, 8], g: f32[8]) => com.microsoft.SkipLayerNormalization(x, s, g, epsilon=0.1)

legalize ms_skip_rms_norm "Add the residual and any bias, then RMSNormalization."
  match   com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma, bias?, epsilon=eps)
  let     sum = Add(Add(x, skip), bias) if present(bias) else Add(x, skip)
  rewrite RMSNormalization(sum, gamma, epsilon=default(eps, 1e-12)), none, none, sum
  example (x: f32[n, 3, 8], s: f32[n, 3, 8], g: f32[8]) => com.microsoft.SkipSimplifiedLayerNormalization(x, s, g, g)

legalize ms_embed_layer_norm "Add up the word, position and segment embeddings, then LayerNormalization."
  match   com.microsoft.EmbedLayerNormalization(
            ids: _[batch, length], segments?, words, places, kinds?, gamma, beta, mask?, positions?,
            epsilon=eps, mask_index_type=index_type)
  when    default(index_type, 1) in [0, 1]
  let     placed = Gather(places, positions if present(positions) else Range(0, tensor(length, i64), 1))
  let     plain  = Add(Gather(words, ids), placed)
  let     sum    = Add(plain, Gather(kinds, segments)) if present(segments) else plain
  let     counts = ReduceSum(Cast(Equal(mask, 1), to=i32), [1], keepdims=0) if present(mask)
                   else Expand(tensor(0, i32), [batch])
  rewrite LayerNormalization(sum, gamma, beta, epsilon=default(eps, 1e-12)), counts, sum
  example (ids: i32[n, 3] in 0..4, mask: i32[n, 3] in 0..1, table: const f32[5, 8], g: const f32[8]) =>
    com.microsoft.EmbedLayerNormalization(ids, mask, table, table, table, g, g, mask)[1]

legalize ms_rotary_embedding "ONNX's RotaryEmbedding, with a position for every token."
  match   com.microsoft.RotaryEmbedding(x: _[batch, ..., length, width], ids, cos: _[_, half], sin,
            interleaved=pairs, num_heads=heads, rotary_embedding_dim=turned, scale=scale, is_packed_batching=packed)
  when    default(scale, 1) == 1 and default(packed, 0) == 0 and default(turned, 0) in [0, 2 * half]
  let     count     = shape(x)[1] if rank(x) == 4 else heads if default(turned, 0) > 0 else width // (2 * half)
  let     positions = Add(Range(0, tensor(length, i64), 1), ids) if rank(ids) < 2 else ids
  rewrite RotaryEmbedding(x, cos, sin, Expand(positions, [batch, length]),
            interleaved=default(pairs, 0), num_heads=count, rotary_embedding_dim=2 * half)
  example (x: f32[n, 3, 16], ids: i64[n, 3] in 0..8, cos: f32[9, 4], sin: f32[9, 4]) =>
    com.microsoft.RotaryEmbedding(x, ids, cos, sin, interleaved=1)
  example (x: f32[n, 2, 3, 8], cos: f32[9, 2], sin: f32[9, 2]) =>
    com.microsoft.RotaryEmbedding(x, [5], cos, sin, num_heads=2, rotary_embedding_dim=4)
  reject  (x: f32[n, 2, 3, 8], cos: f32[9, 4]) => com.microsoft.RotaryEmbedding(x, [5], cos, cos, scale=2.0)

legalize ms_expand_dims "ExpandDims is Unsqueeze."
  match   com.microsoft.ExpandDims(x, axis: const)
  rewrite Unsqueeze(x, values(axis))
  example (x: f32[n, 2]) => com.microsoft.ExpandDims(x, tensor(-2, i32)) gives Reshape(x, [-1, 1, 2])

legalize ms_distances "The distance between every pair of rows, by one matrix product."
  match   com.microsoft.CDist(x, y, metric=metric)
  when    default(metric, "sqeuclidean") in ["euclidean", "sqeuclidean"]
  let     norms   = Add(ReduceSumSquare(x, [1]), ReduceSumSquare(y, [1], keepdims=0))
  let     squared = Max(Sub(norms, Mul(full_precision(MatMul(x, Transpose(y))), 2)), 0)
  rewrite Sqrt(squared) if default(metric, "sqeuclidean") == "euclidean" else squared
  example (x: f32[n, 4], y: f32[m, 4]) => com.microsoft.CDist(x, y, metric="euclidean")

# The plugins of TensorRT and mmdeploy that normalize, activate or move data. A list attribute is a plugin's weights.

define vector(weights, type) gives Reshape(tensor(weights, type), [-1])
define matrix(weights, type, columns) gives Reshape(tensor(weights, type), [-1, columns])

operator InstanceNormalization_TRT(x, epsilon=1e-5, scales=none, bias=none, relu=0, alpha=0.0,
  plugin_version="1", plugin_namespace="")
legalize instance_norm_plugin "InstanceNormalization, and any leaky ReLU."
  match   InstanceNormalization_TRT(x: T, epsilon=eps, scales=scales, bias=bias, relu=relu, alpha=alpha, **lookup)
  when    present(scales) and present(bias) else "it needs its scales and bias"
  let     y = InstanceNormalization(x, vector(scales, T), vector(bias, T), epsilon=eps)
  rewrite LeakyRelu(y, alpha=alpha) if relu > 0 else y
  example (x: f32[n, 2, 3, m]) => InstanceNormalization_TRT(x, scales=[2.0, 3.0], bias=[0.5, 1.0], relu=1, alpha=0.1)

operator TRTInstanceNormalization(x, scale, bias, epsilon=1e-5)
legalize mmdeploy_instance_norm "InstanceNormalization under mmdeploy's name."
  match   TRTInstanceNormalization(x, scale, bias, epsilon=eps)
  rewrite InstanceNormalization(x, scale, bias, epsilon=eps)
  example (x: f32[n, 2, 5], s: f32[2], b: f32[2]) => TRTInstanceNormalization(x, s, b, epsilon=0.1)

operator GroupNormalizationPlugin(x, scale, bias, eps=1e-5, num_groups=1, plugin_version="1", plugin_namespace="")
legalize group_norm_plugin "GroupNormalization under the plugin's name."
  match   GroupNormalizationPlugin(x: _[_, channels, ...], scale, bias, eps=eps, num_groups=groups, **lookup)
  rewrite GroupNormalization(x, reshaped(scale, [channels]), reshaped(bias, [channels]), epsilon=eps, num_groups=groups)
  example (x: f32[n, 4, 3, m], s: f32[4], b: f32[4, 1, 1]) => GroupNormalizationPlugin(x, s, b, num_groups=2)

operator CustomSkipLayerNormPluginDynamic(x, skip, ld=0, type_id=0, gamma=none, beta=none, bias=none,
  plugin_version="1", plugin_namespace="")
legalize skip_layer_norm_plugin "Add the residual and any bias, then LayerNormalization."
  match   CustomSkipLayerNormPluginDynamic(x: T[first, second, *rest], skip,
            ld=_, type_id=kind, gamma=gamma, beta=beta, bias=bias, plugin_version=version, plugin_namespace=_)
  when    version in ["1", "2", "5", "6"] and kind < 2 else "its int8 forms are not supported"
  when    present(gamma) and present(beta) else "it needs its gamma and beta"
  let     scale = vector(gamma, T)
  let     sum   = Reshape(Add(x, skip), [-1, size(scale)])
  let     whole = Add(sum, vector(bias, T)) if present(bias) else sum
  rewrite reshaped(LayerNormalization(whole, scale, vector(beta, T), epsilon=2.0 ** -23), shape(x))
  example (x: f32[n, 2, 3, 1, 1], s: f32[n, 2, 3, 1, 1]) =>
    CustomSkipLayerNormPluginDynamic(x, s, ld=3, gamma=[1.0, 2.0, 3.0], beta=[0.0, 1.0, 0.0], bias=[0.5, 0.0, 1.0])

operator CustomGeluPluginDynamic(x, type_id=0, bias=none, plugin_version="1", plugin_namespace="")
legalize gelu_plugin "Add any bias, then the tanh approximation of Gelu."
  match   CustomGeluPluginDynamic(x: T, bias=bias, **lookup)
  let     sum = reshaped(Add(Reshape(x, [-1, size(vector(bias, T))]), vector(bias, T)), shape(x)) if present(bias)
                else x
  rewrite Gelu(sum, approximate="tanh")
  example (x: f32[n, 2, 2, 1, 1]) => CustomGeluPluginDynamic(x), CustomGeluPluginDynamic(x, bias=[1.0, -1.0])

# BERT's tensors are [token, sample, channel, 1, 1].
operator CustomEmbLayerNormPluginDynamic(ids, segments, mask, output_fp16=0, full_mask=0, mha_type_id=0,
  bert_embeddings_word_embeddings=none, bert_embeddings_token_type_embeddings=none,
  bert_embeddings_position_embeddings=none, bert_embeddings_layernorm_gamma=none, bert_embeddings_layernorm_beta=none,
  plugin_version="1", plugin_namespace="")
legalize embed_layer_norm_plugin "Three Gathers and LayerNormalization. The mask becomes each sample's length."
  match   y @ CustomEmbLayerNormPluginDynamic(ids: _[tokens, batch], segments, mask, output_fp16=_, full_mask=_,
            mha_type_id=_, bert_embeddings_word_embeddings=words, bert_embeddings_token_type_embeddings=kinds,
            bert_embeddings_position_embeddings=places, bert_embeddings_layernorm_gamma=gamma,
            bert_embeddings_layernorm_beta=beta, plugin_version=version, plugin_namespace=_)
  when    version in ["1", "6"] else "its forms for packed sequences are not supported"
  when    all([present(each) for each in [words, kinds, places, gamma, beta]]) else "it needs all five of its weights"
  let     scale, shift = [vector(each, dtype(y)) for each in [gamma, beta]]
  let     numbers = positions(tokens, 0, 2)
  let     word, kind, place = [Gather(matrix(table, dtype(y), size(scale)), rows)
                               for table, rows in [[words, ids], [kinds, segments], [places, numbers]]]
  let     lengths = ReduceMin(Where(Equal(mask, 0), numbers, tokens), [0])
  rewrite reshaped(LayerNormalization(Add(Add(word, kind), place), scale, shift, epsilon=0.0), shape(y)),
          reshaped(tensor(lengths, i32), [batch, 1])
  example (i: i32[2, n] in 0..1, mask: i32[2, n] in 0..1) => CustomEmbLayerNormPluginDynamic(i, mask, mask,
    bert_embeddings_word_embeddings=[1.0, 2.0, 5.0, 0.0, 3.0, 1.0], bert_embeddings_layernorm_gamma=[1.0, 2.0, 3.0],
    bert_embeddings_token_type_embeddings=[0.0, 0.5, 0.0, 2.0, 0.0, 0.0], bert_embeddings_layernorm_beta=[0.0, 1.0, 0.0],
    bert_embeddings_position_embeddings=[0.1, 0.2, 0.3, 0.9, 0.6, 0.0])

operator CustomQKVToContextPluginDynamic(x, lengths?, type_id=0, hidden_size=0, num_heads=1, has_mask=0, dq_probs=0.0,
  plugin_version="1", plugin_namespace="")
legalize qkv_to_context_plugin "MatMul, Softmax over the tokens in use, MatMul."
  match   y @ CustomQKVToContextPluginDynamic(x: T[tokens, batch, channels, ...], lengths?, type_id=kind, hidden_size=_,
            num_heads=heads, has_mask=_, dq_probs=_, plugin_version=version, plugin_namespace=_)
  when    version in ["1", "4"] and kind < 2 else "its forms for int8 and packed sequences are not supported"
  when    not present(lengths) or product(shape(lengths)[1:]) == 1 else "its mask must be one length for each sample"
  let     width   = channels // (3 * heads)
  let     packed  = Transpose(reshaped(x, [tokens, batch, heads, 3, width]), perm=[3, 1, 2, 0, 4])
  let     q, k, v = [Gather(packed, at) for at in range(3)]
  let     scores  = MatMul(Mul(q, 1 / sqrt(width)), Transpose(k, perm=[0, 1, 3, 2]))
  let     counts  = reshaped(tensor(lengths, i64), [batch, 1, 1, 1]) if present(lengths) else none
  let     mixed   = MatMul(Softmax(Where(Less(positions(tokens, 3, 4), counts), scores, -largest(T))
                                   if present(lengths) else scores), v)
  rewrite reshaped(Transpose(Where(Greater(counts, 0), mixed, 0) if present(lengths) else mixed, perm=[2, 0, 1, 3]),
            shape(y))
  example (x: f32[m, n, 12, 1, 1], k: i32[n, 1] in 0..3) => CustomQKVToContextPluginDynamic(x, num_heads=2),
    CustomQKVToContextPluginDynamic(x, k, hidden_size=4, num_heads=2, has_mask=1)

operator CustomFCPluginDynamic(x, out_dims=0, type_id=0, W=none, plugin_version="1", plugin_namespace="")
legalize fully_connected_plugin "A MatMul."
  match   y @ CustomFCPluginDynamic(x: T[tokens, batch, channels, ...], out_dims=columns, W=weights, **lookup)
  when    present(weights) and columns > 0 else "it needs its W and out_dims"
  rewrite reshaped(MatMul(reshaped(x, [tokens, batch, channels]), matrix(weights, T, columns)), shape(y))
  example (x: f32[m, n, 2, 1, 1]) => CustomFCPluginDynamic(x, out_dims=3, W=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])

# Past half the span, buckets widen with the logarithm of the distance. From twice the span there is only one.
define buckets(span)
  let     half, distances = [span // 2, tensor(positions(2 * span + 1, 0, 1), f64)]
  let     share = Div(Log(Div(Max(distances, half), half)), Log(tensor((2 * span - 1) / half, f64)))
  gives   Cast(Add(Min(distances, half), Ceil(Mul(share, (half - 1) * (1 - 1e-7)))), to=i64)

operator DisentangledAttention_TRT(c2c, c2p, p2c, span=0, factor=1.0, plugin_version="1", plugin_namespace="")
legalize disentangled_attention "Gather the two relative scores by the bucket of each pair of tokens, and add them."
  match   DisentangledAttention_TRT(c2c: _[batch, tokens, _], c2p: _[_, _, width], p2c, span=span, factor=factor,
            **lookup)
  when    span > 1 and width == 2 * span else "its relative scores must be twice as wide as its span"
  let     gaps   = Sub(positions(tokens, 1, 3), positions(tokens, 2, 3))
  let     bucket = Mul(Sign(gaps), Gather(buckets(span), Min(Abs(gaps), width)))
  let     own, other = [GatherElements(x, Expand(Max(Min(at, width - 1), 0), [batch, tokens, tokens]), axis=2)
                        for x, at in [[c2p, Add(span, bucket)], [p2c, Sub(span, bucket)]]]
  rewrite Mul(Add(Add(c2c, own), Transpose(other, perm=[0, 2, 1])), factor)
  example (a: f32[n, 15, 15], b: f32[n, 15, 12], c: f32[n, 15, 12]) =>
    DisentangledAttention_TRT(a, b, c, span=6, factor=0.5)

operator LReLU_TRT(x, negSlope=0.0, plugin_version="1", plugin_namespace="")
legalize leaky_relu_plugin "LeakyRelu under the plugin's name."
  match   LReLU_TRT(x, negSlope=slope, **lookup)
  rewrite LeakyRelu(x, alpha=slope)
  example (x: f32[n, 4]) => LReLU_TRT(x, negSlope=0.2)

operator Clip_TRT(x, clipMin=0.0, clipMax=0.0, plugin_version="1", plugin_namespace="")
legalize clip_plugin "Clip under the plugin's name."
  match   Clip_TRT(x, clipMin=least, clipMax=most, **lookup)
  rewrite Clip(x, least, most)
  example (x: f32[n, 4]) => Clip_TRT(x, clipMin=-0.5, clipMax=0.2)

operator PillarScatterPlugin(features, coordinates, counts, dense_shape=none, plugin_version="1", plugin_namespace="")
legalize pillar_scatter "Note which pillar each cell holds, and gather the features. Unused pillars go to a spare cell."
  match   PillarScatterPlugin(features: _[batch, pillars, channels], at: _[_, _, 4], counts, dense_shape=dense,
            **lookup)
  when    len(dense) == 2 else "its dense_shape must be a height and a width"
  let     cells   = product(dense)
  let     numbers = Expand(positions(pillars, 1, 2), [batch, pillars])
  let     places  = Add(Mul(Gather(tensor(at, i64), 2, axis=2), dense[1]), Gather(tensor(at, i64), 3, axis=2))
  let     is_used = Less(numbers, reshaped(tensor(counts, i64), [batch, 1]))
  let     owners  = ScatterElements(Expand(tensor(0, i64), [batch, cells + 1]), Where(is_used, places, cells),
                      Add(numbers, 1), axis=1)
  let     table   = reshaped(padded(features, 1, 1, 0), [batch * (pillars + 1), channels])
  let     rows    = Add(sliced(owners, 1, 0, cells), Mul(positions(batch, 0, 2), pillars + 1))
  rewrite reshaped(Transpose(Gather(table, rows), perm=[0, 2, 1]), [batch, channels, *dense])
  example (x: f32[n, 2, 3], counts: i32[n] in 0..2) => PillarScatterPlugin(
    x, Expand(tensor([[0, 0, 1, 2], [0, 0, 0, 1]], i32), [n, 2, 4]), counts, dense_shape=[2, 3])

operator GatherTopk(x, indices)
legalize gather_top_k "Each sample gathers its own rows."
  match   GatherTopk(x, indices: _[*lead, count])
  let     length, tail = [shape(x)[len(lead)], shape(x)[len(lead) + 1:]]
  let     starts = reshaped(Mul(positions(product(lead), 0, 1), length), [*lead, 1])
  rewrite Gather(reshaped(x, [product(lead) * length, *tail]), Add(tensor(indices, i64), starts))
  example (x: f32[n, 5, 2], i: i64[n, 3] in 0..4) => GatherTopk(x, i), GatherTopk(Gather(x, 0, axis=2), i)

operator GridPriorsTRT(anchors, rows, columns, stride_h=1, stride_w=1)
legalize grid_priors "Shift the base anchors to every cell."
  match   GridPriorsTRT(anchors: T[count, 4], rows: _[height, ...], columns: _[width, ...], stride_h=dy, stride_w=dx)
  let     shifts = Add(Mul(positions(height, 0, 4), [0, dy, 0, dy]), Mul(positions(width, 1, 4), [dx, 0, dx, 0]))
  rewrite reshaped(Add(anchors, Cast(shifts, to=T)), [height * width * count, 4])
  example (a: f32[3, 4], h: f32[n], w: f32[m]) => GridPriorsTRT(a, h, w, stride_h=8, stride_w=4)

operator ScaledDotProductAttentionTRT(q, k, v, mask?)
legalize mmdeploy_attention "MatMul, Softmax, MatMul."
  match   ScaledDotProductAttentionTRT(q: _[_, _, width], k, v, mask?)
  let     scores  = MatMul(Mul(q, 1 / sqrt(width)), Transpose(k, perm=[0, 2, 1]))
  let     weights = Softmax(Add(scores, mask) if present(mask) else scores)
  rewrite MatMul(weights, v), weights
  example (q: f32[n, 3, 4], k: f32[n, m, 4], mask: f32[3, m]) => ScaledDotProductAttentionTRT(q, k, k, mask)

operator MMCVCornerPool(x, mode=0)
legalize corner_pool "A running maximum towards the top, bottom, left or right."
  match   MMCVCornerPool(x: T[_, _, _, _], mode=mode)
  when    mode in range(4)
  let     axis = 2 + mode // 2
  rewrite accumulated("Max", x, axis, lowest(T)) if mode % 2 == 1
          else mirrored(accumulated("Max", mirrored(x, axis), axis, lowest(T)), axis)
  example for mode in [0, 1, 2, 3] (x: f32[n, 2, 5, 3]) => MMCVCornerPool(x, mode=mode)

operator mmcv.cummax(x, dim=0)
operator mmcv.cummin(x, dim=0)
legalize mmcv_running_extreme "PyTorch's operator of that name."
  for     Op, Plain in [[mmcv.cummax, aten.cummax], [mmcv.cummin, aten.cummin]]
  match   Op(x, dim=axis)
  rewrite Plain(x, tensor(axis, i64))[0], Plain(x, tensor(axis, i64))[1]
  example (x: f32[n, 6]) => Op(Round(x), dim=1)[1], Op(x, dim=-1)

operator MMCVCARAFE(x, masks, kernel_size=1, group_size=1, scale_factor=1.0)
operator MMCVCARAFENaive(x, masks, kernel_size=1, group_size=1, scale_factor=1.0)
legalize carafe "Gather each pixel's neighbours, and multiply them by the kernels of the pixels that it becomes."
  for     Op in [MMCVCARAFE, MMCVCARAFENaive]
  match   y @ Op(x: _[batch, channels, height, width], masks, kernel_size=k, group_size=groups, scale_factor=factor)
  when    k % 2 == 1 and factor % 1 == 0 and factor >= 1 else "it needs an odd kernel and a whole scale"
  let     scale, each = [value(tensor(factor, i64)), channels // groups]
  let     down, across = [Add(positions(size, 0, 2), positions(k, 1, 2)) for size in [height, width]]
  let     near    = Gather(Gather(padded(padded(x, 2, k // 2, k // 2), 3, k // 2, k // 2), across, axis=3), down, axis=2)
  let     patches = Transpose(reshaped(near, [batch, groups, each, height, k, width, k]), perm=[0, 1, 3, 5, 2, 4, 6])
  let     kernels = Transpose(reshaped(masks, [batch, groups, k * k, height, scale, width, scale]),
                      perm=[0, 1, 3, 5, 2, 4, 6])
  let     lead    = [batch, groups, height, width]
  let     sums    = MatMul(reshaped(patches, [*lead, each, k * k]), reshaped(kernels, [*lead, k * k, scale * scale]))
  rewrite reshaped(Transpose(reshaped(sums, [*lead, each, scale, scale]), perm=[0, 1, 4, 2, 5, 3, 6]), shape(y))
  example (x: f32[n, 4, 3, 2], masks: f32[n, 18, 6, 4]) => Op(x, masks, kernel_size=3, group_size=2, scale_factor=2.0)

# A box whose corners are the wrong way round overlaps nothing, as an empty one does.
operator mmcv.NonMaxSuppression(boxes, scores, iou_threshold=0.5, offset=0)
legalize mmcv_nms "NonMaxSuppression of one image and one class."
  match   mmcv.NonMaxSuppression(boxes: _[count, 4], scores, iou_threshold=overlap, offset=offset)
  let     low, high = [sliced(tensor(boxes, f32), 1, at, at + 2) for at in [0, 2]]
  let     corners = Unsqueeze(Concat(low, Max(low, Add(high, offset)), axis=1), [0])
  let     rows    = NonMaxSuppression(corners, reshaped(tensor(scores, f32), [1, 1, count]), [END], [overlap])
  rewrite Gather(rows, 2, axis=1)
  example (b: f32[n, 4] in 0..3, s: f32[n]) => mmcv.NonMaxSuppression(b, s, iou_threshold=0.1, offset=1)

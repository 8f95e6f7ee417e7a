# The plugins of TensorRT and mmdeploy that normalize, activate or move data. A list attribute is a plugin's weights.

define vector(weights, type) gives Reshape(tensor(weights, type), [-1])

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
  when    version in ["1", "2"] and kind < 2 else "its int8 forms are not supported"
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

# A box whose corners are the wrong way round overlaps nothing, as an empty one does.
operator mmcv.NonMaxSuppression(boxes, scores, iou_threshold=0.5, offset=0)
legalize mmcv_nms "NonMaxSuppression of one image and one class."
  match   mmcv.NonMaxSuppression(boxes: _[count, 4], scores, iou_threshold=overlap, offset=offset)
  let     low, high = [sliced(tensor(boxes, f32), 1, at, at + 2) for at in [0, 2]]
  let     corners = Unsqueeze(Concat(low, Max(low, Add(high, offset)), axis=1), [0])
  let     rows    = NonMaxSuppression(corners, reshaped(tensor(scores, f32), [1, 1, count]), [END], [overlap])
  rewrite Gather(rows, 2, axis=1)
  example (b: f32[n, 4] in 0..3, s: f32[n]) => mmcv.NonMaxSuppression(b, s, iou_threshold=0.1, offset=1)

# Pools.

legalize average_without_padding "With no padding to count, the layer handles a last window that overhangs."
  match   AveragePool(x, count_include_pad=1, auto_pad="NOTSET", pads=pads, **rest)
  when    pads == none or max(pads) == 0
  rewrite AveragePool(x, **rest)
  example (x: f32[n, 2, m]) => AveragePool(x, kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1)
  reject  (x: f32[n, 2, m]) => AveragePool(x, kernel_shape=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1)

legalize max_unpool "Scatter the maxima into zeros."
  match   y @ MaxUnpool(x: T, indices, _?, **rest)
  let     zeros = Expand(tensor(0, T), [product(shape(y))])
  rewrite reshaped(ScatterElements(zeros, Reshape(indices, [-1]), Reshape(x, [-1])), shape(y))
  example (x: f32[1, 1, 3]) => MaxUnpool(x, [[[1, 2, 5]]], kernel_shape=[2], strides=[2])

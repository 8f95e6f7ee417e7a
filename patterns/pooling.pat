# The inverse of a pool.

legalize max_unpool "Scatter the maxima into zeros."
  match   y @ MaxUnpool(x: T, indices, _?, **rest)
  let     zeros = Expand(tensor(0, T), [product(shape(y))])
  rewrite reshaped(ScatterElements(zeros, Reshape(indices, [-1]), Reshape(x, [-1])), shape(y))
  example (x: f32[1, 1, 3]) => MaxUnpool(x, [[[1, 2, 5]]], kernel_shape=[2], strides=[2])

# Attention in its plainest form, MatMul, Softmax, MatMul, which is the one that TensorRT looks for.

simplify swap_last_axes "PyTorch transposes the keys at rank 3, between two Reshapes."
  match   y @ Reshape(once Transpose(once flat @ Reshape(x, _, **inner), perm=[0, 2, 1]), _, **outer)
  let     perm = range(rank(x) - 2) + [rank(x) - 1, rank(x) - 2]
  when    shape(flat)[1:] == shape(x)[-2:] and shape(y) == take(shape(x), perm)
  rewrite Transpose(x, perm=perm)
  example (x: f32[n, 2, m, 4]) => Reshape(Transpose(Reshape(x, [n * 2, m, 4]), perm=[0, 2, 1]), [n, 2, 4, m])
  reject  (x: f32[n, 2, 3, 4]) => Reshape(Transpose(Reshape(x, [-1, 6, 4]), perm=[0, 2, 1]), [-1, 2, 4, 3])

simplify scale_queries_only "Scaling the queries twice saves the layer that scales the keys."
  match   MatMul(once Mul(q: f32, root: const), once Mul(k, root))
  when    size(root) == 1 and rank(root) <= min(rank(q), rank(k)) and value(root) >= 2 ** -8 and value(root) <= 1
  rewrite MatMul(Mul(q, value(root) ** 2), k)
  example (q: f32[n, 3, 4], k: f32[n, 4, 3]) => MatMul(Mul(q, 0.6), Mul(k, 0.6))
  reject  (q: f32[n, 3, 4], k: f32[n, 4, 3]) => MatMul(Mul(q, 1e30), Mul(k, 1e30))

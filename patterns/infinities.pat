# Doing without an infinite constant, on a target that misreads it.

legalize beyond_the_largest "Only infinity lies beyond the largest finite number."
  match   Equal{x: T, limit: const}
  when    T in [f16, f32] and size(limit) == 1 and abs(value(limit)) == inf
  let     edge = reshaped(tensor(largest(T), T), shape(limit))
  rewrite Greater(x, edge) if value(limit) > 0 else Less(x, Neg(edge))
  example (x: f32[n, 4]) => Equal(Div(x, 0), inf), Equal(-inf, Div(x, 0))
  reject  (x: f32[n, 4]) => Equal(x, 1e38)

legalize clip_one_side "An infinite bound on its own side bounds nothing."
  match   Clip(x, lo, ~inf) | Clip(x, ~-inf, hi)
  rewrite Max(x, lo) if present(lo) else Min(x, hi)
  example (x: f32[n, 4]) => Clip(x, 0.5, inf), Clip(x, -inf, 0.5)
  reject  (x: f32[n, 4]) => Clip(x, 0.5, -inf)

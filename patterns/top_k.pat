# TopK with a K that varies.

legalize top_k_fixed_k "Take as many as K can ever be, and keep the first K."
  match   TopK(x: T, k, axis=axis, largest=largest, **rest)
  when    not constant(k)
  let     length = shape(x)[axis]
  # A bound on the length may hold only within the profile, so it is the second choice.
  let     bound  = upper(value(k)) if upper(value(k)) <= 2 ** 16 else min(upper(value(k)), upper(length))
  when    bound <= 2 ** 18 else "neither K nor the length of the axis has a small enough upper bound; --max-shapes can give one"
  let     most   = max(min(bound, magnitude(length)), 1)
  let     worst  = lowest(T) if largest != 0 else highest(T)  # padding comes last, so it loses every tie
  let     enough = padded(x, axis, 0, most - lower(length), worst) if most > lower(length) else x
  let     best, indices = TopK(enough, [most], axis=axis, largest=largest, **rest)
  rewrite Slice(best, [0], k, [axis]), Slice(indices, [0], k, [axis])
  example for largest in [0, 1] (x: f32[2, n]) => TopK(x, [min(n, 4)], largest=largest)[1]
  reject  (x: f32[n, 4]) => TopK(x, [2])

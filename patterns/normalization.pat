# Normalization layers.

legalize layer_norm "Spell out LayerNormalization, keeping the statistics in f32."
  match   LayerNormalization(x: T, scale, bias? = 0, axis=axis, epsilon=eps)
  let     axes    = range(wrap(axis, rank(x)), rank(x))
  let     wide    = Cast(x, to=f32)
  let     mean    = ReduceMean(wide, axes)
  let     gap     = Sub(wide, mean)
  let     std     = Sqrt(Add(ReduceMean(Pow(gap, 2), axes), eps))
  rewrite Add(Mul(Cast(Div(gap, std), to=T), scale), bias), mean, Reciprocal(std)
  example for T in [f32, f16] (x: T[n, 4, 8], s: T[4, 8]) => LayerNormalization(x, s, axis=1)
  example (x: f32[n, 8], s: f32[8], b: f32[8]) => LayerNormalization(x, s, b)[2]

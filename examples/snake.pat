legalize snake "Decompose the Snake activation."
  match   acme.Snake(x: float, alpha=alpha)
  when    alpha != 0
  let     wave = Sin(Mul(x, alpha))
  rewrite Add(x, Div(Mul(wave, wave), alpha))
  # sin(t)**2 is (1 - cos(2t)) / 2, which says what the operator means independently of the rewrite.
  example (x: f32[n, 4]) => acme.Snake(x, alpha=2.0) gives Add(x, Div(Sub(1, Cos(Mul(x, 4))), 4))
  reject  (x: f32[n, 4]) => acme.Snake(x, alpha=0.0)

# Activations that a release lacks.

legalize gelu "Spell out Gelu with Erf."
  match   Gelu(x)
  rewrite Mul(Mul(x, Add(Erf(Div(x, sqrt(2))), 1)), 0.5)
  example (x: f32[n, 8]) => Gelu(x)

legalize gelu_tanh "Spell out the tanh approximation of Gelu."
  match   Gelu(x, approximate="tanh")
  let     inner = Mul(Add(x, Mul(Pow(x, 3), 0.044715)), sqrt(2 / pi))
  rewrite Mul(Mul(x, 0.5), Add(Tanh(inner), 1))
  example (x: f32[n, 8]) => Gelu(x, approximate="tanh")

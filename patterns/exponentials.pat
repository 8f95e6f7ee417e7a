# Log1p and Expm1. Below 1 / 16 their series are accurate in float32, and 1 + x is not.

operator Log1p(x)
operator Expm1(x)

define horner(x, higher, coefficient) gives Mul(x, Add(higher, coefficient))
define log1p_series(x) gives horner(x, horner(x, horner(x, horner(x, Mul(x, 1 / 5), -1 / 4), 1 / 3), -1 / 2), 1)
define expm1_series(x) gives horner(x, horner(x, horner(x, Mul(x, 1 / 24), 1 / 6), 1 / 2), 1)

legalize exponential_near_zero "Use the plain formula, or near 0 the power series."
  for     Op in [Log1p, Expm1]
  match   Op(narrow: T)
  let     x      = Cast(narrow, to=f32 if bits(T) < 32 else T)
  let     plain  = Log(Add(x, 1)) if Op == "Log1p" else Sub(Exp(x), 1)
  let     series = log1p_series(x) if Op == "Log1p" else expm1_series(x)
  rewrite Cast(Where(Less(Abs(x), 1 / 16), series, plain), to=T)
  example (x: f32[n, 9] in -0.2..0.2) => Op(x) gives Log(Add(x, 1)) if Op == "Log1p" else Sub(Exp(x), 1)

# Operators that exporters decompose. Each rule fires only where the target has the operator.

pattern square(x) = Pow(x, 2) | Mul(x, x)
define centred(x, axes) gives Sub(x, ReduceMean(x, axes))

simplify fuse_layer_norm "Dividing by the deviation over the last axes is a LayerNormalization."
  match   Div(gap @ Sub(x: f32|f16, ReduceMean(x, axes: const)),
              once Sqrt(Add{ReduceMean(square(gap), again: const), eps: const}))
  when    rank(eps) <= rank(x)
  let     over = sorted(wrap(values(axes), rank(x)))
  when    over == range(over[0], rank(x)) and over == sorted(wrap(values(again), rank(x)))
  when    constant(shape(x)[over[0]:])
  let     ones = Expand(tensor(1, dtype(x)), shape(x)[over[0]:])
  rewrite LayerNormalization(x, ones, axis=over[0] - rank(x), epsilon=value(eps))
  example for a in [[-1], [2, 1]] (x: f32[n, 3, 8])
          => Div(centred(x, a), Sqrt(Add(0.01, ReduceMean(square(centred(x, a)), a))))
  example (x: f32[n, 8]) => Div(centred(x, [1]), Sqrt(Add(1, ReduceMean(Mul(centred(x, [1]), centred(x, [1])), [1]))))
  reject  for first, second, power in [[[1], [1], 2], [[2], [1], 2], [[2], [2], 4]] (x: f32[n, 3, 8])
          => Div(centred(x, first), Sqrt(Add(0.01, ReduceMean(Pow(centred(x, first), power), second))))

simplify layer_norm_scale "A LayerNormalization that does not scale can take over the Mul after it."
  match   y @ Mul{once LayerNormalization(x, ones: const, **rest), scale: const}
  when    lower(ones) == 1 and upper(ones) == 1 and rank(y) == rank(x)
  when    shape(scale)[-rank(ones):] == shape(ones) and size(scale) == size(ones)
  rewrite LayerNormalization(x, reshaped(scale, shape(ones)), **rest)
  example (x: f32[n, 8], s: const f32[1, 8]) => Mul(s, LayerNormalization(x, [1] * 8))
  reject  (x: f32[8, 8], s: const f32[8, 1]) => Mul(s, LayerNormalization(x, [1] * 8))
  reject  (x: f32[n, 8], s: const f32[8]) => Mul(s, LayerNormalization(x, s))

simplify layer_norm_bias "A LayerNormalization with no bias can take over the Add after it."
  match   y @ Add{once LayerNormalization(x, scale, **rest), bias: const}
  when    shape(bias)[-rank(scale):] == shape(scale) and size(bias) == size(scale) and rank(y) == rank(x)
  rewrite LayerNormalization(x, scale, reshaped(bias, shape(scale)), **rest)
  example (x: f32[n, 8], s: const f32[8], b: const f32[8]) => Add(LayerNormalization(x, s), b)
  reject  (x: f32[8, 8], s: const f32[8], b: const f32[8, 1]) => Add(LayerNormalization(x, s), b)

# GELU is the product of x, a gate and 0.5, and exporters take the three in every order.
pattern erf_gate(x) = Add{Erf(Div(x, ~1.41421356) | Mul(x, ~0.70710678)), ~1}
pattern tanh_gate(x) = Add{Tanh(Mul{Add{x, Mul{Pow(x, 3), ~0.044715}}, ~sqrt(2 / pi)}), ~1}

simplify fuse_gelu "x * (1 + erf(x / sqrt(2))) * 0.5 is a Gelu."
  match   Mul{once Mul{x, erf_gate(x)}, ~0.5}
  rewrite Gelu(x)
  example (x: f32[n, 8]) => Mul(Mul(x, erf_gate(x)), 0.5)
  example (x: f32[n, 8]) => Mul(Mul(x, Add(Erf(Mul(x, sqrt(0.5))), 1)), 0.5)
  reject  (x: f32[n, 8]) => Mul(Mul(x, Add(Erf(Div(x, 2)), 1)), 0.5)

simplify fuse_gelu_halved_input "x * 0.5 * (1 + erf(x / sqrt(2))) is a Gelu."
  match   Mul{Mul{x, ~0.5}, once erf_gate(x)}
  rewrite Gelu(x)
  example (x: f32[n, 8]) => Mul(Mul(x, 0.5), erf_gate(x))

simplify fuse_gelu_halved_gate "0.5 * (1 + erf(x / sqrt(2))) * x is a Gelu."
  match   Mul{once Mul{erf_gate(x), ~0.5}, x}
  rewrite Gelu(x)
  example (x: f32[n, 8]) => Mul(x, Mul(0.5, erf_gate(x)))

simplify fuse_doubled_gelu "A simplifier may have moved the 0.5 into the weights of the next layer."
  for     Layer in [Conv, MatMul]
  match   Layer(once Mul{x, erf_gate(x)}, w: const, *bias, **rest)
  rewrite Layer(Gelu(x), Mul(w, 2), *bias, **rest)
  example (x: f32[n, 3, 3], w: const f32[1, 3, 3]) => Layer(Mul(x, erf_gate(x)), w)

simplify fuse_gelu_tanh "x * 0.5 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))) is an approximate Gelu."
  match   Mul{Mul{x, ~0.5}, once tanh_gate(x)}
  rewrite Gelu(x, approximate="tanh")
  example (x: f32[n, 8]) => Mul(Mul(x, 0.5), tanh_gate(x))
  reject  (x: f32[n, 8]) => Mul(Mul(x, 0.5), Add(Tanh(Mul(Add(x, Mul(Pow(x, 3), 0.045)), sqrt(2 / pi))), 1))

simplify fuse_gelu_tanh_halved_gate "The same with the gate halved first."
  match   Mul{once Mul{tanh_gate(x), ~0.5}, x}
  rewrite Gelu(x, approximate="tanh")
  example (x: f32[n, 8]) => Mul(x, Mul(0.5, tanh_gate(x)))

simplify fuse_hard_swish "x * clip(x + 3, 0, 6) / 6 is a HardSwish."
  match   Div(once Mul{x: float, Clip(Add{x, ~3}, ~0, ~6)}, ~6)
  rewrite HardSwish(x)
  example (x: f32[n, 8] in -5..5) => Div(Mul(x, Clip(Add(x, 3), 0, 6)), 6)
  reject  (x: f32[n, 8]) => Div(Mul(x, Clip(Add(x, 3), 0, 5)), 6)
  reject  (x: i32[n, 8]) => Div(Mul(x, Clip(Add(x, 3), 0, 6)), 6)

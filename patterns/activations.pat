# Activations that a release lacks.

legalize gelu "Decompose Gelu, with Erf."
  match   Gelu(x)
  rewrite Mul(Mul(x, Add(Erf(Div(x, sqrt(2))), 1)), 0.5)
  example (x: f32[n, 8]) => Gelu(x)

legalize gelu_tanh "Decompose the tanh approximation of Gelu."
  match   Gelu(x, approximate="tanh")
  let     inner = Mul(Add(x, Mul(Pow(x, 3), 0.044715)), sqrt(2 / pi))
  rewrite Mul(Mul(x, 0.5), Add(Tanh(inner), 1))
  example (x: f32[n, 8]) => Gelu(x, approximate="tanh")

legalize elu "Decompose Elu."
  match   Elu(x, alpha=alpha)
  rewrite Add(Relu(x), Mul(Sub(Exp(Min(x, 0)), 1), alpha))
  example (x: f32[n, 8]) => Elu(x), Elu(x, alpha=0.5)

legalize selu "Selu is a scaled Elu."
  match   Selu(x, alpha=alpha, gamma=gamma)
  rewrite Mul(Elu(x, alpha=alpha), gamma)
  example (x: f32[n, 8]) => Selu(x)

legalize crossed_clip "A Clip whose minimum is above its maximum gives the maximum."
  match   Clip(x, lo: const, hi: const)
  when    value(lo) > value(hi)
  rewrite Min(Max(x, lo), hi)
  example (x: f32[n, 8]) => Clip(x, 2, 1)
  reject  (x: f32[n, 8]) => Clip(x, 1, 2)

legalize log_softmax "Subtract the logarithm of the sum, which cannot underflow as a probability can."
  match   LogSoftmax(x: T, axis=axis)
  let     gap = Cast(Sub(x, ReduceMax(x, [axis])), to=f32 if bits(T) < 32 else T)
  rewrite Cast(Sub(gap, Log(ReduceSum(Exp(gap), [axis]))), to=T)
  example (x: f32[n, 8, 2] in -200..200) => LogSoftmax(x, axis=1)

legalize softmax_of_vector "Treat a vector as a matrix of one row."
  match   Softmax(x: T[_], axis=_)
  rewrite Squeeze(Softmax(Unsqueeze(x, [0])), [0])
  example (x: f32[n]) => Softmax(x, axis=0)

legalize hardmax "Mark the position that ArgMax finds."
  match   Hardmax(x: T, axis=axis)
  rewrite Cast(Equal(positions(shape(x)[axis], axis, rank(x)), ArgMax(x, axis=axis)), to=T)
  example (x: f32[n, 5, 2]) => Hardmax(Round(x), axis=1)
  example (x: f32[n]) => Hardmax(x)

legalize is_inf "Compare with the infinities that count."
  match   IsInf(x, detect_negative=negative, detect_positive=positive)
  let     one_side = Equal(x, inf if positive == 1 else -inf) if positive + negative == 1 else Less(x, -inf)
  rewrite Equal(Abs(x), inf) if positive + negative == 2 else one_side
  example for a, b in [[0, 0], [0, 1], [1, 0], [1, 1]] (x: f32[n, 8], y: f32[n, 8])
          => IsInf(Div(Round(x), Round(y)), detect_negative=a, detect_positive=b)

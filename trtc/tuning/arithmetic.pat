# Arithmetic in fp16, in the forms that TensorRT runs fastest.

simplify multiply_by_reciprocal "A GPU multiplies several times faster than it divides."
  match   Div(x: f16, by: const)
  when    size(by) == 1 and rank(by) <= rank(x) and value(by) >= 2 ** -8 and value(by) <= 2 ** 8
  rewrite Mul(x, 1 / value(by))
  example (x: f16[n, 8]) => Div(x, 1.414)
  reject  (x: f32[n, 8]) => Div(x, 1.414)
  reject  (x: f16[n, 8]) => Div(x, 60000)

simplify scale_scores "TensorRT's fused attention scales the scores, and not the queries."
  match   MatMul(once Mul(q: f16[_, _, _, _], scale: const), k @ Transpose(_, **order))
  when    size(scale) == 1 and rank(scale) <= rank(q) and value(scale) >= 2 ** -4 and value(scale) <= 1
  rewrite Mul(MatMul(q, k), scale)
  example (q: f16[n, 2, 3, 4], k: f16[n, 2, 3, 4]) => MatMul(Mul(q, 0.5), Transpose(k, perm=[0, 1, 3, 2]))
  reject  (q: f16[n, 2, 3, 4], k: f16[n, 2, 3, 4]) => MatMul(Mul(q, 0.001), Transpose(k, perm=[0, 1, 3, 2]))

simplify zero_scores "Zeroing the queries of wholly masked rows takes a kernel, whereas their scores are fused with Softmax."
  match   MatMul(once Mul(q: f16[_, _, _, _], keep @ Cast(Cast(_: bool[_, _, _, 1], to=_), to=_)), k)
  rewrite Mul(MatMul(q, k), keep)
  example (q: f16[n, 2, 3, 4], k: f16[n, 2, 4, 3], on: bool[n, 1, 1, 1]) => MatMul(Mul(q, Cast(Cast(on, to=f32), to=f16)), k)
  reject  (q: f16[n, 2, 3, 4], k: f16[n, 2, 4, 3], on: bool[n, 1, 1, 4]) => MatMul(Mul(q, Cast(Cast(on, to=f32), to=f16)), k)

simplify erf_as_tanh "Myelin fuses GELU into a GEMM only in its tanh form, which is within one ulp of this in fp16."
  match   Erf(Mul{x: f16, ~0.70710678})
  rewrite Tanh(Mul(Add(x, Mul(Pow(x, 3), 0.044715)), 0.7978845608))
  example (x: f16[n, 8]) => Erf(Mul(x, 0.70710678))
  reject  (x: f32[n, 8]) => Erf(Mul(x, 0.70710678))

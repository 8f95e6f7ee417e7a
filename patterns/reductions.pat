# Reductions and MatMuls in forms that TensorRT refuses or gets wrong.

legalize reduce_given_axes "With axes to reduce, noop_with_empty_axes means nothing."
  for     Op in reductions
  match   Op(x, axes, noop_with_empty_axes=1, **rest)
  when    size(axes) >= 1
  rewrite Op(x, axes, **rest)
  example (x: f32[n, 3] in 1..2) => Op(x, [1], noop_with_empty_axes=1)

legalize reduce_no_axes "Reducing along no axis is reducing along a new one of 1."
  for     Op in reductions
  match   Op(x, axes?, noop_with_empty_axes=noop, keepdims=_)
  when    rank(x) == 0 or noop == 1 and (not present(axes) or size(axes) == 0)
  rewrite Op(Unsqueeze(x, [0]), [0], keepdims=0)
  example (x: f32[n, 3] in 1..2) => Op(x, noop_with_empty_axes=1) gives Op(Unsqueeze(x, [-1]), [-1], keepdims=0)
  example (x: f32[] in 1..2) => Op(x)
  reject  (x: f32[n, 3] in 1..2) => Op(x)

legalize reduce_all_axes "An empty list of axes stands for all of them."
  for     Op in reductions
  match   Op(x, axes, keepdims=keep)
  when    size(axes) == 0
  rewrite Op(x, keepdims=keep)
  example (x: f32[n, 3] in 1..2) => Op(x, [])

simplify reduce_nothing "A reduction of no elements gives its neutral value."
  for     Op, neutral in [[ReduceSum, 0], [ReduceL1, 0], [ReduceL2, 0], [ReduceSumSquare, 0], [ReduceProd, 1],
                          [ReduceMax, -inf], [ReduceLogSum, -inf], [ReduceLogSumExp, -inf], [ReduceMin, inf]]
  match   y @ Op(x: T, _?, **rest)
  when    size(x) == 0 and size(y) >= 1
  rewrite Expand(tensor(max(lowest(T), min(neutral, highest(T))), T), shape(y))
  example (x: f32[2, 0, 3]) => Op(x, [1])

legalize log_sum_exp "Take out the largest element, so that no power overflows."
  match   ReduceLogSumExp(narrow: T, axes?, keepdims=keep)
  when    T in float and rank(narrow) >= 1
  let     x     = Cast(narrow, to=f32 if bits(T) < 32 else T)
  let     peak  = ReduceMax(x, axes)
  let     shift = Where(Less(Abs(peak), inf), peak, 0)
  let     total = ReduceSum(Exp(Sub(x, shift)), axes, keepdims=keep)
  rewrite Cast(Add(Log(total), reshaped(shift, shape(total))), to=T)
  example (x: f32[n, 4, 3] in -200..200) => ReduceLogSumExp(x, [1], keepdims=0)
  example (x: f32[n, 4]) => ReduceLogSumExp(x)

legalize global_lp_pool "Decompose GlobalLpPool."
  match   GlobalLpPool(x, p=p)
  rewrite Pow(ReduceSum(Pow(Abs(x), p), range(2, rank(x))), 1 / p)
  example (x: f32[n, 2, 3, 4]) => GlobalLpPool(x, p=3)

legalize vector_times_batch "Multiply a vector as a matrix of one row."
  match   MatMul(v: T[_], m: T[..., _, _, _])
  rewrite Squeeze(MatMul(Unsqueeze(v, [0]), m), [-2])
  example (v: f32[3], m: f32[n, 3, 4]) => MatMul(v, m)

legalize inner_product "A MatMul that gives one number is a Mul and a ReduceSum."
  match   y @ MatMul(a: f32, b: f32)
  when    size(y) == 1
  let     products = Mul(Reshape(a, [1, -1]), Reshape(b, [1, -1]))
  rewrite reshaped(ReduceSum(products, [0, 1], keepdims=0), shape(y))
  example (a: f32[1, n], b: f32[n, 1]) => MatMul(a, b)
  example (a: f32[n], b: f32[n]) => MatMul(a, b)
  reject  (a: f32[2, n], b: f32[n]) => MatMul(a, b)

legalize gemm_of_any_rank "Decompose a Gemm into a MatMul, its scales and its bias."
  match   Gemm(a, b, c?, alpha=alpha, beta=beta, transA=swaps_a, transB=swaps_b)
  when    rank(a) != 2 or (dtype(a) in [f16, bf16] and (alpha != 1 or beta != 1))
  let     r       = rank(a)
  let     left    = Transpose(a, perm=[*range(r - 2), r - 1, r - 2]) if swaps_a != 0 and r > 1 else a
  let     scaled  = Mul(MatMul(left, Transpose(b, perm=[1, 0]) if swaps_b != 0 else b), alpha)
  rewrite Add(scaled, Mul(c, beta)) if present(c) and beta != 0 else scaled
  example (a: f32[n, 2, 3], b: f32[4, 3], c: f32[4]) => Gemm(a, b, c, transB=1, beta=2)
          gives Add(MatMul(a, Transpose(b)), Mul(c, 2))
  example (a: f16[3, n], b: f16[3, 4], c: f16[4]) => Gemm(a, b, c, transA=1, alpha=0.5)

# Integer and bool arithmetic that TensorRT has only for floats.

legalize int_outer_product "A matrix product over one element is a multiplication."
  match   MatMul(a: int[..., _, 1], b: int[..., 1, _])
  rewrite Mul(a, b)
  example (a: i32[n, 1], b: i32[1, 5]) => MatMul(a, b)
  reject  (a: i32[n, 2], b: i32[2, 5]) => MatMul(a, b)

legalize int_matmul "Multiply integer matrices in f32 while every partial sum stays exact."
  match   MatMul(a: T[..., k], b: int)
  when    max(magnitude(a), magnitude(b)) <= 2048
  when    upper(k) * magnitude(a) * magnitude(b) <= 2**24
  rewrite Cast(full_precision(MatMul(Cast(a, to=f32), Cast(b, to=f32))), to=T)
  example (a: i32[n, 8], w: const i32[8, 3] in -99..99) => MatMul(Clip(a, -99, 99), w)
  reject  (a: i32[n, 8], b: i32[8, 3]) => MatMul(a, b)

legalize int_dot_products "Multiply and add integers element by element, for a short inner axis."
  match   MatMul(a: int[..., _, k], b: int[..., _, _])
  when    upper(k) <= 64
  rewrite ReduceSum(Mul(Unsqueeze(a, [-1]), Unsqueeze(b, [-3])), [-2], keepdims=0)
  example (a: i32[2, n, 6] in -9999..9999, b: i32[6, 4] in -9999..9999) => MatMul(a, b)

legalize int_clip "Clip integers with Max and Min."
  match   Clip(x: int, lo?, hi?)
  let     raised = Max(x, lo) if present(lo) else x
  rewrite Min(raised, hi) if present(hi) else raised
  example (x: i32[n, 4]) => Clip(x, -5, 9)
  example (x: i64[n, 4]) => Clip(x, none, 9)

legalize gather_bools "Gather bools as integers."
  for     Op in [Gather, GatherND, GatherElements]
  match   Op(x: bool, indices, **rest)
  rewrite Cast(Op(Cast(x, to=i32), indices, **rest), to=bool)
  example (x: bool[4, 4], i: i64[3, 2] in 0..3) => Op(x, i)

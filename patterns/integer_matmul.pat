# MatMul and Gemm of integers, which TensorRT has only for floats.

legalize int_matmul "Multiply integer matrices: term by term if there are few terms, else limb by limb in f32."
  match   MatMul(a: i32|i64, b)
  rewrite Squeeze(MatMul(a, Unsqueeze(b, [1])), [-1]) if rank(b) == 1
          else Squeeze(MatMul(Unsqueeze(a, [0]), b), [-2]) if rank(a) == 1 else exact_matmul(a, b)
  example for k in [3, 20] (a: i32[n, k] in -2**30..2**30, b: i32[k, 2]) => MatMul(a, b)
  example (m: i64[3, 3], v: i64[3]) => MatMul(m, v), MatMul(v, m)

legalize int_gemm "An integer Gemm is a MatMul and an Add."
  match   Gemm(a: i32|i64, b, c?, alpha=alpha, beta=beta, transA=swaps_a, transB=swaps_b)
  let     y = Mul(MatMul(Transpose(a) if swaps_a != 0 else a, Transpose(b) if swaps_b != 0 else b), alpha)
  rewrite Add(y, Mul(c, beta)) if present(c) else y
  example (a: i32[n, 3], b: i32[2, 3], c: i32[2]) => Gemm(a, b, c, transB=1, beta=2)
    gives Add(MatMul(a, Transpose(b)), Mul(c, 2))

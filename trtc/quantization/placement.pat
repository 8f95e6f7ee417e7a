# Where Q/DQ go for TensorRT to fuse them. `int8` marks an operand that gets a pair, and a marked layer's weights get
# one too. Nothing else does: not a bias, not a step within a fusion, not attention, not a transformer's residual Add.

pattern int8(x) = Identity(x)
pattern conv(x) = Conv(int8(x), _, _?, **_)
pattern activated(y) = Relu(y) | Clip(y, _?, _?) | LeakyRelu(y, alpha=_) | HardSwish(y) | Mul{y, Sigmoid(y)} | y

simplify int8_conv "Quantize a convolution that has channels enough for INT8 kernels."
  for     Op in [Conv, ConvTranspose]
  match   Op(x: f32, w: const f32[m, c, *kernel], bias?, group=group, strides=strides, **rest)
  when    not computed_by(x, "Identity") and (not present(bias) or constant(bias))
  when    min(m, c) >= 16 or (m % 8 == 0 and (group == 1 or min(kernel) >= 3)) or (c % 8 == 0 and c >= 16)
  when    c >= 16 or default(strides, [1]) != kernel or min(kernel) < 4 else "it cuts an image into patches"
  rewrite Op(int8(x), w, bias, group=group, strides=strides, **rest)
  example (x: f32[n, 16, 5, 5], w: const f32[16, 16, 3, 3]) => Op(x, w)
  reject  (x: f32[n, 3, 5, 5], w: const f32[3, 3, 3, 3]) => Op(x, w)

simplify int8_matmul "Quantize a MatMul by weights, unless it is too narrow for tensor cores."
  match   MatMul(x: f32[..., _, _], w: const f32[k, m])
  when    not computed_by(x, "Identity") and min(k, m) >= 16
  rewrite MatMul(int8(x), w)
  example (x: f32[n, 3, 16], w: const f32[16, 16]) => MatMul(x, w)
  reject  (x: f32[n, 16, 16], y: f32[16, 16]) => MatMul(x, y)

simplify int8_gemm "Quantize a Gemm by weights, unless it is too narrow for tensor cores."
  match   Gemm(x: f32, w: const f32[k, m], bias?, transB=flips)
  when    not computed_by(x, "Identity") and min(k, m) >= 16
  rewrite Gemm(int8(x), w, bias, transB=flips)
  example (x: f32[n, 16], w: const f32[16, 16]) => Gemm(x, w, transB=1)
  reject  (x: f32[n, 16], w: const f32[16, 4]) => Gemm(x, w)

define with_skip(y, skip)
  when    shape(y) == shape(skip) and not constant(skip) and not computed_by(skip, "Identity")
  gives   Add(y, int8(skip))

simplify int8_residual "A residual Add fuses into the convolution of the longer path, if the other input is INT8."
  match   Add{y @ once conv(activated(conv(_))), skip} | Add{y @ once activated(conv(_)), skip}
  rewrite with_skip(y, skip)
  example (x: f32[n, 16, 5, 5], w: const f32[16, 16, 1, 1]) => Add(x, Conv(Identity(x), w))
  reject  (x: f32[n, 16, 5, 5], w: const f32[16, 16, 1, 1]) => Add(x, Conv(x, w))

simplify int8_pool "If a pool reads INT8, the fused convolution before it need not give floats."
  for     Op in [AveragePool, GlobalAveragePool]
  match   Op(x @ activated(Add{activated(conv(_)), int8(_)} | conv(_)), **rest)
  rewrite Op(int8(x), **rest)
  example (x: f32[n, 16, 5, 5], w: const f32[16, 16, 1, 1]) =>
    AveragePool(Relu(Conv(Identity(x), w)), kernel_shape=[2, 2]), GlobalAveragePool(Conv(Identity(x), w))

# A quantized model's integer operators as float ones between Q/DQ, which dequantize.py then takes out.
# These change the outputs by the model's own rounding, so they are only used under an accuracy budget.

operator com.microsoft.QLinearAdd(a, a_scale, a_zero?, b, b_scale, b_zero?, scale, zero?)
operator com.microsoft.QLinearMul(a, a_scale, a_zero?, b, b_scale, b_zero?, scale, zero?)
operator com.microsoft.QLinearSigmoid(x, x_scale, x_zero?, scale, zero?, channels_last=0)
operator com.microsoft.QLinearLeakyRelu(x, x_scale, x_zero?, scale, zero?, channels_last=0, alpha=0.01)
operator com.microsoft.QLinearGlobalAveragePool(x, x_scale, x_zero, scale, zero, channels_last=0)
operator com.microsoft.QLinearAveragePool(x, x_scale, x_zero?, scale, zero?, channels_last=0,
  auto_pad="NOTSET", ceil_mode=0, count_include_pad=0, kernel_shape=none, pads=none, strides=none)
operator com.microsoft.QLinearConcat(scale, zero, *parts, axis=0)
operator com.microsoft.QGemm(a, a_scale, a_zero, b, b_scale, b_zero, bias?, scale?, zero?, alpha=1.0, transA=0, transB=0)

define real_bias(bias, x_scale, w_scale) gives Mul(as_floats(bias), Mul(x_scale, w_scale)) if present(bias) else none

simplify float_conv "A QLinearConv is a Conv between Q/DQ."
  match   QLinearConv(x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias?, **rest)
  let     weights = DequantizeLinear(w, w_scale, w_zero, axis=0)
  let     y       = Conv(DequantizeLinear(x, x_scale, x_zero), weights, real_bias(bias, x_scale, w_scale), **rest)
  rewrite QuantizeLinear(y, scale, zero)
  example (x: u8[n, 2, 5], w: const u8[2, 2, 3], z: const u8[], b: const i32[2] in -99..99) =>
    QLinearConv(x, 0.125, z, w, 0.03125, z, 0.731, z, b)

simplify float_matmul "A QLinearMatMul is a MatMul between Q/DQ."
  match   QLinearMatMul(a, a_scale: f32, a_zero, b, b_scale, b_zero, scale, zero)
  when    size(a_scale) == 1
  let     y = MatMul(DequantizeLinear(a, a_scale, a_zero), DequantizeLinear(b, b_scale, b_zero, axis=-1))
  rewrite QuantizeLinear(y, scale, zero)
  example (a: u8[n, 4], b: u8[4, 3], z: const u8[]) => QLinearMatMul(a, 0.125, z, b, 0.03125, z, 0.731, z)

simplify float_gemm "A QGemm is a Gemm between Q/DQ."
  match   com.microsoft.QGemm(a, a_scale, a_zero, b, b_scale, b_zero, bias?, scale?, zero?, transA=left, transB=right)
  let     weights = DequantizeLinear(b, b_scale, b_zero, axis=1 - right)
  let     y       = Gemm(DequantizeLinear(a, a_scale, a_zero), weights, real_bias(bias, a_scale, b_scale),
                         transA=left, transB=right)
  rewrite QuantizeLinear(y, scale, zero) if present(scale) else y
  example (x: u8[3, 3], z: const u8[]) => com.microsoft.QGemm(x, 0.125, z, x, 0.25, z, transB=1)

simplify float_arithmetic "Add or multiply between Q/DQ."
  for     Op, Plain in [[com.microsoft.QLinearAdd, Add], [com.microsoft.QLinearMul, Mul]]
  match   Op(a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)
  rewrite QuantizeLinear(Plain(DequantizeLinear(a, a_scale, a_zero), DequantizeLinear(b, b_scale, b_zero)), scale, zero)
  example (a: u8[n, 4], b: u8[4], z: const u8[]) => Op(a, 0.05, z, b, 0.031, z, 0.0731, z)

simplify float_unary "An activation or a pool between Q/DQ."
  for     Op, Plain in [[com.microsoft.QLinearSigmoid, Sigmoid], [com.microsoft.QLinearLeakyRelu, LeakyRelu],
                        [com.microsoft.QLinearAveragePool, AveragePool],
                        [com.microsoft.QLinearGlobalAveragePool, GlobalAveragePool]]
  match   Op(x, x_scale, x_zero, scale, zero, channels_last=0, **rest)
  rewrite QuantizeLinear(Plain(DequantizeLinear(x, x_scale, x_zero), **rest), scale, zero)
  example (x: u8[n, 2, 4], z: const u8[]) =>
    com.microsoft.QLinearSigmoid(x, 0.05, z, 0.0131, z), com.microsoft.QLinearLeakyRelu(x, 0.05, z, 0.0731, z),
    com.microsoft.QLinearAveragePool(x, 0.05, z, 0.0731, z, kernel_shape=[2]),
    com.microsoft.QLinearGlobalAveragePool(x, 0.05, z, 0.0731, z)

simplify float_concat "A Concat between Q/DQ."
  match   com.microsoft.QLinearConcat(scale, zero, *parts, axis=axis)
  rewrite QuantizeLinear(Concat(*[DequantizeLinear(x, s, z) for x, s, z in chunks(parts, 3)], axis=axis), scale, zero)
  example (a: u8[n, 2], b: u8[n, 3], z: const u8[]) =>
    com.microsoft.QLinearConcat(0.0731, z, a, 0.05, z, b, 0.031, z, axis=1)

simplify dequantize_first "Dequantize before what only moves or picks elements."
  for     Op in [Flatten, Gather, MaxPool, Reshape, Slice, Squeeze, Transpose, Unsqueeze]
  match   DequantizeLinear(Op(x, *others, **rest), scale, zero?, axis=_)
  when    size(scale) == 1
  rewrite Op(DequantizeLinear(x, scale, zero), *others, **rest)
  example (x: u8[n, 1, 4]) =>
    DequantizeLinear(Flatten(x), 0.1), DequantizeLinear(Gather(x, [0]), 0.1),
    DequantizeLinear(MaxPool(x, kernel_shape=[2]), 0.1), DequantizeLinear(Transpose(x), 0.1)

simplify float_dynamic "Dynamic quantization, with its rescaling, is a float MatMul or Conv."
  for     Op, Plain, axis in [[MatMulInteger, MatMul, -1], [ConvInteger, Conv, 0]]
  match   Mul{Cast(Op((q, step, offset) @ DynamicQuantizeLinear(x), w, offset, w_zero?, **rest), to=f32),
              Mul{step, w_scale: const}}
  when    size(w_scale) == 1 or (axis == -1 and rank(w_scale) == 1)
  rewrite Plain(x, DequantizeLinear(w, w_scale, w_zero, axis=axis), **rest)
  example (x: f32[2, 2, 2], w: const u8[2, 2, 2]) =>
    Mul(Cast(Op(DynamicQuantizeLinear(x), w, DynamicQuantizeLinear(x)[2]), to=f32), Mul(DynamicQuantizeLinear(x)[1], 0.5))
    gives Plain(x, DequantizeLinear(w, 0.5))

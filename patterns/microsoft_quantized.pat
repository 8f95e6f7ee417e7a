# onnxruntime's own quantized operators.

define dequantize(x, scale, zero) gives Mul(centered_floats(x, zero), scale)
define quantize(x, scale, zero, T) gives quantized(divided_near_ties(x, scale, bits(T)), zero, T)

operator com.microsoft.QLinearAdd(a, a_scale, a_zero?, b, b_scale, b_zero?, scale, zero?)
operator com.microsoft.QLinearMul(a, a_scale, a_zero?, b, b_scale, b_zero?, scale, zero?)
define sum_in_steps(a, a_ratio, a_zero, b, b_ratio, b_zero, zero)
  let     offset = Sub(as_floats(zero), Add(Mul(a_ratio, as_floats(a_zero)), Mul(b_ratio, as_floats(b_zero))))
  gives   Add(Mul(as_floats(a), a_ratio), Add(Mul(as_floats(b), b_ratio), offset))

legalize ms_quantized_arithmetic "Compute in the result's steps. These add the zero point before they round."
  for     Op, adds in [[com.microsoft.QLinearAdd, true], [com.microsoft.QLinearMul, false]]
  match   Op(a: T, a_scale, a_zero?, b, b_scale, b_zero?, scale, zero?)
  let     steps = sum_in_steps(a, divided(a_scale, scale), a_zero, b, divided(b_scale, scale), b_zero, zero) if adds
                  else Add(Mul(Mul(centered_floats(a, a_zero), centered_floats(b, b_zero)),
                               divided(Mul(a_scale, b_scale), scale)), as_floats(zero))
  rewrite quantized(steps, none, T)
  example (a: u8[n, 4], b: u8[4], z: const u8[]) => Op(a, 0.05, z, b, 0.031, z, 0.0731, z)

operator com.microsoft.QLinearSigmoid(x, x_scale, x_zero?, scale, zero?, channels_last=0)
operator com.microsoft.QLinearLeakyRelu(x, x_scale, x_zero?, scale, zero?, channels_last=0, alpha=0.01)
operator com.microsoft.QLinearAveragePool(x, x_scale, x_zero?, scale, zero?, channels_last=0,
  auto_pad="NOTSET", ceil_mode=0, count_include_pad=0, kernel_shape=none, pads=none, strides=none)
legalize ms_quantized_unary "Dequantize, compute and quantize. A pool adds the zero point before it rounds."
  for     Op, Plain in [[com.microsoft.QLinearSigmoid, Sigmoid], [com.microsoft.QLinearLeakyRelu, LeakyRelu],
                        [com.microsoft.QLinearAveragePool, AveragePool]]
  match   Op(x: T, x_scale, x_zero?, scale, zero?, channels_last=0, **rest)
  let     y = Plain(dequantize(x, x_scale, x_zero), **rest)
  rewrite quantized(Add(divided(y, scale), as_floats(zero)), none, T) if Plain == "AveragePool"
          else quantize(y, scale, zero, T)
  example (x: u8[n, 2, 4], z: const u8[]) =>
    com.microsoft.QLinearSigmoid(x, 0.05, z, 0.01, z), com.microsoft.QLinearLeakyRelu(x, 0.05, z, 0.07, z, alpha=0.3),
    com.microsoft.QLinearAveragePool(x, 0.05, z, 0.0731, z, kernel_shape=[2])
  reject  (x: u8[n, 4, 2]) => com.microsoft.QLinearAveragePool(x, 0.1, none, 0.1, kernel_shape=[2], channels_last=1)

operator com.microsoft.QLinearSoftmax(x, x_scale, x_zero?, scale, zero?, axis=-1, opset=13)
legalize ms_quantized_softmax "Dequantize, Softmax and quantize. Before opset 13, the axes from `axis` on are one."
  match   com.microsoft.QLinearSoftmax(x: T, x_scale, x_zero?, scale, zero?, axis=axis, opset=opset)
  let     real = dequantize(x, x_scale, x_zero)
  let     y    = Softmax(real, axis=axis) if opset >= 13 else Softmax(Flatten(real, axis=axis))
  rewrite quantized(Mul(reshaped(y, shape(x)), Floor(divided(tensor(1, f32), scale))), zero, T)
  example for opset in [11, 13] (x: u8[2, 3, 4], z: const u8[]) =>
    com.microsoft.QLinearSoftmax(x, 0.05, z, 1 / 256, z, axis=1, opset=opset)

operator com.microsoft.QLinearGlobalAveragePool(x, x_scale, x_zero, scale, zero, channels_last=0)
legalize ms_quantized_global_pool "Add up the integers, and requantize the sums."
  match   com.microsoft.QLinearGlobalAveragePool(x: T, x_scale, x_zero, scale, zero, channels_last=last)
  let     axes  = range(1, rank(x) - 1) if last != 0 else range(2, rank(x))
  let     sums  = full_precision(ReduceSum(centered_floats(x, x_zero), axes))
  let     ratio = divided(x_scale, Mul(scale, product(take(shape(x), axes))))
  rewrite quantized(Mul(sums, ratio), zero, T)
  example for last in [0, 1] (x: u8[n, 2, 3, m], z: const u8[]) =>
    com.microsoft.QLinearGlobalAveragePool(x, 0.05, z, 0.0731, z, channels_last=last)

operator com.microsoft.QLinearConcat(scale, zero, *parts, axis=0)
legalize ms_quantized_concat "Dequantize, Concat and quantize."
  match   com.microsoft.QLinearConcat(scale, zero: T, *parts, axis=axis)
  rewrite quantize(Concat(*[dequantize(x, s, z) for x, s, z in chunks(parts, 3)], axis=axis), scale, zero, T)
  example (a: u8[n, 2], b: u8[n, 3], z: const u8[]) =>
    com.microsoft.QLinearConcat(0.0731, z, a, 0.05, z, b, 0.031, z, axis=1)

legalize ms_quantized_where "Dequantize, Where and quantize."
  match   com.microsoft.QLinearWhere(condition, a, a_scale, a_zero, b, b_scale, b_zero, scale, zero: T)
  rewrite quantize(Where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero, T)
  example (c: bool[n, 4], a: u8[n, 4], b: u8[n, 4], z: const u8[]) =>
    com.microsoft.QLinearWhere(c, a, 0.05, z, b, 0.031, z, 0.0731, z)

legalize ms_quantized_matmul "Multiply as integers, scale, and add the bias."
  match   com.microsoft.MatMulIntegerToFloat(given, b, given_scale, b_scale: T, given_zero?, b_zero?, bias?)
        | com.microsoft.DynamicQuantizeMatMul(real, b, b_scale: T, b_zero?, bias?)
  let     a, a_scale, a_zero = results(DynamicQuantizeLinear(real)) if present(real)
                               else [given, given_scale, given_zero]
  let     sums = Cast(MatMulInteger(a, b, a_zero, b_zero), to=f32)
  let     y    = tensor(Mul(sums, Mul(tensor(a_scale, f32), tensor(b_scale, f32))), T)
  rewrite Add(y, bias) if present(bias) else y
  example (a: u8[n, 4], x: f32[n, 4], b: const u8[4, 3], z: const u8[], c: f32[3]) =>
    com.microsoft.MatMulIntegerToFloat(a, b, 0.1, 0.03, z), com.microsoft.DynamicQuantizeMatMul(x, b, 0.03, z, c)

legalize ms_quantized_embedding "Dequantize the tables, the scale and the bias, for an EmbedLayerNormalization."
  match   com.microsoft.QEmbedLayerNormalization(
            ids, segments?, words, places, kinds?, gamma, beta, mask?, *parameters, epsilon=eps)
  let     weights   = zip([words, places, kinds, gamma, beta], parameters[:5], parameters[5:])
  let     real      = [dequantize(x, scale, zero) if present(x) else none for x, scale, zero in weights]
  let     y, counts = com.microsoft.EmbedLayerNormalization(ids, segments, *real, mask, epsilon=eps)
  rewrite y, counts
  example (ids: i32[n, 3] in 0..4, w: const u8[5, 8], g: const u8[8], z: const u8[]) =>
    results(com.microsoft.QEmbedLayerNormalization(ids, ids, w, w, w, g, g, none, *[0.05] * 5, *[z] * 5)[1])[0]

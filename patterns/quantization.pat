# Quantized operators, computed exactly in floats and integers. Symmetric int8 Q/DQ is left for TensorRT's kernels.

# A scale or zero point as f32, shaped to broadcast against x.
define spread(parameter, x, axis, block)
  let     floats = as_floats(parameter)
  gives   Gather(floats, Div(positions(shape(x)[axis], 0, 1), block), axis=axis) if block != 0
          else reshaped(floats, []) if proved(size(floats) == 1) else per_axis(floats, axis, rank(x))

# onnxruntime makes NaN the lowest step, and a model may count on Q/DQ to get rid of it.
define without_nan(steps) gives Where(Greater(full_precision(steps), -2.0**32), steps, -2.0**32)

pattern quantize(x, scale, zero, axis, block, precision, saturates) = QuantizeLinear(
  x, scale, zero?, axis=axis, block_size=block, precision=precision, saturate=saturates, output_dtype=_)

define quantize_as(T, x, scale, zero, axis, block, precision, saturates)
  when    precision in [0, 1] else "it asks for a division in another precision than float32"  # unset, or FLOAT
  let     real   = tensor(x, f32)
  let     step   = spread(scale, x, axis, block)
  let     offset = spread(zero, x, axis, block) if present(zero) else none
  gives   quantized(without_nan(divided_near_ties(real, step, bits(T))), offset, T) if is_integer(T)
          else Cast(Add(divided(real, step), offset) if present(zero) else divided(real, step),
                    to=T, saturate=saturates)

legalize quantize_in_floats "Divide, round and clip."
  match   y @ quantize(x, scale, zero, axis, block, precision, saturates)
  rewrite quantize_as(dtype(y), x, scale, zero, axis, block, precision, saturates)
  example for T in [u8, i16] (x: f32[n, 3] in -9..9, s: f32[3] in 0.01..0.1, z: T[3]) => QuantizeLinear(x, s, z)
  example (x: f32[n, 4], s: f32[n, 2] in 0.01..0.1, z: i8[n, 2]) => QuantizeLinear(x, s, z, block_size=2)

legalize read_quantized "TensorRT can only dequantize its int8, so a Cast gets the integers computed in floats."
  match   Cast(y @ quantize(x, scale, zero, axis, block, precision, saturates), to=T, **rest)
  rewrite Cast(quantize_as(dtype(y), x, scale, zero, axis, block, precision, saturates), to=T, **rest)
  example (x: f32[n, 3]) => Cast(QuantizeLinear(x, 0.01, tensor(0, i8)), to=i32)

legalize dequantize_in_floats "Subtract the zero point and multiply."
  match   y @ DequantizeLinear(x, scale, zero?, axis=axis, block_size=block, output_dtype=_)
  let     offset  = spread(zero, x, axis, block) if present(zero) else none
  # The fast tactics of a Conv need its weights as they are, so only other weights are stored compactly.
  let     compact = all([not (op in ["Conv", "ConvTranspose"]) for op in consumers(y)])
  rewrite tensor(Mul(centered_floats(x, offset, compact), spread(scale, x, axis, block)), dtype(y))
  example (x: u8[n, 3], s: f32[3], z: u8[3]) => DequantizeLinear(x, s, z), DequantizeLinear(x, 0.1)

legalize dynamic_quantize "Spread the range of the data, widened to include 0, over 256 steps."
  match   DynamicQuantizeLinear(x)
  let     lo    = Min(ReduceMin(x, keepdims=0), 0)
  let     hi    = Max(ReduceMax(x, keepdims=0), 0)
  let     scale = Where(Equal(hi, lo), 1, divided(full_precision(Sub(hi, lo)), tensor(255, f32)))
  let     zero  = quantized(divided_near_ties(Neg(lo), scale, 8), none, u8)
  rewrite quantized(divided_near_ties(x, scale, 8), zero, u8), scale, zero
  example (x: f32[n, 9]) => DynamicQuantizeLinear(x), DynamicQuantizeLinear(x)[1], DynamicQuantizeLinear(x)[2]

legalize matmul_integer "Subtract the zero points and multiply as int32."
  match   MatMulInteger(a, b, a_zero?, b_zero?)
  rewrite MatMul(centered(a, per_axis(a_zero, 0, 2) if present(a_zero) else none), centered(b, b_zero))
  example (a: u8[n, 4], b: u8[4, 3], y: u8[], z: u8[3]) => MatMulInteger(a, b, y, z), MatMulInteger(a, b)

legalize quantized_matmul "Multiply as integers, and requantize the sums."
  match   QLinearMatMul(a, a_scale, a_zero, b, b_scale, b_zero, scale, zero: T)
  let     sums  = Cast(MatMulInteger(a, b, a_zero, b_zero), to=f32)
  let     ratio = divided(Mul(per_axis(tensor(a_scale, f32), 0, 2), tensor(b_scale, f32)), tensor(scale, f32))
  rewrite quantized(Mul(sums, ratio), zero, T)
  example (a: u8[n, 4], b: u8[4, 3], z: const u8[]) => QLinearMatMul(a, 0.1, z, b, 0.03, z, 0.7, z)

legalize quantized_conv "Convolve as integers, and requantize the sums."
  match   QLinearConv(x, x_scale, x_zero, w, w_scale, w_zero, scale, zero: T, bias?, **rest)
  let     sums   = ConvInteger(x, w, x_zero, w_zero, **rest)
  let     biased = Add(sums, per_axis(bias, 1, rank(w))) if present(bias) else sums
  let     ratio  = per_axis(divided(Mul(x_scale, w_scale), scale), 1, rank(w))
  rewrite quantized(Mul(Cast(biased, to=f32), ratio), zero, T)
  example (x: u8[n, 2, 5], w: const u8[2, 2, 3], z: const u8[], b: const i32[2]) =>
    QLinearConv(x, 0.1, z, w, [0.03, 0.02], z, 0.7, z, b, pads=[1, 0])

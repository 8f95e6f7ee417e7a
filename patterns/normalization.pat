# Normalization layers.

define variance(gap, axes, keep) gives ReduceMean(Pow(gap, 2), axes, keepdims=keep)
define per_channel(x, scale, bias) gives Add(Mul(x, along(scale, 1, rank(x))), along(bias, 1, rank(x)))

# The tensor with a mean of 0 and a variance of 1, then the mean and deviation that it had, in f32.
define standardized(x, axes, eps)
  let   wide = Cast(x, to=f32)
  let   mean = ReduceMean(wide, axes)
  let   gap  = Sub(wide, mean)
  let   std  = Sqrt(Add(variance(gap, axes, 1), eps))
  gives [Cast(Div(gap, std), to=dtype(x)), mean, std]

legalize layer_norm "Decompose LayerNormalization, keeping the statistics in f32."
  match   LayerNormalization(x: T, scale, bias? = 0, axis=axis, epsilon=eps)
  let     unit, mean, std = standardized(x, range(wrap(axis, rank(x)), rank(x)), eps)
  rewrite Add(Mul(unit, scale), bias), mean, Reciprocal(std)
  example for T in [f32, f16] (x: T[n, 4, 8], s: T[4, 8]) => LayerNormalization(x, s, axis=1)
  example (x: f32[n, 8], s: f32[8], b: f32[8]) => LayerNormalization(x, s, b)[2]

legalize instance_norm "Decompose InstanceNormalization, keeping the statistics in f32."
  match   InstanceNormalization(x: T[_, _, _, ...], scale, bias, epsilon=eps)
  rewrite per_channel(standardized(x, range(2, rank(x)), eps)[0], scale, bias)
  example for T in [f32, f16] (x: T[n, 3, 9], s: T[3], b: T[3]) => InstanceNormalization(x, s, b)
  example (x: f32[n, 3, 4, m], s: f32[3], b: f32[3]) => InstanceNormalization(x, s, b, epsilon=0.1)

legalize group_norm "Decompose GroupNormalization, keeping the statistics in f32."
  match   GroupNormalization(x: T[n, channels, *rest], scale, bias, num_groups=groups, epsilon=eps, stash_type=_)
  let     grouped = reshaped(x, [n, groups, channels // groups * product(rest)])
  rewrite per_channel(reshaped(standardized(grouped, [2], eps)[0], shape(x)), scale, bias)
  example (x: f32[n, 6, m, 3], s: f32[6], b: f32[6]) => GroupNormalization(x, s, b, num_groups=2)

legalize batch_norm_training "Normalize by the batch's own statistics, and move the running ones towards them."
  match   BatchNormalization(x: T, scale, bias, old_mean: U, old_var, epsilon=eps, momentum=keep, training_mode=1)
  let     axes = without(range(rank(x)), [1])
  let     wide = Cast(x, to=f32)
  let     mean = ReduceMean(wide, axes, keepdims=0)
  let     gap  = Sub(wide, along(mean, 1, rank(x)))
  let     var  = variance(gap, axes, 0)
  let     gain = Div(Cast(scale, to=f32), Sqrt(Add(var, eps)))
  rewrite Cast(per_channel(gap, gain, Cast(bias, to=f32)), to=T),
          Add(Mul(old_mean, keep), Cast(Mul(mean, 1 - keep), to=U)),
          Add(Mul(old_var, keep), Cast(Mul(var, 1 - keep), to=U))
  example (x: f32[n, 3, 5], s: f32[3], b: f32[3], m: f32[3], v: f32[3] in 1..2)
          => BatchNormalization(x, s, b, m, v, training_mode=1)[2]

legalize batch_norm_mixed "Compute a BatchNormalization of mixed types in f32."
  match   BatchNormalization(x: T, *parameters, epsilon=eps, momentum=_)
  when    not all([dtype(each) == T for each in parameters])
  let     wide = [Cast(each, to=f32) for each in [x, *parameters]]
  rewrite Cast(full_precision(BatchNormalization(*wide, epsilon=eps)), to=T)
  example (x: f16[n, 3, 5], s: f32[3], b: f32[3], m: f32[3], v: f32[3] in 1..2) => BatchNormalization(x, s, b, m, v)

legalize lrn "Average the squares over neighbouring channels with a pool."
  match   LRN(x: T[n, channels, *rest], alpha=alpha, beta=beta, bias=bias, size=size)
  let     squares = reshaped(Pow(x, 2), [n, 1, channels, product(rest)])
  let     means   = AveragePool(padded(squares, 2, (size - 1) // 2, size // 2), kernel_shape=[size, 1])
  rewrite Div(x, Pow(Add(Mul(reshaped(means, shape(x)), alpha), bias), beta))
  example (x: f32[n, 20, m, 3]) => LRN(x, size=17, alpha=0.5)

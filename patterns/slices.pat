# Slices and single elements. Those that need a loop over operands are in passes/shapes/slices.py.

simplify nearer_slice_end "TensorRT adds the axis's length to a negative end, and the sum must not overflow."
  match   Slice(x, starts, ends: const T, axes?, steps?)
  when    lower(ends) < -10**9
  rewrite Slice(x, starts, Max(ends, -10**9), axes, steps)
  example (x: f32[n, 4]) => Slice(x, [-1], [-END], [0], [-1])
  reject  (x: f32[n, 4]) => Slice(x, [-1], [-3], [0], [-1])

simplify last_running_sum "The last of the running sums is the sum, which needs no loop."
  match   Gather(once CumSum(x, along: const), last: const, axis=axis)
  when    rank(last) <= 1 and value(last) == -1 and wrap(value(along), rank(x)) == wrap(axis, rank(x))
  rewrite ReduceSum(x, [axis], keepdims=rank(last))
  example (x: i64[n, t] in 0..9) => Gather(CumSum(x, -1), -1, axis=1)
  example (x: f32[n, t]) => Gather(CumSum(x, 0), [-1])
  reject  (x: f32[n, t]) => Gather(CumSum(x, 0), -1, axis=1)
  reject  (x: f32[n, t]) => Gather(CumSum(x, 0, exclusive=1), -1)

simplify only_element "Taking the one element along an axis removes the axis."
  match   y @ Gather(x, index: const, axis=axis)
  when    rank(index) == 0 and shape(x)[axis] == 1 and value(index) in [0, -1] and not from_shapes(y)
  rewrite Squeeze(x, [axis])
  example (x: f32[n, 1]) => Gather(x, 0, axis=1)
  reject  (x: f32[n, 2]) => Gather(x, 0, axis=1)

simplify transposed_padded_constant "A constant that is padded at run time can be transposed beforehand."
  match   Transpose(once Pad(w: const, amounts, fill?, mode=mode), perm=perm)
  let     all = values(amounts)
  rewrite Pad(Transpose(w, perm=perm), take(all[:rank(w)], perm) + take(all[rank(w):], perm), fill, mode=mode)
  example (x: f32[n], w: const f32[2, 3]) => Transpose(Pad(w, [n, 0, 1, 2]), perm=[1, 0])

simplify unsqueezed_padded_constant "A constant that is padded at run time can get its leading axis beforehand."
  match   Unsqueeze(once Pad(w: const, amounts, fill?, mode=mode), [0])
  let     all = values(amounts)
  rewrite Pad(Unsqueeze(w, [0]), [0] + all[:rank(w)] + [0] + all[rank(w):], fill, mode=mode)
  example (x: f32[n], w: const f32[2, 3]) => Unsqueeze(Pad(w, [n, 0, 1, 2]), [0])

# Slices and single elements. Those that need a loop over operands are in passes/slices.py.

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

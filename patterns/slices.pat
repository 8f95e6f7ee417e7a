# Slices and single elements. Merging several Slices is in passes/shapes/slices.py.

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

define identical(a, b) gives constant(a - b) and a == b

simplify idle_slice_axes "A Slice need not name the axes that it keeps whole."
  match   y @ Slice(x, starts: _[n], ends, axes? = range(n), steps? = [1] * n)
  when    n > 1
  let     cuts = zip(values(starts), values(ends), wrap(values(axes), rank(x)), values(steps))
  let     kept = [[start, end, axis, step] for start, end, axis, step in cuts
                  if not (identical(step, 1) and identical(shape(x)[axis], shape(y)[axis]))]
  when    0 < len(kept) and len(kept) < n
  rewrite Slice(x, *zip(*kept))
  example (x: f32[n, 4]) => Slice(x, [0, 1], [END, 3])
  reject  (x: f32[n, 4]) => Slice(x, [-1, 1], [-END, 3], [0, 1], [-1, 1])

simplify slice_of_concat "A Slice along a Concat's axis needs only the operands that it reaches."
  match   y @ Slice(joined @ Concat(*parts, axis=along), *_)
  let     axis, start, end = slice_range(y)
  let     lengths = [shape(part)[axis] for part in parts]
  when    wrap(along, rank(y)) == axis and constant(lengths)
  let     spans = [[parts[i], max(start - sum(lengths[:i]), 0), min(end - sum(lengths[:i]), lengths[i])]
                   for i in range(len(parts))]
  let     kept = [x if hi - lo == shape(x)[axis] else sliced(x, axis, lo, hi) for x, lo, hi in spans if lo < hi]
  when    len(kept) == 1 or (len(kept) > 1 and len(consumers(joined)) == 1) else "the Concat would be computed twice"
  rewrite Concat(*kept, axis=axis)
  example (a: f32[n, 2], b: f32[n, 3]) => sliced(Concat(a, b, a, axis=1), 1, 1, -2)
  example (a: f32[n, 2], b: f32[n, 3]) => sliced(Concat(a, b, axis=1), 1, 2, 4), Concat(a, b, axis=1)
  reject  (a: f32[n, 2], b: f32[n, 3]) => sliced(Concat(a, b, axis=1), 1, 1, 4), Concat(a, b, axis=1)

simplify slice_of_pad "A Slice that removes only padding is a smaller Pad."
  match   y @ Slice(once Pad(x, amounts, fill?), *_)
  let     axis, start, end = slice_range(y)
  let     pads = values(amounts)
  let     before, after = [pads[axis] - start, end - pads[axis] - shape(x)[axis]]
  when    constant([after, *pads]) and min(before, after, *pads) >= 0
  rewrite Pad(x, put(pads, [axis, rank(x) + axis], [before, after]), fill)
  example (x: f32[n, 3]) => sliced(Pad(x, [1, 2, 0, 2], 7), 1, 1, 5)
  reject  (x: f32[n, 3]) => sliced(Pad(x, [1, 2, 0, 2]), 1, 3, 6)

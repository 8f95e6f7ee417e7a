# Reshapes, transposes, slices and joins.

simplify same_shape "A reshape or expansion to the shape that a tensor has does nothing."
  for     Op in [Reshape, Expand]
  match   y @ Op(x, _, **rest)
  when    shape(y) == shape(x)
  rewrite x
  example (x: f32[n, 4]) => Op(x, Shape(x))
  reject  (x: f32[n, 1], y: f32[1, m]) => Op(x, Shape(y))

simplify same_extent "A Tile or Pad that adds nothing does nothing."
  for     Op, amount in [[Tile, 1], [Pad, 0]]
  match   Op(x, amounts, *more, **rest)
  when    lower(amounts) == amount and magnitude(amounts) == amount
  rewrite x
  example (x: f32[n, 4]) => Op(x, [1, 1] if amount == 1 else [0, 0, 0, 0])
  reject  (x: f32[n, 4]) => Op(x, [1, 2] if amount == 1 else [0, 1, 0, -1])

simplify whole_slice "A Slice that keeps every element in order does nothing."
  match   y @ Slice(x, _, _, _, steps? = 1)
  when    shape(y) == shape(x) and lower(steps) >= 1
  rewrite x
  example (x: f32[n, 4]) => Slice(x, [0], [END], [1])
  reject  (x: f32[n, 4]) => Slice(x, [-1], [-END], [1], [-1])

simplify single_concat "A Concat of one tensor is that tensor."
  match   Concat(x, axis=_)
  rewrite x
  example (x: f32[n]) => Concat(x, axis=0)

simplify single_split "A Split into one part is its operand."
  match   y @ Split(x, sizes: const, axis=_)
  when    size(sizes) == 1
  rewrite x
  example (x: f32[n, 1]) => Split(x, [1], axis=1)[0]

simplify empty_in_concat "An operand with no elements adds nothing to a Concat."
  match   Concat(*parts, axis=axis)
  let     kept = [x for x in parts if not proved(shape(x)[axis] == 0)]
  when    len(kept) < len(parts) and len(parts) > 1
  rewrite Concat(*(kept if len(kept) > 0 else parts[-1:]), axis=axis)
  example (a: f32[n, 2], b: f32[n, 0]) => Concat(a, b, a, axis=1)

simplify nested_concat "A Concat feeding a Concat on the same axis is one Concat."
  match   y @ Concat(*head, once Concat(*inner, axis=i), *tail, axis=j)
  when    wrap(i, rank(y)) == wrap(j, rank(y))
  rewrite Concat(*head, *inner, *tail, axis=j)
  example (a: f32[n, 2], b: f32[n, 3]) => Concat(a, Concat(b, a, axis=-1), b, axis=1)
  reject  (a: f32[2, 2], b: f32[2, 4]) => Concat(b, Concat(a, a, axis=1), axis=0)

simplify explicit_transpose "A Transpose with no permutation reverses the axes."
  match   Transpose(x, perm=none)
  rewrite Transpose(x, perm=reversed(range(rank(x)))) if rank(x) > 1 else x
  example (x: f32[n, 2, 3]) => Transpose(x)

simplify same_order "A Transpose that moves no axis does nothing."
  match   Transpose(x, perm=perm)
  when    perm == range(len(perm))
  rewrite x
  example (x: f32[n, 2]) => Transpose(x, perm=[0, 1])

simplify double_transpose "Two Transposes are one."
  match   Transpose(Transpose(x, perm=first), perm=second)
  rewrite Transpose(x, perm=take(first, second))
  example (x: f32[n, 2, 3]) => Transpose(Transpose(x, perm=[1, 2, 0]), perm=[0, 2, 1])

simplify reshape_of_reshape "Only the last of several changes of shape matters."
  for     Inner in [Reshape, Squeeze, Unsqueeze]
  match   y @ Reshape(Inner(x, _, **inner), target, **outer)
  when    not from_shapes(y)
  when    not constant(target) or constant(constant_target(shape(x), shape(y)))
  rewrite reshaped(x, shape(y))
  example (x: f32[n, 1, 6]) => Reshape(Inner(x, [-1] if Inner == "Reshape" else [1]), [-1, 3])

simplify double_unsqueeze "Two Unsqueezes are one."
  match   y @ Unsqueeze(once inner @ Unsqueeze(x, first: const), second: const)
  let     added = wrap(values(second), rank(y))
  let     moved = take(without(range(rank(y)), added), wrap(values(first), rank(inner)))
  rewrite Unsqueeze(x, sorted(added + moved))
  example (x: f32[n, 2]) => Unsqueeze(Unsqueeze(x, [1, -1]), [0, 2])

simplify undone_squeeze "Adding axes of 1 and removing them does nothing."
  for     Outer, Inner in [[Squeeze, Unsqueeze], [Unsqueeze, Squeeze]]
  match   y @ Outer(Inner(x, _), _)
  when    shape(y) == shape(x)
  rewrite x
  example (x: f32[n, 1, 2]) => Outer(Inner(x, [1]), [1])

simplify constant_reshape "A computed shape with one dynamic dimension, besides those that stay put, can be a constant."
  match   y @ Reshape(x, target, allowzero=zero)
  when    not constant(target) or zero == 1
  let     plain = constant_target(shape(x), shape(y))
  rewrite Reshape(x, plain)
  example (x: f32[n, m, 6]) => Reshape(x, [n, m, 2, 3], allowzero=1)
  example (x: f32[n, m, 6]) => Reshape(x, [n * m, 6])
  reject  (x: f32[n, m, 6]) => Reshape(x, [m, n, 6])

legalize reshape_allowing_zero "Where no size can be 0, allowzero means nothing."
  match   y @ Reshape(x, target, allowzero=1)
  when    min(shape(y)) >= 1
  rewrite Reshape(x, target)
  example (x: f32[n, m, 6]) => Reshape(x, [m, n, 6], allowzero=1)

legalize partial_shape "Slice the whole shape."
  match   Shape(x, start=start, end=end)
  when    start != 0 or present(end)
  rewrite Gather(Shape(x), range(rank(x))[start:end])
  example (x: f32[n, m, 6]) => Shape(x, start=-2)
  example (x: f32[n, m, 6]) => Shape(x, end=-1)

legalize squeeze_all "Name the axes that a Squeeze removes."
  match   y @ Squeeze(x)
  rewrite reshaped(x, shape(y))
  example (x: f32[1, 4, 1]) => Squeeze(x)
  reject  (x: f32[n, 4, 1]) => Squeeze(x)

simplify reverse_whole_sequences "Reversing every sequence at its full length is a backward Slice."
  match   ReverseSequence(x, lengths, batch_axis=_, time_axis=time)
  when    filled_with(lengths) == shape(x)[time]
  rewrite mirrored(x, time)
  example (x: f32[t, n, 2]) => ReverseSequence(x, Expand([t], [n]))
  reject  (x: f32[4, n, 2]) => ReverseSequence(x, Expand([3], [n]))

legalize reverse_sequences "Gather each step from its mirror image within the sequence."
  match   ReverseSequence(x, lengths, batch_axis=batch, time_axis=time)
  let     steps  = positions(shape(x)[time], time, rank(x))
  let     ends   = along(lengths, batch, rank(x))
  let     source = Where(Less(steps, ends), Sub(Sub(ends, 1), steps), steps)
  rewrite GatherElements(x, Expand(source, Shape(x)), axis=time)
  example (x: f32[5, n, 2], lengths: i64[n] in 1..5) => ReverseSequence(x, lengths)
  example (x: f32[n, 5], lengths: i64[n] in 1..5) => ReverseSequence(x, lengths, batch_axis=0, time_axis=1)

# TensorRT's tensors have 8 axes at most. The rules that merge runs of axes are in passes/shapes/reduce_rank.py.

legalize reshape_past_high_rank "Reshape directly from the tensor before the one of too high a rank."
  for     Op in [Reshape, Squeeze, Unsqueeze, Flatten]
  match   y @ Op(x @ Reshape(source, _, **_) | _, *_, **_)
  when    (rank(x) > 8 or rank(y) > 8) and (present(source) or Op != "Reshape")
  rewrite reshaped(default(source, x), shape(y))
  example (x: f32[n, 6]) => Flatten(Reshape(x, [n, 2, 3] + [1] * 6))
  example (x: f32[n, 6]) => Unsqueeze(x, range(7))
  example (x: f32[n, 6]) => Reshape(Reshape(x, [-1] + [1] * 8), [-1])

legalize shape_of_high_rank "Compute the dimensions without the tensor."
  match   y @ Shape(x, **_)
  when    rank(x) > 8
  rewrite values(y)
  example (x: f32[n, 3]) => Shape(Unsqueeze(x, range(7)), start=6)

legalize accumulate_at_rank_three "Merge the axes before a CumSum's axis, and those after it."
  match   CumSum(x: _[*sizes], along: const, **rest)
  when    rank(x) > 8
  let     axis = wrap(value(along), rank(x))
  let     merged = reshaped(x, [product(sizes[:axis]), sizes[axis], product(sizes[axis + 1:])])
  rewrite reshaped(CumSum(merged, 1, **rest), sizes)
  example (x: f32[n, 2, 1, 1, 3, 1, 1, 2, 2]) => CumSum(x, -5, reverse=1)

define one_batch_axis(x, batch)
  let     own, matrix = [product(shape(x)[:-2]), shape(x)[-2:]]
  gives   reshaped(x, matrix) if constant(own) and own == 1
          else reshaped(Expand(x, batch + matrix), [product(batch)] + matrix)

legalize multiply_at_rank_three "Merge the batch axes of a MatMul, once each operand has all of them or none."
  match   y @ MatMul(a: _[..., _, _], b: _[..., _, _])
  when    rank(y) > 8
  rewrite reshaped(MatMul(one_batch_axis(a, shape(y)[:-2]), one_batch_axis(b, shape(y)[:-2])), shape(y))
  example (a: f32[n, 2, 1, 1, 1, 1, 1, 2, 3], b: f32[4, 3, 2], w: f32[3, 5]) => MatMul(a, b), MatMul(a, w)

legalize select_in_a_vector "Select among the elements of a small integer tensor as a vector."
  match   y @ Where(condition, a: i32|i64, b)
  when    rank(y) > 1 and product(shape(y)) <= 64
  let     flat = Where(*[Reshape(Expand(each, shape(y)), [-1]) for each in [condition, a, b]])
  when    legal(flat) else "the Where is illegal for another reason too"
  rewrite reshaped(flat, shape(y))
  example (c: bool[1, 3], a: i64[], b: i64[2, 1]) => Where(c, a, b)

# Float arithmetic on sizes, in the form that passes/shapes/float_size_bounds.py can bound.

define is_computed_size(x) gives rank(x) <= 1 and constant(size(x)) and from_shapes(x) and not constant(x)

simplify reciprocal_of_a_size "Older releases take Div in a shape computation, and not Reciprocal."
  match   Reciprocal(x: f32)
  when    is_computed_size(x)
  rewrite Div(1.0, x)
  example (x: f32[h, w]) => Reciprocal(Cast(Shape(x), to=f32))
  reject  (x: f32[2]) => Reciprocal(x)

simplify extreme_of_one_size "The maximum of one size is that size, as when a batch of one image is padded."
  for     Op in [ReduceMax, ReduceMin]
  match   y @ Op(x: f32, *_, **_)
  when    is_computed_size(x) and size(x) == 1
  rewrite reshaped(x, shape(y))
  example (x: f32[n]) => Op(Cast(Shape(x), to=f32), keepdims=0)
  reject  (x: f32[h, w]) => Op(Cast(Shape(x), to=f32))

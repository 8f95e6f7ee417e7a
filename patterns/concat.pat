# Concat along a dynamic dimension, which TensorRT 8 refuses or gets wrong where it fuses layers.

legalize join_bools "Concatenate bools as integers."
  match   Concat(first: bool, *others, axis=axis)
  rewrite Cast(Concat(*[Cast(x, to=i32) for x in [first, *others]], axis=axis), to=bool)
  example (a: bool[n, 2], b: bool[m, 2]) => Concat(a, b, a, axis=0)
  reject  (a: f32[n, 2]) => Concat(a, a, axis=0)

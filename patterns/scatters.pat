# Scatters that become other scatters.

legalize scatter_into_longer_axis "Lengthen the data to the number of updates, and cut it back afterwards."
  match   ScatterElements(data, indices, updates, axis=axis)
  let     length, count = [shape(data)[axis], shape(indices)[axis]]
  when    not proved(count <= length)
  let     longer = padded(data, axis, 0, max(count, length) - length)
  rewrite sliced(ScatterElements(longer, from_front(indices, length), updates, axis=axis), axis, 0, length)
  example (x: f32[n, 2], i: i64[n, 5] in -2..1, u: f32[n, 5]) => ScatterElements(x, i, u, axis=1)
  example (x: f32[2], i: i64[m] in -2..1, u: f32[m]) => ScatterElements(x, i, u)

legalize scatter_mean "A mean is a sum divided by a count, rounded down for integers."
  for     Op in [ScatterElements, ScatterND]
  match   Op(data: T, indices, updates, reduction="mean", **rest)
  let     Wide  = f32 if T in float else i64
  let     total = Op(Cast(data, to=Wide), indices, Cast(updates, to=Wide), reduction="add", **rest)
  let     one   = tensor(1, Wide)
  let     count = Op(Expand(one, shape(data)), indices, Expand(one, shape(updates)), reduction="add", **rest)
  rewrite Cast(Div(total if T in float else Sub(total, Mod(total, count)), count), to=T)
  example (x: f32[1, 1], u: f32[2, 1]) => Op(x, [[0], [0]], u, reduction="mean") gives Div(Add(x, ReduceSum(u)), 3)

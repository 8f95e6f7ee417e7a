# Operators that follow from comparing or counting positions.

legalize trilu "Keep the elements on one side of a diagonal."
  match   Trilu(x: T[..., rows, columns], k? = 0, upper=keeps_upper)
  let     diagonal = Sub(positions(columns, 1, 2), positions(rows, 0, 2))
  let     dropped  = Less(diagonal, k) if keeps_upper == 1 else Greater(diagonal, k)
  rewrite And(Not(dropped), x) if T == bool else Where(dropped, 0, x)
  example (x: f32[2, 2, n, m]) => Trilu(x)
  example (x: bool[n, m], k: i64[] in -2..2) => Trilu(x, k, upper=0)

legalize eye_like "Mark one diagonal."
  match   y @ EyeLike(x: T[rows, columns], k=k, dtype=_)
  rewrite Cast(Equal(Sub(positions(columns, 1, 2), positions(rows, 0, 2)), k), to=dtype(y))
  example (x: f32[n, m]) => EyeLike(x, k=1)

legalize one_hot "Compare each index with every class, counted from either end."
  match   y @ OneHot(indices, depth, off_on, axis=axis)
  let     count   = reshaped(Cast(depth, to=i64), [])
  let     classes = along(Range(0, count, 1), axis, rank(y))
  let     index   = Unsqueeze(Cast(indices, to=i64), [axis])
  let     hot     = Or(Equal(index, classes), Equal(index, Sub(classes, count)))
  rewrite Where(hot, Gather(off_on, 1), Gather(off_on, 0))
  example (i: i64[n, 2] in -9..9, v: f32[2]) => OneHot(i, n + 2, v, axis=1)

legalize tensor_scatter "Scatter each sample's update from its own starting position."
  match   TensorScatter(cache, update, starts?, axis=axis, mode=mode)
  let     steps  = positions(shape(update)[axis], axis, rank(cache))
  let     places = Add(steps, along(starts, 0, rank(cache))) if present(starts) else steps
  let     inside = Mod(places, shape(cache)[axis]) if mode == "circular" else places
  rewrite ScatterElements(cache, Expand(inside, shape(update)), update, axis=axis)
  example (c: f32[n, 2, 6, 3], u: f32[n, 2, 2, 3], s: i64[n] in 0..4) => TensorScatter(c, u, s)
  example (c: f32[n, 6, 3], u: f32[n, 4, 3], s: i64[n] in 0..9) => TensorScatter(c, u, s, mode="circular")

legalize slice_leading_axes "Name the axes that a Slice cuts."
  match   Slice(x, starts: T[count], ends, axes?, steps?)
  when    not present(axes)
  rewrite Slice(x, starts, ends, tensor(range(count), T), steps)
  example (x: f32[n, 6, 2]) => Slice(x, [0, 1], [1, 5], none, [1, 2])

legalize scalar_pad_value "The value to pad with is a scalar."
  match   Pad(x, pads, fill: T[1], axes?, **rest)
  rewrite Pad(x, pads, Squeeze(fill, [0]), axes, **rest)
  example (x: f32[n, 2], v: f32[1]) => Pad(x, [0, 1, 0, 1], v)

legalize wide_gather_indices "Older opsets take int64 indices only."
  match   GatherND(x, indices: i32, **rest)
  rewrite GatherND(x, Cast(indices, to=i64), **rest)
  example (x: f32[4, 3], i: i32[n, 1] in 0..3) => GatherND(x, i) gives GatherND(x, Cast(i, to=i64))

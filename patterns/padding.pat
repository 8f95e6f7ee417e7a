# Pad in the form that older opsets have.

legalize pad_every_axis "Give amounts for every axis, and not just for `axes`."
  match   Pad(x, pads, fill?, axes, **rest)
  let     listed = wrap(values(axes), rank(x))
  let     picks  = put([0] * 2 * rank(x), listed + [axis + rank(x) for axis in listed], range(1, 2 * len(listed) + 1))
  rewrite Pad(x, Gather(Concat([0], pads, axis=0), picks), fill, **rest)
  example (x: f32[n, 2, 3], pads: i64[4] in 0..2) => Pad(x, pads, 1.5, [-1, 0])

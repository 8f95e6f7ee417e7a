# Resize in the forms that TensorRT's layer takes.

legalize resize_every_axis "Give a size or scale for every axis, and not just for `axes`."
  match   Resize(x, _, scales?, sizes?, axes=axes, keep_aspect_ratio_policy="stretch", **rest)
  when    present(axes)
  let     picks = put(range(rank(x)), axes, range(rank(x), rank(x) + len(axes)))
  let     full  = Gather(Concat(shape(x) if present(sizes) else [1] * rank(x), default(sizes, scales), axis=0), picks)
  let     y     = Resize(x, none, none, full, **rest) if present(sizes) else Resize(x, none, full, **rest)
  when    legal(y) else "the Resize is illegal for another reason too"
  rewrite y
  example (x: f32[n, 3, 4]) => Resize(x, none, [2, 3], axes=[2, 1]), Resize(x, none, none, [7], axes=[2])

legalize resize_as_image "Resize a tensor of lower rank as one of rank 4."
  match   Resize(x, _, scales?, sizes?, axes=none, **rest)
  when    rank(x) < 4
  let     added = range(4 - rank(x))
  let     full  = Concat([1] * len(added), default(sizes, scales), axis=0)
  let     image = Unsqueeze(x, added)
  let     y     = Resize(image, none, none, full, **rest) if present(sizes) else Resize(image, none, full, **rest)
  when    legal(y) else "the Resize is illegal for another reason too"
  rewrite Squeeze(y, added)
  example (x: f32[n, 4]) => Resize(x, none, [1, 2], mode="linear"), Resize(x, none, none, [n, 7])

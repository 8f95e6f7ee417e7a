# A Split that a target cannot express.

legalize split_into_slices "Take each part of a Split with a Slice of its own."
  match   y @ Split(x, _?, axis=axis, num_outputs=_)
  let     sizes = [shape(part)[axis] for part in results(y)]
  rewrite *[sliced(x, axis, sum(sizes[:i]), sum(sizes[:i + 1])) for i in range(len(sizes))]
  example (x: f32[n, 6]) => Split(x, [1, 2, 3], axis=1)[1], Split(x, num_outputs=2, axis=-1)[1]

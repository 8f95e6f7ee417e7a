# Layers between the real ones that an engine can do without.

simplify pad_into_conv "A convolution pads with zeros by itself."
  match   Conv(once Pad(x, amounts: const, fill? = 0), w, *bias, auto_pad="NOTSET", pads=pads, **rest)
  let     n      = rank(x)
  let     wanted = values(amounts)
  when    value(fill) == 0 and min(wanted) >= 0 and max(wanted[:2] + wanted[n:n + 2]) == 0
  when    not present(pads) or max(pads) == 0
  rewrite Conv(x, w, *bias, pads=wanted[2:n] + wanted[n + 2:], **rest)
  example (x: f32[n, 2, 5], w: const f32[3, 2, 3], b: const f32[3]) => Conv(Pad(x, [0, 0, 2, 0, 0, 0]), w, b)
  example (x: f32[n, 2, 5, 4], w: const f32[3, 2, 3, 3]) => Conv(Pad(x, [0, 0, 0, 1, 0, 0, 1, 2], 0), w, strides=[2, 2])
  reject  (x: f32[n, 2, 5], w: const f32[3, 2, 3]) => Conv(Pad(x, [0, 0, 1, 0, 0, 1], 1), w)
  reject  (x: f32[n, 2, 5], w: const f32[3, 2, 3]) => Conv(Pad(x, [0, 0, 1, 0, 0, 1], mode="edge"), w)
  reject  (x: f32[n, 2, 5], w: const f32[3, 2, 3]) => Conv(Pad(x, [0, 0, 1, 0, 0, 1]), w, auto_pad="SAME_UPPER")
  reject  (x: f32[n, 2, 5], w: const f32[3, 3, 3]) => Conv(Pad(x, [0, 1, 0, 0, 0, 0]), w)

simplify integer_offsets "Two constants added to an integer are one."
  for     Outer, Inner in [[Add, Add], [Add, Sub], [Sub, Add], [Sub, Sub]]
  match   y @ Outer(once Inner(x: i32|i64, first: const), second: const)
  when    rank(x) == rank(y) and not from_shapes(x)
  rewrite Add(x, value(first) * (1 if Inner == "Add" else -1) + value(second) * (1 if Outer == "Add" else -1))
  example (x: i64[n]) => Outer(Inner(x, 10), [3])
  reject  (x: f32[n]) => Outer(Inner(x, 1e7), 1e7)

simplify repeated_mask "Multiplying by a mask of 0 and 1 a second time does nothing."
  match   Mul{masked @ Mul{_, mask @ Cast(_: bool, to=_)}, mask}
  rewrite masked
  example (x: f32[n, 3], keep: bool[n, 1]) => Mul(Mul(x, Cast(keep, to=f32)), Cast(keep, to=f32))
  reject  (x: f32[n, 3], gain: i32[n, 1]) => Mul(Mul(x, Cast(gain, to=f32)), Cast(gain, to=f32))

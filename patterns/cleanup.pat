# Nodes that do nothing, or that one node can do.

simplify identity "An Identity is its operand."
  match   Identity(x)
  rewrite x
  example (x: f32[n]) => Relu(Identity(x))

simplify dropout "Dropout does nothing outside training."
  match   (y, mask) @ Dropout(x, _, training? = false, **rest)
  when    value(training) == 0
  rewrite x, Expand(true, Shape(x)) if used(mask) else none
  example (x: f32[n, 3]) => Dropout(x, 0.5)[0], Dropout(x, 0.5)[1]
  reject  (x: f32[n, 3]) => Dropout(x, 0.5, true)

simplify cast_like "The type to cast to is known."
  match   CastLike(x, _: T, **rest)
  rewrite Cast(x, to=T, **rest)
  example (x: f32[n], y: i32[2]) => CastLike(x, y)

simplify same_cast "A cast to the type that a tensor has does nothing."
  match   Cast(x: T, to=T, **rest)
  rewrite x
  example (x: f32[n]) => Cast(x, to=f32)
  reject  (x: f32[n]) => Cast(x, to=f16)

simplify double_cast "A cast that changes no element need not come before another."
  match   Cast(Cast(x, to=Middle), to=T)
  when    holds(Middle, x)
  when    dtype(x) in float or not Middle in float or holds(T, x)
  rewrite Cast(x, to=T)
  example (x: i32[n]) => Cast(Cast(x, to=i64), to=f32)
  example (x: f16[n]) => Cast(Cast(x, to=f32), to=f16)
  example (x: bool[n]) => Cast(Cast(x, to=i64), to=f32)
  reject  (x: f32[n]) => Cast(Cast(x, to=i32), to=f32)
  reject  (x: i64[n]) => Cast(Cast(x, to=i32), to=i64)
  reject  (x: f32[n]) => Cast(Cast(x, to=f16), to=f32)

simplify neutral_operand "Adding 0 and multiplying by 1 do nothing."
  for     Op, neutral in [[Add, 0], [Mul, 1], [And, 1], [Or, 0]]
  match   y @ Op{x, c: const}
  when    size(c) == 1 and value(c) == neutral and rank(x) == rank(y)
  rewrite x
  example (x: f32[n, 2]) => Op(Cast(x, to=bool) if Op in ["And", "Or"] else x, neutral)

simplify neutral_right_operand "Subtracting 0, dividing by 1 and raising to the power 1 do nothing."
  for     Op, neutral in [[Sub, 0], [Div, 1], [Pow, 1]]
  match   y @ Op(x, c: const)
  when    size(c) == 1 and value(c) == neutral and rank(x) == rank(y)
  rewrite x
  example (x: f32[n, 2]) => Op(x, neutral)
  reject  (x: f32[]) => Op(x, [neutral])

simplify involution "Negating twice does nothing."
  match   Neg(Neg(x))
  rewrite x
  example (x: f32[n]) => Neg(Neg(x))

simplify double_not "Inverting twice does nothing."
  match   Not(Not(x))
  rewrite x
  example (x: bool[n]) => Not(Not(x))

simplify where_not "Swap the branches, and the condition needs no Not."
  match   Where(Not(condition), a, b)
  rewrite Where(condition, b, a)
  example (c: bool[n], a: f32[n], b: f32[n]) => Where(Not(c), a, b)

simplify repeated_condition "Inside a branch of a Where, its condition is decided."
  match   y @ Where(condition, a, Where(condition, unused, b))
  when    shape(y) == shape(a) or shape(y) == shape(b) or shape(y) == shape(condition)
  rewrite Where(condition, a, b)
  example (c: bool[n], a: f32[n], b: f32[n]) => Where(c, a, Where(c, Neg(a), b))
  reject  (c: bool[1], a: f32[1], b: f32[n]) => Where(c, a, Where(c, b, Neg(a)))

simplify decided_where "A Where whose condition never varies is one of its branches."
  match   y @ Where(condition, a, b)
  when    lower(condition) == 1 or magnitude(condition) == 0
  let     chosen = a if lower(condition) == 1 else b
  when    shape(chosen) == shape(y)
  rewrite chosen
  example (a: f32[n], b: f32[n]) => Where(false, a, b)
  reject  (a: f32[1], b: f32[n]) => Where(true, a, b)

simplify single_operand "One operand is its own sum, extreme or mean."
  for     Op in [Sum, Min, Max, Mean]
  match   Op(x)
  rewrite x
  example (x: f32[n]) => Op(x)

simplify shape_before_widening "A uint8 input reaches Shape through float32 and int32, and the first Cast is enough."
  match   Shape(once Cast(x @ Cast(_: u8, to=f32), to=i32))
  rewrite Shape(x)
  example on "orin" (x: u8[n, 3]) => Shape(Cast(Cast(x, to=f32), to=i32))

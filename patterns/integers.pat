# Integer and bool arithmetic that TensorRT has only for floats.

legalize int_clip "Clip integers with Max and Min."
  match   Clip(x: int, lo?, hi?)
  let     raised = Max(x, lo) if present(lo) else x
  rewrite Min(raised, hi) if present(hi) else raised
  example (x: i32[n, 4]) => Clip(x, -5, 9)
  example (x: i64[n, 4]) => Clip(x, none, 9)

legalize int_relu "Rectify integers with Max."
  match   Relu(x: int)
  rewrite Max(x, 0)
  example (x: i32[n, 4]) => Relu(x)

legalize int_prelu "Scale the negative integers with Where."
  match   PRelu(x: int, slope)
  rewrite Where(Less(x, 0), Mul(x, slope), x)
  example (x: i32[n, 4], slope: i32[4]) => PRelu(x, slope)

legalize int_sign "The sign of an integer is the difference of two comparisons."
  match   Sign(x: T)
  when    T in int
  rewrite Sub(Cast(Greater(x, 0), to=T), Cast(Less(x, 0), to=T)) if T in signed else Cast(Cast(x, to=bool), to=T)
  example for T in [i32, u64] (x: T[n, 9] in -2..2) => Sign(x)

legalize unsigned_abs "An unsigned integer is its own absolute value."
  match   Abs(x: unsigned)
  rewrite x
  example (x: u32[n]) => Abs(x)

legalize int_remainder "The remainder with the sign of the dividend, from the Div that rounds towards zero."
  match   Mod(x: i32|i64, y, fmod=1)
  rewrite Sub(x, Mul(Div(x, y), y))
  example (x: i32[n, 9], y: i32[9] in -9..-1) => Mod(x, y, fmod=1)

legalize int_modulo "The remainder with the sign of the divisor."
  match   Mod(x: i32|i64, y)
  let     rest    = Sub(x, Mul(Div(x, y), y))
  let     flipped = Less(rest, 0) if lower(y) > 0 else Less(Mul(rest, Sign(y)), 0)
  rewrite Where(flipped, Add(rest, y), rest)
  example (x: i64[n, 9]) => Mod(x, 7), Mod(x, [-3, 3, -5, 5, -1, 1, 2, -2, 1000])

legalize float_modulo "The remainder with the sign of the divisor."
  match   Mod(x: float, y)
  let     rest = Mod(x, y, fmod=1)
  rewrite Where(Less(Mul(Sign(rest), y), 0), Add(rest, y), rest)
  example (x: f32[n, 2] in -9..9) => Mod(x, [0.75, -2])
    gives Sub(x, Mul(Floor(Div(x, [0.75, -2])), [0.75, -2]))

legalize int_mean "The mean of integers is their sum over their number, rounded towards zero."
  match   y @ ReduceMean(x: T, *axes, **rest)
  when    T in [i32, i64]
  let     count = Div(Size(x), Max(tensor(size(y), i64), 1))
  rewrite Cast(Div(ReduceSum(Cast(x, to=i64), *axes, **rest), Max(count, 1)), to=T)
  example (x: i32[n, 5] in -2**26..2**26) => ReduceMean(x, [0]), ReduceMean(x, keepdims=0)

legalize int_in_floats "An operator that rounds anyway computes on integers as floats."
  for     Op in [Shrink, ReduceL2, ReduceLogSum, ReduceLogSumExp]
  match   Op(x: T, *others, **rest)
  when    T in int
  let     wide = Cast(x, to=f32) if holds(f32, x)
                 else assuming(Cast(x, to=f32), "integers that are computed as floats fit 24 bits")
  rewrite Cast(full_precision(Op(wide, *others, **rest)), to=T)
  example (x: i32[n, 2] in 1..3) => Op(x)

legalize int_resize "Resize integers as floats. Large ones that are only picked, not interpolated, are gathered instead."
  match   Resize(x: T, *others, mode=mode, antialias=smooths, **rest)
  when    T in int and (holds(f32, x) or mode != "nearest") and (smooths == 0 or T != u8)
  let     wide = Cast(x, to=f32) if holds(f32, x)
                 else assuming(Cast(x, to=f32), "integers that are computed as floats fit 24 bits")
  rewrite Cast(full_precision(Resize(wide, *others, mode=mode, antialias=smooths, **rest)), to=T)
  example (x: u8[1, 1, n, 4]) => Resize(x, none, [1.0, 1.0, 2.0, 1.5])
  reject  (x: i32[1, 1, n, 4]) => Resize(x, none, [1.0, 1.0, 2.0, 1.5])

legalize mixed_grid_sample "Sample in f32 where the data and the grid have different types."
  match   GridSample(x: T, grid, **rest)
  when    dtype(grid) != T and T in float
  rewrite Cast(GridSample(Cast(x, to=f32), Cast(grid, to=f32), **rest), to=T)
  example (x: f16[1, 1, 3, 3], grid: f32[1, n, 2, 2] in -1..1) => GridSample(x, grid)
    gives Cast(GridSample(Cast(x, to=f32), grid), to=f16)

# Bits. BitwiseAnd and BitShift are in passes/dtypes/bitwise.py.

legalize bitwise_not "Flipping every bit subtracts from a word of ones."
  match   BitwiseNot(x: i32|i64)
  rewrite Sub(-1, x)
  example (x: i32[n]) => BitwiseNot(x)

legalize bitwise_or "A sum counts the bits that both operands have twice."
  match   BitwiseOr(x: i32|i64, y)
  rewrite Add(Sub(x, BitwiseAnd(x, y)), y)
  example (x: i32[n, 3] in -2**31..2**31, y: i32[3] in -2**31..2**31) => BitwiseOr(x, y)

legalize bitwise_xor "Add the bits that each operand has alone."
  match   BitwiseXor(x: i32|i64, y)
  let     both = BitwiseAnd(x, y)
  rewrite Add(Sub(x, both), Sub(y, both))
  example (x: i32[n, 3] in -2**31..2**31, y: i32[3] in -2**31..2**31) => BitwiseXor(x, y)

# Bools

legalize any_or_all "Reduce bools as integers. With no elements, the lowest integer reads as false."
  for     Op in [ReduceMax, ReduceMin]
  match   Op(x: bool, *axes, **rest)
  rewrite Greater(Op(Cast(x, to=i32), *axes, **rest), 0)
  example (x: bool[n, 2]) => Op(x, [1], keepdims=0)

legalize move_bools "Move bools as integers."
  for     Op in [Gather, GatherND, GatherElements]
  match   Op(x: bool, indices, **rest)
  rewrite Greater(Op(Cast(x, to=i32), indices, **rest), 0)
  example (x: bool[4, 4], i: i64[3, 2] in 0..3) => Op(x, i)

legalize rearrange_bools "Move bools between depth and space as floats."
  for     Op in [DepthToSpace, SpaceToDepth]
  match   Op(x: bool, blocksize=size, **rest)
  rewrite Greater(Op(Cast(x, to=f32), blocksize=size, **rest), 0)
  example (x: bool[n, 4, 2, 2]) => Op(x, blocksize=2)

legalize trim_bools "Clear or reverse parts of a tensor of bools as floats."
  for     Op in [Trilu, ReverseSequence]
  match   Op(x: bool, *others, **rest)
  rewrite Greater(Op(Cast(x, to=f32), *others, **rest), 0)
  example (x: bool[2, 2]) => Op(x, 1 if Op == "Trilu" else [2, 1])

legalize resize_bools "Resize bools as floats."
  match   Resize(x: bool, *others, **rest)
  rewrite Greater(Resize(Cast(x, to=f32), *others, **rest), 0)
  example (x: bool[1, 1, n, 2]) => Resize(x, none, [1.0, 1.0, 1.0, 2.0]) gives Gather(x, [0, 0, 1, 1], axis=3)

legalize pad_bools "Pad bools as floats."
  match   Pad(x: bool, pads, fill?, axes?, **rest)
  rewrite Greater(Pad(Cast(x, to=f32), pads, Cast(fill, to=f32) if present(fill) else none, axes, **rest), 0)
  example (x: bool[n, 2]) => Pad(x, [1, 0, 0, 2], true)

legalize scatter_bools "Scatter bools as integers."
  for     Op in [ScatterND, ScatterElements]
  match   Op(x: bool, indices, updates, **rest)
  rewrite Greater(Op(Cast(x, to=i32), indices, Cast(updates, to=i32), **rest), 0)
  example (x: bool[3, 1], u: bool[1, 1], i: i64[1, 1] in 0..2) => Op(x, i, u)

legalize equal_bools "Compare bools as integers."
  match   Equal(x: bool, y)
  rewrite Equal(Cast(x, to=i32), Cast(y, to=i32))
  example (x: bool[n, 4], y: bool[4]) => Equal(x, y)

legalize xor "Two bools differ if just one is true."
  match   Xor(x, y)
  rewrite And(Or(x, y), Not(And(x, y)))
  example (x: bool[n, 4], y: bool[4]) => Xor(x, y)

legalize choose_bools "Choose between bools with And and Or."
  match   Where(condition, x: bool, y)
  rewrite Or(And(condition, x), And(Not(condition), y))
  example (c: bool[n, 4], x: bool[4], y: bool[n, 1]) => Where(c, x, y)

legalize cast_from_bool "Replace a Cast from bool by Where(x, 1, 0)."
  match   Cast(x: bool, to=T)
  when    T in [i32, i64, f16, f32]
  rewrite Where(x, tensor(1, T), tensor(0, T))
  example for T in [i32, f32] (x: bool[n, 4]) => Cast(x, to=T)

legalize cast_to_bool "A number is true unless it is 0."
  match   Cast(x: i32|i64|f16|f32, to=bool)
  rewrite Not(Equal(x, 0))
  example (x: i32[n, 4] in -1..1) => Cast(x, to=bool)

# Types that the target lacks. The rest is in passes/dtypes/widening.py.

legalize cast_like_missing "A plain Cast, even an illegal one, is what widening can remove."
  match   CastLike(x, _: T, **rest)
  rewrite Cast(x, to=T, **rest)
  example (x: f32[n], y: f64[2]) => CastLike(x, y)

simplify gather_before_cast "Convert the rows that are looked up, and not the whole table."
  match   Gather(once Cast(table: const, to=T), indices, **rest)
  rewrite Cast(Gather(table, indices, **rest), to=T)
  example (table: const f16[9, 4], i: i64[n] in 0..8) => Gather(Cast(table, to=f32), i)

simplify floor_division "PyTorch's floor division, with fewer paths from x: a builder takes minutes on a chain of those."
  match   Where(
            And(Xor(Less(x: i32|i64, 0), flips),
                Not(Equal(Where(Less(rest, 0), Add(rest, y), rest @ Sub(x, Mul(whole, y))), 0))),
            Sub(whole, 1), whole @ Div(x, y))
  when    lower(y) > 0 and upper(flips) == 0
  rewrite Add(whole, Max(Min(rest, 0), -1))
  example (x: i64[n, 9] in -20..20) => Where(
            And(Xor(Less(x, 0), false), Not(Equal(Where(
              Less(Sub(x, Mul(Div(x, 5), 5)), 0), Add(Sub(x, Mul(Div(x, 5), 5)), 5), Sub(x, Mul(Div(x, 5), 5))), 0))),
            Sub(Div(x, 5), 1), Div(x, 5))

legalize int_dot_product "One row times one column is a sum of products, however long they are."
  match   y @ MatMul(a: i32, b: i32)
  when    size(y) == 1
  let     products = Cast(Mul(Reshape(a, [-1]), Reshape(b, [-1])), to=i64)
  rewrite Reshape(Cast(ReduceSum(products), to=i32), shape(y))
  example (a: i32[1, n] in -2**30..2**30, b: i32[n, 1]) => MatMul(a, b)
  example (a: i32[n], b: i32[n]) => MatMul(a, b)
  reject  (a: i32[2, n], b: i32[n]) => MatMul(a, b)

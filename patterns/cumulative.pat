# Cumulative sums and products.

operator CumProd(x, axis, exclusive=0, reverse=0)

legalize cumulative_by_doubling "Combine each element with the one 1, 2, 4, ... places before it."
  for     Op, combine, neutral in [[CumSum, "Add", 0], [CumProd, "Mul", 1]]
  match   Op(x, given, exclusive=exclusive, reverse=reverse)
  when    constant(value(given)) else "the axis is not a constant"
  let     axis    = value(given)
  let     forward = mirrored(x, axis) if reverse != 0 else x
  let     shifted = sliced(padded(forward, axis, 1, 0, neutral), axis, 0, shape(x)[axis]) if exclusive != 0 else forward
  let     total   = accumulated(combine, shifted, axis, neutral)
  rewrite mirrored(total, axis) if reverse != 0 else total
  example for e, r in [[0, 0], [1, 0], [1, 1]] (x: f32[n, 5] in 1..2) => Op(x, 1, exclusive=e, reverse=r)
          gives CumSum(x, 1, exclusive=e, reverse=r) if Op == "CumSum"
                else Exp(CumSum(Log(x), 1, exclusive=e, reverse=r))

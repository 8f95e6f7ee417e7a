# Ranking integers exactly, on releases that rank only floats.

legalize int_arg_extreme "Take the first, or last, position that holds the extreme."
  for     Op, Extreme in [[ArgMax, ReduceMax], [ArgMin, ReduceMin]]
  match   Op(x: i32|i64, axis=axis, keepdims=keep, select_last_index=last)
  let     found  = Equal(x, Extreme(x, [axis]))
  let     places = along(Cast(positions(shape(x)[axis], 0, 1), to=i32), axis, rank(x))
  rewrite Cast(ReduceMax(Where(found, places, 0), [axis], keepdims=keep) if last != 0
               else ReduceMin(Where(found, places, highest(i32)), [axis], keepdims=keep), to=i64)
  example (x: i32[n, 9] in 2**30..2**30 + 2) => Op(x, axis=1), Op(x, keepdims=0, select_last_index=1)

# A float quotient that is rounded to a whole number, as in `x // 41.0`, where one unit in the last place shows.

legalize round_exact_quotient "Correct the quotient by its exact remainder first."
  for     Op, offset in [[Floor, 0], [Ceil, 0], [Cast, 0], [Round, 0.5]]
  match   whole @ Op(Div(x, y), **rest)
  when    rounds_inexact_quotient(whole)
  rewrite Op(divided_near_whole(x, y, offset), **rest)
  example (k: i32[n, 9]) => Floor(Div(Cast(k, to=f32), 41)), Ceil(Div(Cast(k, to=f32), 41)),
                            Round(Div(Cast(k, to=f32), 6)), Cast(Div(Cast(k, to=f32), 41), to=i32)
  reject  (x: f32[n]) => Floor(Div(x, 8)), Cast(Div(x, 41), to=f16)

# The variants of RNN, GRU and LSTM that TensorRT refuses or misreads. A layer that is built has results up to the
# one that is asked for, so these rules ask for the last.

define last_result(y) gives len(results(y)) - 1
define gate_rows(op) gives 2 if op == "RNN" else 6 if op == "GRU" else 8  # of the weights in the examples
define swapped(x) gives Transpose(x, perm=[1, 0, 2]) if present(x) else none

legalize time_major "Transpose a batch-major layer's operands and results."
  for     Op in [RNN, GRU, LSTM]
  match   y @ Op(x, w, r, bias?, lengths?, *more, layout=1, **rest)
  let     states = [swapped(state) for state in more[:2]]
  let     new    = results(Op(swapped(x), w, r, bias, lengths, *states, *more[2:], **rest)[last_result(y)])
  rewrite Transpose(new[0], perm=[2, 0, 1, 3]), *[swapped(state) for state in new[1:]]
  example (x: f32[n, 4, 3], w: f32[1, gate_rows(Op), 3], r: f32[1, gate_rows(Op), 2], h: f32[n, 1, 2])
          => Op(x, w, r, none, none, h, hidden_size=2, layout=1)[1]
          gives swapped(Op(swapped(x), w, r, none, none, swapped(h), hidden_size=2)[1])

legalize explicit_hidden_size "The recurrent weights give the hidden size."
  for     Op in [RNN, GRU, LSTM]
  match   Op(x, w, r: _[_, _, hidden], *more, hidden_size=none, **rest)
  rewrite Op(x, w, r, *more, hidden_size=hidden, **rest)
  example (x: f32[4, n, 3], w: f32[1, gate_rows(Op), 3], r: f32[1, gate_rows(Op), 2])
          => Op(x, w, r) gives Op(x, w, r, hidden_size=2)

legalize zero_initial_state "Give the layer the zeros that it starts from."
  for     Op in [RNN, GRU, LSTM]
  match   y @ Op(x: T[_, batch, _], w, r: _[directions, _, hidden], bias?, lengths?, *more, layout=0, **rest)
  let     given = [*more, none, none][:2 if Op == "LSTM" else 1]
  when    dtype(y) == f16 and not all([present(state) for state in given])
  let     zeros = Expand(Cast(0, to=T), [directions, batch, hidden])
  let     start = [state if present(state) else zeros for state in given]
  let     new   = results(Op(x, w, r, bias, lengths, *start, *more[2:], **rest)[last_result(y)])
  when    legal(new[0]) else "the layer is illegal for another reason too"
  rewrite *new
  example (x: f16[4, n, 3], w: f16[1, gate_rows(Op), 3], r: f16[1, gate_rows(Op), 2])
          => Op(x, w, r, hidden_size=2)[1]

legalize recurrence_in_float32 "Compute a 16-bit layer in float32, as onnxruntime does."
  for     Op in [RNN, GRU, LSTM]
  match   y @ Op(*operands, **rest)
  when    dtype(y) in [f16, bf16]
  let     wide = [Cast(x, to=f32) if present(x) and dtype(x) in float else x for x in operands]
  rewrite *[Cast(x, to=dtype(y)) for x in results(full_precision(Op(*wide, **rest)[last_result(y)]))]
  example (x: f16[4, n, 3], w: f16[1, gate_rows(Op), 3], r: f16[1, gate_rows(Op), 2])
          => Op(x, w, r, hidden_size=2)[1]

# Gates are in the order input, output, forget, cell.
define coupled(weights, count, hidden)
  let   gates = [sliced(weights, 1, i * hidden, (i + 1) * hidden) for i in range(count) if present(weights)]
  gives Concat(*[Neg(gates[i - 2]) if i % 4 == 2 else gates[i] for i in range(count)], axis=1)
        if present(weights) else none

legalize coupled_gates "As 1 - sigmoid(z) is sigmoid(-z), a coupled forget gate has the input gate's weights, negated."
  match   LSTM(x, w, r, bias?, lengths?, h?, c?, p?, input_forget=1, hidden_size=n, activations=functions, **rest)
  when    not present(functions) or all([each[0] == "Sigmoid" for each in chunks(functions, 3)])
  rewrite LSTM(x, coupled(w, 4, n), coupled(r, 4, n), coupled(bias, 8, n), lengths, h, c, coupled(p, 3, n),
               hidden_size=n, activations=functions, **rest)
  example (x: f32[4, n, 3], w: f32[1, 8, 3], r: f32[1, 8, 2], b: f32[1, 16])
          => LSTM(x, w, r, b, hidden_size=2, input_forget=1)

legalize no_empty_sequences "Run an empty sequence for one step, and clear its results."
  for     Op in [RNN, GRU, LSTM]
  match   y @ Op(x, w, r, bias?, lengths, *more, layout=0, **rest)
  let     new = results(Op(x, w, r, bias, Max(lengths, 1), *more, **rest)[last_result(y)])
  when    legal(new[0]) else "the layer is illegal for another reason too"
  let     has_steps = Greater(Unsqueeze(lengths, [1]), 0)
  rewrite *[Where(has_steps, each, 0) for each in new]
  example (x: f32[2, n, 3], w: f32[1, gate_rows(Op), 3], r: f32[1, gate_rows(Op), 2], k: i32[n] in 0..2)
          => Op(x, w, r, none, k, hidden_size=2)[1]

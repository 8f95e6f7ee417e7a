# FlexAttention. ONNX's function body for it cannot be used, as it takes the node's subgraphs in their original form.

define modified(x, subgraph) gives inline(subgraph, x)[0] if present(subgraph) else x

define for_each_head(x, heads)
  let   batch, shared, length, width = shape(x)
  gives reshaped(Expand(Unsqueeze(x, [2]), [1, 1, heads // shared, 1, 1]), [batch, heads, length, width])
        if not constant(heads - shared) or heads != shared else x

legalize flex_attention "Decompose attention, with the subgraphs applied to its scores and probabilities."
  match   ai.onnx.preview.FlexAttention(q: T[_, heads, _, width], k, v, scale=scale, softmax_precision=precision,
                                        score_mod=score_mod, prob_mod=prob_mod)
  let     Wide    = default(precision, f64 if T == f64 else f32)
  let     scores  = MatMul(Cast(q, to=Wide), moved(Cast(for_each_head(k, heads), to=Wide), -1, -2))
  let     scaled  = Mul(scores, scale) if present(scale) else Div(scores, Sqrt(tensor(width, Wide)))
  let     weights = modified(Softmax(modified(scaled, score_mod)), prob_mod)
  rewrite Cast(MatMul(weights, Cast(for_each_head(v, heads), to=Wide)), to=T)
  example (q: f32[n, 2, 3, 4], k: f32[n, 1, 5, 4])
          => ai.onnx.preview.FlexAttention(q, k, k, score_mod={s: f32 => Neg(s)})
          gives MatMul(Softmax(Div(MatMul(q, moved(k, -1, -2)), -2)), k)

# onnxruntime's fused attention, as MatMul, Softmax, MatMul. Heads are laid out [batch, head, position, channel].

define parts(x, widths) gives [sliced(x, rank(x) - 1, sum(widths[:i]), sum(widths[:i + 1])) for i in range(3)]

define split_heads(x, heads)
  let     batch, count, width = shape(x)
  when    heads >= 1 and constant(width) and width % heads == 0 else "an operand cannot be split into that many heads"
  gives   Transpose(reshaped(x, [batch, count, heads, width // heads]), perm=[0, 2, 1, 3])

define merge_heads(x)
  let     batch, heads, count, head_size = shape(x)
  gives   reshaped(Transpose(x, perm=[0, 2, 1, 3]), [batch, count, heads * head_size])

define scaled_scores(q, k, scale)
  gives   MatMul(Mul(q, scale if scale != 0 else 1 / sqrt(shape(q)[3])), Transpose(k, perm=[0, 1, 3, 2]))

define plus(x, bias) gives Add(x, bias) if present(bias) else x
define hide(scores, hidden) gives Where(hidden, -largest(dtype(scores)), scores)
define places(length, axis) gives along(Cast(positions(length, 0, 1), to=i32), axis, 4)

# From each sequence's end, and then perhaps each one's start.
define outside_sequence(mask, batch, keys)
  when    shape(mask) in [[batch], [2 * batch]] else "its mask has no supported shape"
  let     limits = Unsqueeze(mask, [1, 2, 3])
  gives   Not(Less(keys, limits)) if proved(shape(mask) == [batch])
          else Or(Not(Less(keys, sliced(limits, 0, 0, batch))), Less(keys, sliced(limits, 0, batch, 2 * batch)))

# A penalty beyond the type's range would swamp the scores, and adding the lowest float16 can overflow.
define with_mask(scores, mask, keys, penalty)
  let     T      = dtype(scores)
  let     masked = Less(Unsqueeze(mask, range(1, 5 - rank(mask))), 1) if rank(mask) in [2, 3]
                   else outside_sequence(mask, shape(scores)[0], keys)
  gives   hide(scores, masked) if penalty < -largest(T) else Add(scores, tensor(Mul(Cast(masked, to=f32), penalty), T))

# A lone query sees every key, even where the keys are not its own past.
define with_causal_mask(scores, keys, past)
  let     _, _, count, length = shape(scores)
  let     later = Greater(keys, Add(places(count, 2), past))
  gives   hide(scores, later if proved(length == past + count) else And(later, Greater(tensor(count, i64), 1)))

define attend(q, k, v, mask, bias, past, scale, causal, penalty)
  let     scores  = plus(scaled_scores(q, k, scale), bias)
  let     keys    = places(shape(scores)[3], 3)
  let     masked  = with_mask(scores, tensor(mask, i32), keys, penalty) if present(mask) else scores
  let     visible = masked if causal == 0 or proved(shape(q)[2] == 1) else with_causal_mask(masked, keys, past)
  gives   merge_heads(MatMul(Softmax(visible), v))

# The result, and the keys and values stacked for the next step.
define self_attention(qkv, widths, heads, mask, bias, past, scale, causal, penalty)
  let     q, new_k, new_v = [split_heads(x, heads) for x in parts(qkv, default(widths, [shape(qkv)[-1] // 3] * 3))]
  let     k = Concat(Gather(past, 0), new_k, axis=2) if present(past) else new_k
  let     v = Concat(Gather(past, 1), new_v, axis=2) if present(past) else new_v
  gives   [attend(q, k, v, mask, bias, shape(past)[3] if present(past) else 0, scale, causal, penalty),
           Concat(Unsqueeze(k, [0]), Unsqueeze(v, [0]), axis=0)]

operator com.microsoft.Attention(x, weights, bias?, mask?, past?, attention_bias?,
  num_heads=0, scale=0.0, unidirectional=0, mask_filter_value=-10000.0, qkv_hidden_sizes=none,
  do_rotary=0, rotary_embedding_dim=0, past_present_share_buffer=0)
legalize ms_attention "Project to queries, keys and values, and attend."
  match   com.microsoft.Attention(x, weights, bias?, mask?, past?, attention_bias?,
            num_heads=heads, scale=scale, unidirectional=causal, mask_filter_value=penalty, qkv_hidden_sizes=widths)
  let     qkv = plus(MatMul(x, weights), bias)
  rewrite *self_attention(qkv, widths, heads, mask, attention_bias, past, scale, causal, penalty)
  example (x: f32[n, m, 4], w: f32[4, 12], b: f32[12], ends: i32[n] in 1..1) =>
    com.microsoft.Attention(x, w, b, ends, num_heads=2), com.microsoft.Attention(x, w, b, num_heads=2, unidirectional=1)
  reject  (x: f32[n, m, 4], w: f32[4, 12]) => com.microsoft.Attention(x, w, num_heads=2, do_rotary=1)

operator com.microsoft.QAttention(x, weights, bias, x_scale, w_scale, mask?, x_zero?, w_zero?, past?,
  num_heads=0, scale=0.0, unidirectional=0, mask_filter_value=-10000.0, do_rotary=0, past_present_share_buffer=0)
legalize ms_quantized_attention "Project as integers, and attend as floats."
  match   com.microsoft.QAttention(x, weights, bias: T, x_scale, w_scale, mask?, x_zero?, w_zero?, past?,
            num_heads=heads, scale=scale, unidirectional=causal, mask_filter_value=penalty)
  let     sums = Cast(MatMulInteger(x, weights, x_zero, w_zero), to=f32)
  let     qkv  = Add(tensor(Mul(sums, Mul(tensor(x_scale, f32), tensor(w_scale, f32))), T), bias)
  rewrite *self_attention(qkv, none, heads, mask, none, past, scale, causal, penalty)
  example (x: u8[n, 3, 4], w: const u8[4, 12], b: f32[12]) => com.microsoft.QAttention(x, w, b, 0.01, 0.01, num_heads=2)

operator com.microsoft.MultiHeadAttention(q, k, v, bias?, mask?, attention_bias?, past_k?, past_v?,
  num_heads=0, scale=0.0, unidirectional=0, mask_filter_value=-10000.0)
legalize ms_multi_head_attention "Add the biases, split into heads, and attend."
  match   com.microsoft.MultiHeadAttention(query: _[_, _, width], key, value, bias?, mask?, attention_bias?,
            past_k?, past_v?, num_heads=heads, scale=scale, unidirectional=causal, mask_filter_value=penalty)
  when    rank(key) in [3, 4] and rank(value) == rank(key) else "packed queries, keys and values are not supported"
  let     biases = parts(bias, [width, width, shape(bias)[0] - 2 * width]) if present(bias) else [none] * 3
  # Keys and values that are already in heads come from a cache, which has the bias in it.
  let     q, new_k, new_v = [split_heads(plus(x, b), heads) if rank(x) == 3 else x
                             for x, b in zip([query, key, value], biases)]
  let     k = Concat(past_k, new_k, axis=2) if present(past_k) else new_k
  let     v = Concat(past_v, new_v, axis=2) if present(past_k) else new_v
  let     past = shape(past_k)[2] if present(past_k) else 0
  rewrite attend(q, k, v, mask, attention_bias, past, scale, causal, penalty), k, v
  example (q: f32[n, 2, 4], k: f32[n, m, 4], b: f32[12]) => com.microsoft.MultiHeadAttention(q, k, k, b, num_heads=2)

# The first `start` positions of `past`, then `new`, then zeros.
define cached(past, new, start, length)
  let     batch, groups, count, head_size = shape(new)
  let     slots   = places(length, 2)
  let     offsets = Sub(slots, start)
  let     sources = Where(Less(offsets, 0), slots, Add(Min(offsets, count - 1), shape(past)[2]))
  let     indices = Expand(sources, [batch, groups, length, head_size])
  gives   Where(Less(offsets, count), GatherElements(Concat(past, new, axis=2), indices, axis=2), 0)

define rotated(x, cos, sin, ids, pairs)
  when    present(cos) and present(sin) and rank(ids) == 2
          else "its rotary embedding needs both tables, and a position for every token"
  gives   RotaryEmbedding(x, cos, sin, ids, interleaved=pairs, rotary_embedding_dim=2 * shape(cos)[1])

operator com.microsoft.GroupQueryAttention(q, k?, v?, past_k?, past_v?, last, total, cos?, sin?, ids?, attention_bias?,
  num_heads=0, kv_num_heads=0, scale=0.0, softcap=0.0, local_window_size=-1, do_rotary=0, rotary_interleaved=0,
  smooth_softmax=-1, qk_output=0)
legalize ms_group_query_attention "Append to the KV cache, and attend causally with several query heads to each key."
  match   com.microsoft.GroupQueryAttention(
            query: _[batch, count, width], key?, value?, past_k?, past_v?, lasts, total, cos?, sin?, given_ids?, bias?,
            num_heads=heads, kv_num_heads=groups, scale=scale, softcap=cap, local_window_size=window,
            do_rotary=rotates, rotary_interleaved=pairs, smooth_softmax=smooths)
  when    smooths != 1 and len(values(total)) == 1 else "it needs the sequence lengths, and a plain softmax"
  let     counts = [heads, groups, groups]
  let     qkv    = [query, key, value] if present(key) else parts(query, [n * (width // sum(counts)) for n in counts])
  let     plain_q, plain_k, new_v = [split_heads(x, n) for x, n in zip(qkv, counts)]
  let     last   = reshaped(tensor(lasts, i32), [batch, 1, 1, 1])
  let     start  = Max(Sub(last, count - 1), 0)  # a first prompt starts at 0, and may be padded on the right
  let     own    = Add(start, places(count, 2))
  let     ids    = given_ids if present(given_ids) else Cast(reshaped(own, [batch, count]), to=i64)
  let     q, new_k = [rotated(x, cos, sin, ids, pairs) if rotates != 0 else x for x in [plain_q, plain_k]]
  let     length = max(values(total)[0], shape(past_k)[2]) if present(past_k) else count
  let     k = cached(past_k, new_k, start, length) if present(past_k) else new_k
  let     v = cached(past_v, new_v, start, length) if present(past_k) else new_v
  when    not present(bias) or cap == 0 and shape(bias)[3] == length
          else "its attention bias must be as long as the cache, with no softcap"
  # The queries of one group are stacked, so that the keys and values need not be repeated.
  let     stacked = [batch, groups, heads // groups * count]
  let     grouped = scaled_scores(reshaped(q, [*stacked, shape(q)[3]]), k, scale)
  let     raw     = reshaped(grouped, [batch, heads, count, length])
  let     scores  = Mul(Tanh(Div(raw, cap)), cap) if cap != 0 else plus(raw, bias)
  let     keys    = places(length, 3)
  let     later   = Greater(keys, Min(own, last))
  let     hidden  = Or(later, Less(keys, Sub(own, window - 1))) if window >= 0 else later
  let     weights = reshaped(Softmax(hide(scores, hidden)), [*stacked, length])
  rewrite merge_heads(reshaped(MatMul(weights, v), shape(q))), k, v
  example (q: f32[1, 1, 16], k: f32[1, 1, 8], past: f32[1, 1, 3, 8], last: i32[1] in 3..3) => results(
    com.microsoft.GroupQueryAttention(q, k, k, past, past, last, tensor(4, i32), num_heads=2, kv_num_heads=1)[2])[0]

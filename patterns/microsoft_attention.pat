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

# The result, and the scores that went into the Softmax.
define attend(q, k, v, mask, bias, past, scale, causal, penalty)
  let     scores  = plus(scaled_scores(q, k, scale), bias)
  let     keys    = places(shape(scores)[3], 3)
  let     masked  = with_mask(scores, tensor(mask, i32), keys, penalty) if present(mask) else scores
  let     visible = masked if causal == 0 or proved(shape(q)[2] == 1) else with_causal_mask(masked, keys, past)
  gives   [merge_heads(MatMul(Softmax(visible), v)), visible]

# As in GPT-NeoX, the first `width` channels of each head, or all for 0, turn by angles of base 10,000.
define turned(x, start, width)
  let     batch, _, count, head_size = shape(x)
  let     half   = (width if width > 0 else head_size) // 2
  let     steps  = Cast(Add(positions(count, 1, 3), start), to=f32)
  let     angles = full_precision(Mul(steps, [10000 ** (-i / half) for i in range(half)]))
  let     cos, sin = [Expand(tensor(each, dtype(x)), [batch, count, half]) for each in [Cos(angles), Sin(angles)]]
  gives   RotaryEmbedding(x, cos, sin, rotary_embedding_dim=2 * half)

# The result, and the keys and values stacked for the next step.
define self_attention(qkv, widths, heads, mask, bias, past, scale, causal, penalty, rotary)
  let     plain_q, plain_k, new_v = [split_heads(x, heads)
            for x in parts(qkv, default(widths, [shape(qkv)[-1] // 3] * 3))]
  let     start = shape(past)[3] if present(past) else 0
  let     q, new_k = [turned(x, start, rotary) if present(rotary) else x for x in [plain_q, plain_k]]
  let     k = Concat(Gather(past, 0), new_k, axis=2) if present(past) else new_k
  let     v = Concat(Gather(past, 1), new_v, axis=2) if present(past) else new_v
  gives   [attend(q, k, v, mask, bias, start, scale, causal, penalty)[0],
           Concat(Unsqueeze(k, [0]), Unsqueeze(v, [0]), axis=0)]

operator com.microsoft.Attention(x, weights, bias?, mask?, past?, attention_bias?,
  num_heads=0, scale=0.0, unidirectional=0, mask_filter_value=-10000.0, qkv_hidden_sizes=none,
  do_rotary=0, rotary_embedding_dim=0, past_present_share_buffer=0)
legalize ms_attention "Project to queries, keys and values, and attend."
  match   com.microsoft.Attention(x, weights, bias?, mask?, past?, attention_bias?,
            num_heads=heads, scale=scale, unidirectional=causal, mask_filter_value=penalty, qkv_hidden_sizes=widths,
            do_rotary=rotates, rotary_embedding_dim=width)
  let     qkv = plus(MatMul(x, weights), bias)
  rewrite *self_attention(qkv, widths, heads, mask, attention_bias, past, scale, causal, penalty,
            width if rotates != 0 else none)
  example (x: f32[n, m, 4], w: f32[4, 12], b: f32[12], ends: i32[n] in 1..1) =>
    com.microsoft.Attention(x, w, b, ends, num_heads=2), com.microsoft.Attention(x, w, b, num_heads=2, unidirectional=1)
  example (x: f32[n, m, 4], w: f32[4, 48], past: f32[2, n, 2, k, 8]) =>
    com.microsoft.Attention(x, w, num_heads=2, do_rotary=1),
    com.microsoft.Attention(x, w, none, none, past, num_heads=2, unidirectional=1, do_rotary=1, rotary_embedding_dim=4)
  reject  (x: f32[n, m, 4], w: f32[4, 12]) => com.microsoft.Attention(x, w, num_heads=2, past_present_share_buffer=1)

operator com.microsoft.QAttention(x, weights, bias, x_scale, w_scale, mask?, x_zero?, w_zero?, past?,
  num_heads=0, scale=0.0, unidirectional=0, mask_filter_value=-10000.0, do_rotary=0, past_present_share_buffer=0)
legalize ms_quantized_attention "Project as integers, and attend as floats."
  match   com.microsoft.QAttention(x, weights, bias: T, x_scale, w_scale, mask?, x_zero?, w_zero?, past?,
            num_heads=heads, scale=scale, unidirectional=causal, mask_filter_value=penalty)
  let     sums = Cast(MatMulInteger(x, weights, x_zero, w_zero), to=f32)
  let     qkv  = Add(tensor(Mul(sums, Mul(tensor(x_scale, f32), tensor(w_scale, f32))), T), bias)
  rewrite *self_attention(qkv, none, heads, mask, none, past, scale, causal, penalty, none)
  example (x: u8[n, 3, 4], w: const u8[4, 12], b: f32[12]) => com.microsoft.QAttention(x, w, b, 0.01, 0.01, num_heads=2)

operator com.microsoft.MultiHeadAttention(q, k?, v?, bias?, mask?, attention_bias?, past_k?, past_v?,
  filled?, beams?, num_heads=0, scale=0.0, unidirectional=0, mask_filter_value=-10000.0)

# A packed tensor is [batch, position, head, part, channel].
define unpacked(x)
  let     batch, count, heads, kinds, head_size = shape(x)
  gives   [reshaped(Gather(x, part, axis=3), [batch, count, heads * head_size]) for part in range(kinds)]

legalize ms_unpack_attention "Take the queries, keys and values out of one tensor."
  match   com.microsoft.MultiHeadAttention(query, key?, value?, bias?, mask?, attention_bias?, **rest)
  when    not present(value)
  let     qkv = [query, *unpacked(key)] if present(key) else unpacked(query)
  when    len(qkv) == 3
  rewrite com.microsoft.MultiHeadAttention(*qkv, bias, mask, attention_bias, **rest)
  example (qkv: f32[n, m, 2, 3, 4], q: f32[n, 3, 8], kv: f32[n, m, 2, 2, 4]) =>
    com.microsoft.MultiHeadAttention(qkv, num_heads=2), com.microsoft.MultiHeadAttention(q, kv, num_heads=2)

# A buffer with `new` written from `start` on.
define written(buffer, new, start)
  let     count   = shape(new)[2]
  let     offsets = Sub(places(shape(buffer)[2], 2), start)
  let     sources = Reshape(Max(Min(offsets, count - 1), 0), [-1])
  gives   Where(Or(Less(offsets, 0), Greater(offsets, count - 1)), buffer, Gather(new, sources, axis=2))

define attend_to_first(q, k, v, past, scale, causal)
  let     last   = Add(places(shape(q)[2], 2) if causal != 0 else tensor(shape(q)[2] - 1, i32), past)
  let     scores = hide(scaled_scores(q, k, scale), Greater(places(shape(k)[2], 3), last))
  gives   [merge_heads(MatMul(Softmax(scores), v)), none]

legalize ms_multi_head_attention "Add the biases, split into heads, and attend."
  match   com.microsoft.MultiHeadAttention(query: _[_, _, width], key, value, bias?, mask?, attention_bias?,
            past_k?, past_v?, filled?, beams?,
            num_heads=heads, scale=scale, unidirectional=causal, mask_filter_value=penalty)
  when    rank(key) in [3, 4] and rank(value) == rank(key) else "its keys and values must both have 3 or 4 axes"
  let     biases = parts(bias, [width, width, shape(bias)[0] - 2 * width]) if present(bias) else [none] * 3
  # Keys and values that are already in heads come from a cache, which has the bias in it.
  let     q, new_k, new_v = [split_heads(plus(x, b), heads) if rank(x) == 3 else x
                             for x, b in zip([query, key, value], biases)]
  let     shares = present(past_k) and present(filled)
  when    not shares or not present(beams) or shape(beams)[1] == 1 else "it needs a beam width of 1"
  when    not shares or not (present(mask) or present(attention_bias)) else "a shared past buffer cannot have a mask"
  let     past = reshaped(tensor(filled, i32), []) if shares else shape(past_k)[2] if present(past_k) else 0
  let     k, v = [written(old, new, past) if shares else Concat(old, new, axis=2) if present(old) else new
                  for old, new in [[past_k, new_k], [past_v, new_v]]]
  let     y, scores = attend_to_first(q, k, v, past, scale, causal) if shares
                      else attend(q, k, v, mask, attention_bias, past, scale, causal, penalty)
  rewrite y, k, v, scores
  example (q: f32[n, 2, 4], k: f32[n, m, 4], b: f32[12]) => com.microsoft.MultiHeadAttention(q, k, k, b, num_heads=2)

operator com.microsoft.DecoderMaskedMultiHeadAttention(q, k, v, mask?, attention_bias?, past_k?, past_v?, filled?,
  width?, beams?, bias?, num_heads=0, scale=0.0, mask_filter_value=-10000.0, past_present_share_buffer=0, output_qk=0)
legalize ms_decoder_attention "MultiHeadAttention for one token."
  match   com.microsoft.DecoderMaskedMultiHeadAttention(q, k, v, mask?, attention_bias?, past_k?, past_v?, filled?,
            _, beams?, bias?, past_present_share_buffer=_, output_qk=shows_scores, **rest)
  let     last = 3 if shows_scores != 0 else 2 if present(past_k) else 0
  rewrite *results(com.microsoft.MultiHeadAttention(
            q, k, v, bias, mask, attention_bias, past_k, past_v, filled, beams, **rest)[last])
  example (q: f32[n, 1, 8], k: f32[n, 2, m, 4]) => com.microsoft.DecoderMaskedMultiHeadAttention(q, k, k, num_heads=2)
    gives com.microsoft.MultiHeadAttention(q, k, k, num_heads=2)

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

# A sink is one more score, whose share goes to no value.
define softmax_beside(scores, sink)
  gives   sliced(Softmax(Concat(scores, Expand(sink, [*shape(scores)[:3], 1]), axis=3)), 3, 0, shape(scores)[3])
          if present(sink) else Softmax(scores)

operator com.microsoft.GroupQueryAttention(q, k?, v?, past_k?, past_v?, last, total, cos?, sin?, ids?, attention_bias?,
  sinks?, k_scale?, v_scale?, q_gain?, k_gain?, qk_norm_epsilon=1e-6, causal=1,
  num_heads=0, kv_num_heads=0, scale=0.0, softcap=0.0, local_window_size=-1, do_rotary=0, rotary_interleaved=0,
  smooth_softmax=-1, qk_output=0)
legalize ms_group_query_attention "Append to the KV cache, and attend causally with several query heads to each key."
  match   com.microsoft.GroupQueryAttention(
            query: _[batch, count, width], key?, value?, past_k?, past_v?, lasts, total, cos?, sin?, given_ids?, bias?,
            sinks?, k_scale?, v_scale?, q_gain?, k_gain?, qk_norm_epsilon=eps, causal=causal,
            num_heads=heads, kv_num_heads=groups, scale=scale, softcap=cap, local_window_size=window,
            do_rotary=rotates, rotary_interleaved=pairs, smooth_softmax=smooths)
  when    len(values(total)) == 1 else "it needs the sequence lengths"
  when    not (present(k_scale) or present(v_scale)) else "a quantized cache is not supported"
  let     counts = [heads, groups, groups]
  let     qkv    = [query, key, value] if present(key) else parts(query, [n * (width // sum(counts)) for n in counts])
  let     plain_q, plain_k, new_v = [
            RMSNormalization(split_heads(x, n), gain, epsilon=eps) if present(gain) else split_heads(x, n)
            for x, n, gain in zip(qkv, counts, [q_gain, k_gain, none])]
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
  let     later   = Greater(keys, Min(own, last) if causal != 0 else last)
  let     hidden  = Or(later, Less(keys, Sub(own, window - 1))) if window >= 0 else later
  let     sink    = along(sinks, 1, 4) if present(sinks) else tensor(0, dtype(query)) if smooths == 1 else none
  let     weights = reshaped(softmax_beside(hide(scores, hidden), sink), [*stacked, length])
  rewrite merge_heads(reshaped(MatMul(weights, v), shape(q))), k, v
  example (q: f32[1, 1, 16], k: f32[1, 1, 8], past: f32[1, 1, 3, 8], last: i32[1] in 3..3) => results(
    com.microsoft.GroupQueryAttention(q, k, k, past, past, last, tensor(4, i32), num_heads=2, kv_num_heads=1)[2])[0]

# T5's buckets: one for each of the nearest distances, and then wider ones on a logarithmic scale.
define bucket(distance, count, farthest)
  let     exact, wide = [count // 2, count - count // 2]
  gives   distance if distance < exact else exact + len(
            [i for i in range(1, wide) if distance ** wide * exact ** i >= exact ** wide * farthest ** i])

operator com.microsoft.RelativePositionBias(table, queries, keys, max_distance=128, is_bidirectional=0)
legalize ms_relative_position_bias "Gather from the table, which is stored by columns, by each distance's bucket."
  match   com.microsoft.RelativePositionBias(table: _[buckets, heads], queries, keys,
            max_distance=farthest, is_bidirectional=both_ways)
  let     count   = buckets // 2 if both_ways != 0 else buckets
  let     before  = [bucket(distance, count, farthest) for distance in range(farthest + 1)]
  let     after   = [count + each if both_ways != 0 else 0 for each in before[1:]]
  let     row     = Gather(reshaped(table, [1, heads, buckets]), reversed(before) + after, axis=2)
  let     own, others = [Range(0, reshaped(length, []), 1) for length in [queries, keys]]
  rewrite Gather(row, Add(Max(Min(Sub(others, Unsqueeze(own, [1])), farthest), -farthest), farthest), axis=2)
  example for flag in [0, 1] (table: f32[32, 2]) =>
    com.microsoft.RelativePositionBias(table, 140, 140, max_distance=128, is_bidirectional=flag)

operator com.microsoft.GatedRelativePositionBias(q, q_bias, given, w, bias, gain, num_heads=0)
legalize ms_gated_position_bias "Scale the bias by two gates that each query sets, as in WavLM."
  match   com.microsoft.GatedRelativePositionBias(q: _[batch, count, _], q_bias, given, w: _[_, width], bias, gain,
            num_heads=heads)
  let     sums  = Add(MatMul(split_heads(Add(q, q_bias), heads), w), bias)
  let     gates = Sigmoid(ReduceSum(reshaped(sums, [batch, heads, count, 2, width // 2]), [4], keepdims=0))
  rewrite Mul(Add(Mul(sliced(gates, 3, 0, 1), Sub(Mul(sliced(gates, 3, 1, 2), gain), 1)), 2), given)
  example (q: f32[n, 3, 4], b: f32[4], p: f32[1, 2, 3, 3], w: f32[2, 4], a: f32[1, 2, 1, 1]) =>
    com.microsoft.GatedRelativePositionBias(q, b, p, w, b, a, num_heads=2)

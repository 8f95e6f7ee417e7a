"""onnxruntime's own operators, against its own kernels."""

import numpy as np
import pytest

import trtc
from support import corpus_cases, corpus_feeds, floats, parse, skip_on_old_onnxruntime, verified
from trtc.pipeline.diagnosis import IllegalModel
from typed_support import check, integers


def call(text, constants=(), dtypes=("float",), **arrays):
    """A model of one node, and its feed. The arrays named in `constants` become initializers."""
    feed = {name: np.asarray(x) for name, x in arrays.items() if name not in constants}
    kinds = {"float32": "float"}
    inputs = ", ".join(f"{kinds.get(x.dtype.name, x.dtype.name)}{list(x.shape) or ''} {n}" for n, x in feed.items())
    names = [f"y{index}" for index in range(len(dtypes))]
    outputs = ", ".join(f"{dtype}[] {name}" for dtype, name in zip(dtypes, names))
    graph = f"g ({inputs}) => ({outputs}) {{ {', '.join(names)} = {text} }}"
    return parse(graph, domains=["com.microsoft"], **{name: arrays[name] for name in constants}), feed


def same(text, constants=(), dtypes=("float",), target="orin", **arrays):
    model, feed = call(f"com.microsoft.{text}", constants, dtypes, **arrays)
    check(model, target, **feed)


NONE = '"", '
MASKS = [np.int32([5, 3]), np.int32([5, 4, 0, 1]), np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 1, 0]])]


@pytest.mark.parametrize("mask", [*MASKS, np.int32(floats(2, 3, 5) > -1)])
@pytest.mark.parametrize("causal", [0, 1])
def test_attention(mask, causal):
    arrays = {"x": floats(2, 3, 8), "w": floats(8, 24) / 3, "b": floats(24), "past": floats(2, 2, 2, 2, 4, seed=1)}
    text = f"Attention<num_heads=2, unidirectional={causal}>(x, w, b, mask, past)"
    same(text, "wb", ["float"] * 2, mask=mask, **arrays)


def test_attention_with_unequal_widths_and_a_bias():
    text = 'Attention<num_heads=2, scale=0.3, qkv_hidden_sizes=[4,4,6]>(x, w, b, "", "", extra)'
    same(text, "wb", x=floats(2, 3, 8), w=floats(8, 14), b=floats(14), extra=floats(1, 2, 3, 3))


def test_multi_head_attention():
    q, k, v = (floats(2, 3, 8, seed=seed) for seed in range(3))
    text = 'MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, b, mask, "", past, past)'
    same(text, "b", ["float"] * 3, q=q, k=k, v=v, b=floats(24), mask=MASKS[2], past=floats(2, 2, 2, 4))
    same("MultiHeadAttention<num_heads=2>(q, k, k, b)", "b", q=q, k=floats(2, 2, 5, 4), b=floats(24))


@pytest.mark.parametrize(
    ("count", "cached", "last", "total"),
    [(4, 0, [3, 3], 4), (1, 5, [5, 5], 6), (1, 8, [2, 5], 6), (3, 2, [4], 5)],
    ids=["prompt", "growing cache", "fixed cache", "second prompt"],
)
@pytest.mark.parametrize("more", ["", ", do_rotary=1, local_window_size=2, softcap=2.0"])
def test_group_query_attention(count, cached, last, total, more):
    skip_on_old_onnxruntime("answers differently from later releases with these attributes", more)
    batch = len(last)
    same(
        f'GroupQueryAttention<num_heads=4, kv_num_heads=2{more}>(qkv, "", "", k, v, last, total{", cos, sin" * bool(more)})',
        ["total", "cos", "sin"],
        ["float"] * 3,
        qkv=floats(batch, count, 128),
        **{
            name: floats(batch, 2, cached, 16, seed=seed) * filled(last, count, cached)
            for seed, name in enumerate("kv")
        },
        last=np.int32(last),
        total=np.int32(total),
        cos=np.cos(floats(9, 8)),
        sin=np.sin(floats(9, 8)),
    )


@pytest.mark.parametrize(("attribute", "sinks"), [("", "sinks"), (", smooth_softmax=1", '""'), (", causal=0", '""')])
def test_group_query_attention_with_another_softmax(attribute, sinks):
    skip_on_old_onnxruntime("lacks this attribute", "causal" in attribute)
    text = f'GroupQueryAttention<num_heads=4, kv_num_heads=2{attribute}>(qkv, "", "", "", "", last, total, "", "", "", "", {sinks})'
    same(text, ["total"], ["float"] * 3, qkv=floats(1, 3, 128), last=np.int32([2]), total=np.int32(3), sinks=floats(4))


def test_group_query_attention_with_normalized_queries_and_keys():
    text = f"GroupQueryAttention<num_heads=2, kv_num_heads=1>(qkv, {NONE * 4}last, total, {NONE * 7}a, b)"
    arrays = {
        "qkv": floats(1, 3, 32),
        "last": np.int32([2]),
        "total": np.int32(3),
        "a": floats(8),
        "b": floats(8, seed=1),
    }
    model, feed = call(f"com.microsoft.{text}", ["total", "last"], ["float"] * 3, **arrays)
    verified(model, inputs=feed)


@pytest.mark.parametrize(("count", "causal"), [(1, 0), (1, 1), (3, 0), (3, 1)])
@pytest.mark.parametrize("start", [0, 2])
def test_attention_with_a_shared_past_buffer(count, causal, start):
    skip_on_old_onnxruntime("shares the buffer only for one token", count > 1)
    arrays = {name: floats(2, count, 8, seed=seed) for seed, name in enumerate("qkv")}
    arrays |= {
        "old_k": floats(2, 2, 6, 4),
        "old_v": floats(2, 2, 6, 4, seed=1),
        "b": floats(24),
        "at": np.int32([start]),
    }
    text = f'MultiHeadAttention<num_heads=2, unidirectional={causal}>(q, k, v, b, "", "", old_k, old_v, at, beams)'
    same(text, "b", ["float"] * 3, beams=np.zeros((2, 1, 6), np.int32), **arrays)
    if count == 1:
        text = 'DecoderMaskedMultiHeadAttention<num_heads=2, past_present_share_buffer=1>(q, k, v, "", "", old_k, old_v, at, "", "", b)'
        same(text, "b", ["float"] * 3, **arrays)


@pytest.mark.parametrize("more", ["", ', "", mask, extra'])
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_gives_its_scores(more, causal):
    arrays = {"q": floats(2, 5, 8), "k": floats(2, 5, 8, seed=1), "mask": MASKS[2], "extra": floats(2, 2, 5, 5)}
    same(f"MultiHeadAttention<num_heads=2, unidirectional={causal}>(q, k, k{more})", (), ["float"] * 4, **arrays)


def filled(last, count, cached):
    return (np.arange(cached) <= np.array(last)[:, None] - count)[:, None, :, None]


def test_embedding():
    arrays = {"ids": np.int32([[1, 4, 0], [2, 2, 3]]), "places": np.int32([[2, 0, 1]]), "t": floats(5, 8)}
    text = 'EmbedLayerNormalization<epsilon=1e-5>(ids, "", t, t, "", g, g, "", places)'
    same(text, "tg", ["float", "int32", "float"], g=floats(8), **arrays)


def test_fused_layers():
    same("FusedMatMul<alpha=0.5, transA=1, transBatchB=1>(a, b)", a=floats(2, 4, 3), b=floats(4, 2, 5))
    text = 'FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4], pads=[1,1,1,1]>(x, w, b, z)'
    same(text, "wb", x=floats(1, 2, 4, 4), w=floats(3, 2, 3, 3), b=floats(3), z=floats(1, 3, 4, 4))
    text = 'FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1>(x, w, b)'
    same(text, "wb", x=floats(2, 4), w=floats(3, 4), b=floats(3))
    model, feed = call("SimplifiedLayerNormalization<epsilon=0.1>(x, g)", "g", x=floats(2, 3, 8), g=floats(8))
    check(model, "orin", **feed)


def test_inverse_pivots():
    x = floats(3, 4, 4)
    x[0] = np.eye(4)[[2, 0, 3, 1]]
    same("Inverse(x)", x=x)


STEPS = {"s": np.float32(0.05), "z": np.uint8(121), "t": np.float32(0.0731), "u": np.uint8(99)}


@pytest.mark.parametrize(
    "text",
    [
        "QLinearAdd(a, s, z, b, t, u, t, z)",
        "QLinearMul(a, s, z, b, s, u, t, z)",
        "QLinearSigmoid(a, s, z, t, u)",
        "QLinearLeakyRelu<alpha=0.1>(a, s, z, t, u)",
        "QLinearGlobalAveragePool<channels_last=0>(a, s, z, t, u)",
        "QLinearAveragePool<kernel_shape=[2,2]>(a, s, z, t, u)",
        "QLinearConcat<axis=1>(t, u, a, s, z, b, t, u)",
        "QLinearSoftmax<axis=1, opset=13>(a, s, z, p, u)",
    ],
)
def test_quantized_layers(text):
    a, b = (integers("uint8", 2, 3, 4, 4, seed=seed) for seed in range(2))
    same(text, "sztup", ["uint8"], a=a, b=b, p=np.float32(1 / 256), **STEPS)


def test_quantized_products():
    a, w = integers("uint8", 3, 20), integers("uint8", 20, 20)
    same(
        "QGemm<transB=1>(a, s, z, w, s, u, c, r, z)",
        "szuwcr",
        ["uint8"],
        a=a,
        w=w,
        c=np.int32(range(20)),
        r=np.float32(2),
        **STEPS,
    )
    same("DynamicQuantizeMatMul(x, w, s, u, c)", "sztuwc", x=floats(3, 20), w=w, c=floats(20), **STEPS)
    same("MatMulIntegerToFloat(a, w, s, t, z, u)", "sztuw", a=a, w=w, **STEPS)


@pytest.mark.parametrize("zero_points", ["", ", z"])
def test_weights_of_four_bits(zero_points):
    arrays = {"w": integers("uint8", 5, 3, 8), "s": floats(15), "z": integers("uint8", 10)}
    same(f"MatMulNBits<K=40, N=5, bits=4, block_size=16>(x, w, s{zero_points})", "wsz", x=floats(2, 40), **arrays)


@pytest.mark.parametrize("zero_points", ["", ", z"])
def test_embedding_of_four_bits(zero_points):
    skip_on_old_onnxruntime("reads these zero points differently from later releases", zero_points)
    arrays = {"w": integers("uint8", 5, 24), "s": floats(5, 3), "z": integers("uint8", 5, 2)}
    same(f"GatherBlockQuantized<block_size=16>(w, i, s{zero_points})", "wsz", i=np.array([[4, 0], [1, -1]]), **arrays)


def test_quantized_embedding():
    arrays = {"ids": np.int32([[1, 4, 0]]), "w": integers("uint8", 5, 8), "g": integers("uint8", 8)}
    text = 'QEmbedLayerNormalization<epsilon=1e-5>(ids, ids, w, w, w, g, g, "", s, t, s, t, s, z, u, u, z, z)'
    same(text, "wgsztu", ["float", "int32"], **arrays, **STEPS)


def test_quantized_attention():
    arrays = {"x": integers("uint8", 2, 5, 8), "w": integers("uint8", 8, 24), "b": floats(24), "r": np.float32(0.001)}
    same("QAttention<num_heads=2>(x, w, b, s, r, mask, z, u)", "wbrsztu", mask=MASKS[2], **arrays, **STEPS)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Attention<num_heads=2, past_present_share_buffer=1>(x, w, b)", "attribute past_present_share_buffer"),
        ('Attention<num_heads=2>(x, w, b, "", "", "", b)', "it has 1 more than that"),
        ("FusedMatMul<novel=1>(x, w)", "attribute novel"),
        ('FusedGemm<activation="Novel">(w, w)', "activation Novel"),
        ("BiasGelu<novel=1>(w, b)", "BiasGelu"),
    ],
)
def test_a_form_that_is_not_handled_is_refused(text, reason):
    model, _ = call(f"com.microsoft.{text}", "b", x=floats(2, 3, 24), w=floats(24, 24), b=floats(24))
    with pytest.raises(IllegalModel, match=reason):
        trtc.compile(model, "orin")


@pytest.mark.parametrize("case", corpus_cases("models", ["bert-ort-fused"]))
def test_optimized_bert(case):
    result = trtc.compile(case / "model.onnx", "orin", inputs=corpus_feeds(case))
    assert result.manifest.verification.verified
    assert not any(node.domain for node in result.model.graph)


@pytest.mark.parametrize("target", ["orin", "rtx"])
@pytest.mark.parametrize(
    ("direction", "lengths", "columns"), [("forward", "", ()), ("bidirectional", "", (20,)), ("bidirectional", "n", ())]
)
def test_quantized_lstm(direction, lengths, columns, target):
    ways = 1 + (direction == "bidirectional")
    arrays = {
        "w": integers("int8", ways, 4, 20) // 2,
        "r": integers("int8", ways, 5, 20, seed=1) // 2,
        "b": floats(ways, 40),
        "s": np.abs(floats(ways, *columns)) / 100 + np.float32(0.01),
        "z": np.zeros((ways, *columns), np.int8),
    }
    text = f'DynamicQuantizeLSTM<hidden_size=5, direction="{direction}">(x, w, r, b, {lengths}, h, h, , s, z, s, z)'
    given = {"x": floats(6, 3, 4), "h": floats(ways, 3, 5), "n": np.int32([5, 2, 4])}
    same(text, arrays, ["float"] * 3, target, **arrays, **given)

"""The commonest of onnxruntime's own operators, so that what follows them is understood before they are rewritten."""

from __future__ import annotations

from trtc.analysis.context import Site, infers
from trtc.analysis.facts import Fact
from trtc.ir.dtypes import I32


def _named(ops: str) -> list[str]:
    return [f"com.microsoft.{op}" for op in ops.split()]


@infers(
    "SimplifiedLayerNormalization",
    *_named("BiasAdd BiasGelu FastGelu Gelu Inverse QLinearLeakyRelu QLinearSigmoid QuickGelu RotaryEmbedding"),
)
def like_input(site: Site) -> Fact:
    return Fact(site[0].dtype, site[0].shape)


@infers(*_named("SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def skip_normalization(site: Site) -> list[Fact]:
    result = Fact(site[0].dtype, site[0].shape)
    return [result, Fact(), Fact(), result]


@infers(*_named("EmbedLayerNormalization"))
def embedding(site: Site) -> list[Fact]:
    result = Fact(site[2].dtype, (*site.shape(), site.shape(2)[1]))
    return [result, Fact(I32, site.shape()[:1]), result]


@infers(*_named("Attention"))
def attention(site: Site) -> Fact:
    width = site.attr("qkv_hidden_sizes", [site.shape(1)[1] // 3])[-1]
    return Fact(site[0].dtype, (*site.shape()[:2], width))


@infers(*_named("MatMulNBits DynamicQuantizeMatMul"))
def quantized_linear_layer(site: Site) -> Fact:
    return Fact(site[0].dtype, (*site.shape()[:-1], site.attr("N") or site.shape(1)[-1]))


@infers(*_named("DynamicQuantizeLSTM"))
def quantized_recurrent(site: Site) -> list[Fact]:
    (steps, batch, _), (directions, hidden, _) = site.shape(), site.shape(2)
    state = Fact(site[0].dtype, (directions, batch, hidden))
    return [Fact(site[0].dtype, (steps, directions, batch, hidden)), state, state]

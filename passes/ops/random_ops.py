"""Random operators that a target lacks, made of the ones that it has. They stay random."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from trtc.analysis.dims import Dim
from trtc.analysis.facts import all_known
from trtc.ir.dtypes import F32
from trtc.ir.nodes import attribute, operand
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit

# A GPU's uniform noise can be 0 or 1, and a logarithm must see neither.
_ABOVE_ZERO, _BELOW_ONE = 1e-30, 1 - 2**-24


def _draw(b: Edit, op: str, shape: Sequence[Dim]) -> ir.Value:
    """Standard float32 noise, in the form that every parser reads rightly."""
    if (static := all_known(shape)) is not None:
        return b.reshape(b.op(op, shape=static or (1,)), shape)
    return b.op(f"{op}Like", b.ConstantOfShape(list(shape)))


def _normal(b: Edit, shape: Sequence[Dim]) -> ir.Value:
    noise = _draw(b, "RandomNormal", shape)
    if all(b.program.is_legal(node) for node in b.created if node.op_type.startswith("Random")):
        return noise
    b.program.remove_dead(reversed(b.created))
    pairs = _draw(b, "RandomUniform", [*shape, 2])
    radius, angle = (b.Gather(pairs, index, axis=len(shape)) for index in (0, 1))
    radius = b.Sqrt(b.Mul(b.Log(b.Max(b.Sub(1.0, radius), _ABOVE_ZERO)), -2.0))
    return b.Mul(radius, b.Cos(b.Mul(angle, 2 * math.pi)))


@legalize("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def standard_noise(b: Edit, node: ir.Node) -> Results:
    """Draw standard float32 noise, then scale and cast it."""
    (result,) = node.outputs
    if "Normal" in node.op_type:
        noise, offset, scale = _normal(b, b.shape(result)), attribute(node, "mean"), attribute(node, "scale")
    else:
        noise, offset = _draw(b, "RandomUniform", b.shape(result)), attribute(node, "low")
        scale = attribute(node, "high") - offset
    b.require_legal()
    return b.cast(b.Add(b.Mul(noise, scale), offset), b.fact(result).dtype)


@legalize("Bernoulli")
def bernoulli(b: Edit, node: ir.Node) -> Results:
    """Compare uniform noise with the probability."""
    (chance,), (result,) = node.inputs, node.outputs
    noise = b.Min(_draw(b, "RandomUniform", b.shape(chance)), _BELOW_ONE)
    return b.cast(b.Less(noise, b.Cast(chance, to=F32)), b.fact(result).dtype)


@legalize("Multinomial")
def multinomial(b: Edit, node: ir.Node) -> Results:
    """Sample a class as the largest logit once Gumbel noise is added."""
    (logits,), (batch, classes) = node.inputs, b.shape(node.inputs[0])
    noise = b.Clip(_draw(b, "RandomUniform", [batch, attribute(node, "sample_size"), classes]), _ABOVE_ZERO, _BELOW_ONE)
    noisy = b.Sub(b.Unsqueeze(b.Cast(logits, to=F32), [1]), b.Log(b.Neg(b.Log(noise))))
    return b.cast(b.ArgMax(noisy, axis=2, keepdims=0), ir.DataType(attribute(node, "dtype")))


@legalize("Dropout")
def training_dropout(b: Edit, node: ir.Node) -> Results:
    """Mask with uniform noise. Outside training the ratio is 0, which keeps everything."""
    x, ratio, training = (operand(node, index) for index in range(3))
    if training is None:
        return None
    share = b.Mul(0.5 if ratio is None else b.cast(ratio, F32), b.Cast(training, to=F32))
    kept = b.Not(b.Less(_draw(b, "RandomUniform", b.shape(x)), share))
    return b.Mul(x, b.cast(b.Div(b.Cast(kept, to=F32), b.Sub(1.0, share)), b.fact(x).dtype)), kept

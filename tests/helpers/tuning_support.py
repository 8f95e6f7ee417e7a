"""Models that the tuning rules apply to, and the result of applying them."""

import numpy as np

import trtc
from support import floats, parse
from trtc.backend.tensorrt.builder import BuildOptions
from trtc.backend.tensorrt.building.variant import variant
from trtc.onnx_io.load import load
from trtc.targets import find_target
from trtc.tuning import RULES


def tuned(model, processors=None, rules=RULES, **settings):
    result = trtc.compile(model, "orin", verify=False, **settings)
    options = BuildOptions(tuning=tuple(rules), processors=processors)
    return variant(load(result.model), result.manifest.stages[0], find_target("orin"), options, {})


def encoder(tokens=37, layers=2, masked=False, scale=1):
    """Pre-norm layers of two heads of 32, as a vision transformer has. `scale` is that of the residual stream."""
    lines, weights = ["h0 = Mul(x, scale)"], {"heads": [0, tokens, 2, 32], "whole": [0, tokens, 64], "last": [-1]}
    weights |= {"scale": np.float32(scale), "root": np.float32(0.177), "two": np.float32(2), "eps": np.float32(1e-5)}
    if masked:
        lines.append("mask = Where(keep, zero, lowest)")
        weights |= {"zero": np.float32(0), "lowest": np.finfo(np.float32).min}
    for n in range(layers):
        weights |= {f"w{part}{n}": floats(64, 64, seed=4 * n + at) / 8 for at, part in enumerate("qkvo")}
        lines += [
            f"mean{n} = ReduceMean(h{n}, last)  gap{n} = Sub(h{n}, mean{n})  square{n} = Pow(gap{n}, two)",
            f"var{n} = ReduceMean(square{n}, last)  safe{n} = Add(var{n}, eps)  std{n} = Sqrt(safe{n})  unit{n} = Div(gap{n}, std{n})",
            *(f"{p}{n} = MatMul(unit{n}, w{p}{n})  {p}h{n} = Reshape({p}{n}, heads)" for p in "qkv"),
            f"qt{n} = Transpose<perm = [0, 2, 1, 3]>(qh{n})  kt{n} = Transpose<perm = [0, 2, 3, 1]>(kh{n})",
            f"vt{n} = Transpose<perm = [0, 2, 1, 3]>(vh{n})  qs{n} = Mul(qt{n}, root)  raw{n} = MatMul(qs{n}, kt{n})",
            f"scores{n} = Add(raw{n}, mask)" if masked else f"scores{n} = Identity(raw{n})",
            f"p{n} = Softmax(scores{n})  heard{n} = MatMul(p{n}, vt{n})  back{n} = Transpose<perm = [0, 2, 1, 3]>(heard{n})",
            f"joined{n} = Reshape(back{n}, whole)  o{n} = MatMul(joined{n}, wo{n})  h{n + 1} = Add(h{n}, o{n})",
        ]
    inputs = f"float[n, {tokens}, 64] x" + f", bool[n, 1, 1, {tokens}] keep" * masked
    outputs = f"float[n, {tokens}, 64] h{layers}, float[n, 1, 64] pooled"
    return parse(
        f"g ({inputs}) => ({outputs}) {{ {'  '.join(lines)}  pooled = ReduceMean(h{layers}, across) }}",
        across=[1],
        **weights,
    )


def stem(kernel, stride, pads, side="32"):
    graph = f"g (float[n, 3, {side}, {side}] x) => (y) {{ [stem] y = Conv<strides = [{stride}, {stride}], pads = {pads}>(x, w, b) }}"
    return parse(graph, w=floats(16, 3, kernel, kernel) / kernel, b=floats(16))

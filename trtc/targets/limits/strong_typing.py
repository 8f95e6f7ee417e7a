"""16-bit nodes that TensorRT 10's ONNX parser gives float32 constants, which a strongly typed network refuses.

These follow from the parser's source. Unless a release is known to have mended one, it is assumed of all the later
ones. TensorRT-RTX accepts them.
"""

from __future__ import annotations

from trtc.analysis.context import Site
from trtc.ir.dtypes import BF16, F16
from trtc.runtime.devices import Version
from trtc.targets.limits.predicates import Limit, Releases, given, typed

_is_narrow = typed({F16, BF16})


def _from(first: Version, mended: Version | None = None) -> Releases:
    return lambda each: not each.rtx and first <= each.version and (mended is None or each.version < mended)


def _is_scaled(site: Site) -> bool:
    return bool(given("alpha")(site) or (site.has(2) and given("beta")(site)))


def _lacks_initial_state(site: Site) -> bool:
    return not site.has(5) or (site.node.op_type == "LSTM" and not site.has(6))


# fmt: off
LIMITS = (
    Limit("GRU", _from((10, 2), (10, 4)), typed({F16}), "in float16, the parser computes 1 - z as 0 - z"),
    Limit("RNN GRU LSTM", _from((10, 0)), lambda s: _is_narrow(s) and _lacks_initial_state(s),
          "a 16-bit layer needs its initial state, as the default is float32"),
    Limit("Gemm", _from((10, 0)), lambda s: _is_narrow(s) and _is_scaled(s),
          "a 16-bit Gemm needs alpha=1 and beta=1, as the parser makes them float32"),
    Limit("BatchNormalization", _from((10, 0), (10, 7)), lambda s: len({fact.dtype for fact in s.facts}) > 1,
          "the input and the parameters must have the same type"),
    Limit("Celu", _from((10, 0)), _is_narrow, "a 16-bit input is combined with float32 constants"),
    Limit("IsInf", _from((10, 0)), lambda s: _is_narrow(s) and given("detect_negative", "detect_positive")(s),
          "to detect one sign, a 16-bit input is compared with a float32 zero"),
)
# fmt: on

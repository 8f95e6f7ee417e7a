"""The operators of ai.onnx.ml whose results skl2onnx can declare with a wrong width."""

from __future__ import annotations

from trtc.analysis.context import Site, infers, known
from trtc.analysis.dims import product
from trtc.analysis.facts import Fact, Shape
from trtc.ir.dtypes import F32, I64


def _rows(site: Site) -> Shape:
    return site.shape()[:-1] or (1,)


@infers("ai.onnx.ml.ArrayFeatureExtractor")
def feature_extractor(site: Site) -> Fact:
    return Fact(site[0].dtype, (*_rows(site), product(site.shape(1))))


@infers("ai.onnx.ml.LinearRegressor")
def linear_regressor(site: Site) -> Fact:
    return Fact(F32, (*_rows(site), site.attr("targets", 1)))


@infers("ai.onnx.ml.LinearClassifier")
def linear_classifier(site: Site) -> list[Fact]:
    return [Fact(I64, _rows(site)), Fact(F32, (*_rows(site), len(known(site.attr("classlabels_ints")))))]


@infers("ai.onnx.ml.Normalizer ai.onnx.ml.Scaler")
def scaled(site: Site) -> Fact:
    return Fact(F32, site[0].shape)

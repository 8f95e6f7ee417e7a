"""ONNX's own node tests, as case folders."""

from __future__ import annotations

import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from trtc.bench.models import cache_folder
from trtc.support.arrays import Array

if TYPE_CHECKING:
    from onnx.backend.test.case.test_case import TestCase

_ORDINARY_KINDS = "biuf"  # of numpy's own types, so no strings, bfloat16, float8 or int4
# Their first input is a size, so a profile must give its values.
_SIZED_BY_FIRST = ("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "MelWeightMatrix", "Range")
_OTHER_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview.training")


def node_test_folders() -> list[Path]:
    """One folder a test. Collecting them is slow, so they are kept in the user's cache, by version of ONNX."""
    cache = cache_folder()
    root = cache / f"node-tests-{onnx.__version__}"
    if not root.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            for test in filter(is_ordinary, _collect()):
                write_case(test, Path(scratch, "all", test.name.removeprefix("test_")))
            if not root.is_dir():  # another run may have finished first
                Path(scratch, "all").rename(root)
    return sorted(root.iterdir())


def _collect() -> Sequence[TestCase]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some tests overflow on purpose
        return collect_testcases(None)


def is_ordinary(test: TestCase) -> bool:
    """Whether it tests an inference operator itself, on tensors of ordinary numbers."""
    assert test.model and test.data_sets
    is_training = "training" in test.name or any(node.domain in _OTHER_DOMAINS for node in test.model.graph.node)
    declared = (*test.model.graph.input, *test.model.graph.output)
    if "_expanded" in test.name or is_training or not all(each.type.HasField("tensor_type") for each in declared):
        return False
    dtypes = (onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in declared)
    return all(dtype.kind in _ORDINARY_KINDS and dtype.isbuiltin == 1 for dtype in dtypes)


def write_case(test: TestCase, folder: Path) -> None:
    """Inputs after the first of rank 0 or 1 become constants, as axes, shapes and scales are in real models."""
    assert test.model and test.data_sets
    model = onnx.ModelProto()
    model.CopyFrom(test.model)
    given, wanted = ([_as_array(each) for each in arrays] for arrays in test.data_sets[0])
    feed: dict[str, Any] = {}
    for index, (declared, array) in enumerate(zip(test.model.graph.input, given)):
        if index and array.ndim <= 1:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
            model.graph.input.remove(declared)
        else:
            feed[declared.name] = array
    model.ir_version = max(model.ir_version, 4)  # before that, an initializer had to be an input too
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "feed0.npz", **feed)
    expected: dict[str, Any] = {each.name: array for each, array in zip(model.graph.output, wanted)}
    np.savez(folder / "expected0.npz", **expected)
    is_sized = model.graph.node[0].op_type in _SIZED_BY_FIRST
    shapes = {
        name: dict.fromkeys(("min", "opt", "max"), array.ravel().tolist())
        for name, array in feed.items()
        if is_sized and array.dtype.kind == "i"
    }
    (folder / "case.json").write_text(json.dumps({"idiom": test.name, "shapes": shapes}), encoding="utf-8")


def _as_array(value: object) -> Array:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)

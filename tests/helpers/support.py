"""What the tests share."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime
import pytest

import trtc
from trtc.backend.tensorrt.api import why_cannot_build
from trtc.runtime.host import Reference
from trtc.runtime.tensorrt import has_gpu

ROOT = Path(__file__).parents[2]
CORPUS = Path(os.environ.get("TRTC_CORPUS", ROOT.parent / "shared" / "corpus"))

_cannot_build = why_cannot_build("native")
needs_builder = pytest.mark.skipif(bool(_cannot_build), reason=str(_cannot_build))
HAS_RTX = why_cannot_build("rtx") is None
needs_rtx = pytest.mark.skipif(not HAS_RTX, reason="needs TensorRT-RTX")
_cannot_run = _cannot_build or (None if has_gpu() else "there is no GPU")
needs_gpu = pytest.mark.skipif(bool(_cannot_run), reason=str(_cannot_run))


def parse(graph, opset=18, domains=(), **weights):
    """A model from a graph in ONNX's text syntax. Keyword arguments become initializers."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {graph}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return model


def ops(model):
    """The operator types of an ONNX or onnx-ir model, in order."""
    nodes = model.graph.node if isinstance(model, onnx.ModelProto) else model.graph
    return [node.op_type for node in nodes]


def run(model, **feed):
    """The outputs in onnxruntime, optimizer off."""
    model = ir.to_proto(model) if isinstance(model, ir.Model) else model
    return list(Reference(model, threads=1).run({name: np.asarray(x) for name, x in feed.items()}).values())


def assert_same(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * peak)
        else:
            np.testing.assert_array_equal(got, wanted)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def corpus_cases(kind, names=None):
    """Parameters for the case folders of `idioms` or `models`; one skipped parameter if there is no corpus."""
    if not CORPUS.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"no corpus at {CORPUS}"))]
    folders = [CORPUS / kind / name for name in names] if names else sorted((CORPUS / kind).iterdir())
    return [pytest.param(folder, id=folder.name, marks=pytest.mark.corpus) for folder in folders]


def corpus_feeds(case):
    return [dict(np.load(path)) for path in sorted(case.glob("feed*.npz"))]


def corpus_shapes(case):
    """The case's own profile, as keyword arguments of `trtc.compile`."""
    shapes = json.loads((case / "case.json").read_text()).get("shapes") or {}
    return {
        f"{corner}_shapes": {name: each[corner] for name, each in shapes.items()} for corner in ("min", "opt", "max")
    }


def contents(folder):
    """Everything below `folder`, with the bytes of each file. onnxruntime keeps a `.ses` among temporary files."""
    paths = (path for path in folder.rglob("*") if path.name != ".ses")
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in paths}


def verified(model, target="orin", level="end_to_end", **settings):
    """The result of a compilation whose verification reached just this level, with every rule that fired left in."""
    result = trtc.compile(model, target, **settings)
    found = result.manifest.verification
    assert found.level == level and "left out" not in found.detail, found
    return result


def compiled_alike(model, *feeds, target="orin", expected=None, tolerance=1e-5, verify=True, **settings):
    """Compile, run the folder as a user would, and compare with `expected`, or else with the original's outputs."""
    result = verified(model, target, **settings) if verify else trtc.compile(model, target, verify=False, **settings)
    with tempfile.TemporaryDirectory() as scratch:
        loaded = saved_and_loaded(result, Path(scratch))
        for feed in feeds:
            wanted = run(model, **feed) if expected is None else [np.asarray(each) for each in expected]
            assert_same(list(loaded.run(feed).values()), wanted, tolerance)
    return result


def saved_and_loaded(result, folder):
    result.save(folder / "out")
    return trtc.load(folder / "out", backend="onnxruntime")


def assert_runs_alike(model, loaded, /, **feed):
    assert_same(list(loaded.run({name: np.asarray(x) for name, x in feed.items()}).values()), run(model, **feed))


def skip_on_old_onnxruntime(fault, when=True):
    """1.23 is the last release for Python 3.10, and is no reference for what it gets wrong."""
    if when and onnxruntime.__version__.startswith("1.23."):
        pytest.skip(f"onnxruntime 1.23 {fault}")

"""The whole pipeline against onnxruntime. TRTC_RANDOM_GRAPHS=20000 runs more than the usual 300."""

import os

import numpy as np
import onnx_ir as ir
import pytest
from graphgen import SELECTIONS, Generator
from onnx_ir.passes.common import RemoveUnusedNodesPass

import trtc
from control_support import compiled_ops
from support import needs_rtx
from trtc.onnx_io.forked import guarded
from trtc.pipeline.diagnosis import IllegalModel
from trtc.runtime.host import Reference

COUNT, GROUP = int(os.environ.get("TRTC_RANDOM_GRAPHS", "300")), 50
TARGETS = ("orin", "rtx")


def check_graph(seed, folder):
    generator = Generator(seed)
    model, outputs = generator.generate()
    try:
        trtc.compile(model, TARGETS[seed % 2], inputs=generator.feeds, verify=False).save(folder)
    except IllegalModel:
        if generator.may_be_refused:
            return
        raise
    compiled = trtc.load(folder, backend="onnxruntime")
    for index, feed in enumerate(generator.feeds):
        results = compiled.run(feed)
        for output in outputs:
            tolerance = 0 if output.exact else 1e-4  # the limit of verification itself
            np.testing.assert_allclose(
                results[output.name], output.arrays[index], tolerance, tolerance, err_msg=f"seed {seed}", strict=True
            )


def hides_constraints(node):
    """Its sizes come from data or a ratio of floats, or what it accepts depends on the opset or on onnxruntime."""
    given = {each.name for each in node.attribute if each.i or each.s not in (b"", b"stretch")}
    return node.op_type in (*SELECTIONS, "Split") or given & {"keep_aspect_ratio_policy", "ceil_mode"}


def check_profile(seed):
    """The original must run at each corner of the default profile."""
    generator = Generator(seed)
    model, _ = generator.generate()
    if any(map(hides_constraints, model.graph.node)):
        return
    manifest = trtc.compile(model, TARGETS[seed % 2], verify=False).manifest
    original = guarded(lambda: Reference(model, threads=1))  # some kernels crash on an empty tensor
    extents = {each.name: each for stage in manifest.stages for each in stage.inputs}
    for corner in ("min", "opt"):
        shapes = {name: getattr(extents[name], corner) for name in generator.feeds[0]}
        original.run({name: generator.sample(shapes[name], x.dtype) for name, x in generator.feeds[0].items()})


@pytest.mark.parametrize("first", range(0, COUNT, GROUP))
def test_random_graphs_compile_and_keep_their_answers(first, tmp_path):
    for seed in range(first, first + GROUP):
        check_graph(seed, tmp_path / "out")


@pytest.mark.parametrize("first", range(0, COUNT, GROUP))
def test_random_graphs_run_at_the_corners_of_their_default_profiles(first):
    for seed in range(first, first + GROUP // 2):
        check_profile(seed)


@pytest.mark.parametrize("seed", range(10))
def test_the_same_input_gives_the_same_bytes(seed, tmp_path):
    model, _ = Generator(seed).generate()
    for folder in ("a", "b"):
        trtc.compile(model, "orin", verify=False).save(tmp_path / folder)
    assert [path.read_bytes() for path in sorted((tmp_path / "a").iterdir())] == [
        path.read_bytes() for path in sorted((tmp_path / "b").iterdir())
    ]


@needs_rtx
@pytest.mark.parametrize("seed", range(280, 290))
def test_random_graphs_build_both_ways(seed):
    generator = Generator(seed)
    # No builder sees a dead node, and onnxruntime would run it at the profile's maximum: a cubic Resize takes minutes.
    model = RemoveUnusedNodesPass()(ir.from_proto(generator.generate()[0])).model
    compiled_ops(model, generator.feeds, "rtx")

import functools

import onnx_ir as ir
import pytest
from converter_cases import CASES, REWRITTEN

import trtc
from support import needs_builder
from trtc.backend.tensorrt.api import load_api
from trtc.backend.tensorrt.network import CONVERTERS, Network
from trtc.backend.tensorrt.prepare import prepare, rewrites_of
from trtc.bench.harness import Trial, answers, judge, judge_in, write_folder
from trtc.ir.nodes import walk
from trtc.onnx_io.emit import emit
from trtc.onnx_io.lift import lift
from trtc.onnx_io.load import load
from trtc.runtime.devices import installed_releases
from trtc.runtime.host import Reference
from trtc.runtime.manifest import read_manifest
from trtc.runtime.tensorrt import has_gpu
from trtc.support.compare import compare
from trtc.targets import find_target
from trtc.targets.operators import SINCE

STATIC = ("reshapes", "slices", "pads", "uneven_pools", "cumulative", "lstm_in_full", "counted_loop")
VARIANTS = [pytest.param(name, False, id=name) for name in CASES | REWRITTEN]
VARIANTS += [pytest.param(name, True, id=f"{name}-static") for name in STATIC]
# On TensorRT-RTX every node of these becomes layers directly, so only a GPU can check their values.
NOT_DECOMPOSED = (
    "activations", "branches", "bytes", "casts", "counted_loop", "cumulative", "empty", "fractional_resize", "gathers",
    "grid_samples", "half", "hyperbolic", "large_numbers", "logic", "pads", "passthrough", "quantized", "random",
    "resizes", "reverse_sequence", "rounding", "scan", "scatters", "shape_tensors", "slices", "stft", "top_k_computed",
    "trigonometry", "volumes", "while_loop",
)  # fmt: skip


def case_folder(name, folder, static=False):
    """Skips if the installed release lacks an operator. A form that only its parser gets wrong is still converted."""
    case, release = (CASES | REWRITTEN)[name], installed_releases()[0]
    if release.version < case.since:
        pytest.skip(f"{release} lacks this form")
    for node in walk((program := lift(case.model(), find_target("native"))).graph):
        if (illegality := program.why_illegal(node)) and illegality.is_missing:
            pytest.skip(f"{release} has no {node.op_type}")
    return case.write(folder / name, static)


def test_every_legal_operator_can_be_converted():
    assert {op for op in SINCE if op not in CONVERTERS and not rewrites_of(op)} == set()
    assert CONVERTERS.keys() - SINCE.keys() == {"*"}  # that of plugins


def test_every_legal_operator_has_a_case():
    used = {node.op_type for case in CASES.values() for node in ir.from_proto(case.model()).graph.all_nodes()}
    assert SINCE.keys() - used == set()


@needs_builder
@pytest.mark.skipif(has_gpu(), reason="test_engine_agrees builds these too")
@pytest.mark.parametrize(("name", "static"), VARIANTS)
def test_builds(name, static, tmp_path, worker):
    verdict = judge_in(
        worker, Trial(case_folder(name, tmp_path, static), "direct", "native", compiles=name in REWRITTEN)
    )
    assert verdict.status == "built", verdict.detail


@pytest.mark.gpu
@needs_builder
@pytest.mark.skipif(not has_gpu(), reason="there is no GPU")
@pytest.mark.parametrize("way", ["direct", "parser"])
@pytest.mark.parametrize(("name", "static"), VARIANTS)
def test_engine_agrees(name, static, way, tmp_path, worker):
    """Through the parser, this tests the target tables: what they call legal must come out right."""
    trial = Trial(case_folder(name, tmp_path, static), way, "native", compiles=way == "parser" or name in REWRITTEN)
    verdict = judge_in(worker, trial)
    assert verdict.status == "ok", verdict.detail


@needs_builder
@pytest.mark.parametrize("name", CASES)
def test_decompositions_agree(name, tmp_path, monkeypatch):
    """Many converters decompose their operator into simpler ones, and that much can be run without a GPU."""
    case, decomposed = case_folder(name, tmp_path), []

    def recording(converter, net, b, node):
        results = converter(net, b, node)
        pairs = zip(node.outputs, results if isinstance(results, (list, tuple)) else [results])
        # A graph's outputs come from an Identity, which is no decomposition.
        decomposed.extend((old, new) for old, new in pairs if isinstance(new, ir.Value) and not old.is_graph_output())
        return results

    for op, converter in CONVERTERS.items():
        monkeypatch.setitem(CONVERTERS, op, functools.partial(recording, converter))
    api = load_api(installed_releases()[0])
    write_folder(Trial(case, "direct", "native", compiles=False), tmp_path / "out")
    inputs = read_manifest(tmp_path / "out").stages[0].inputs
    program = prepare(load(case / "model.onnx"), inputs, find_target("native"))
    Network(api, api.create_network(), program).define()
    is_compared = any(old.uses() for old, _ in decomposed)
    assert is_compared == (name not in NOT_DECOMPOSED) or not api.release.rtx, "bring NOT_DECOMPOSED up to date"
    if not is_compared:
        pytest.skip("nothing is decomposed, so the model would be compared with itself")
    for old, new in decomposed:
        old.replace_all_uses_with(new)
    program.graph.sort()
    program.target = None
    result = Reference(ir.to_proto(emit(program)), threads=1)
    for feed, expected in answers(case):
        difference = compare(expected, result.run(feed))
        assert difference.agrees, difference.detail


@pytest.mark.parametrize("name", REWRITTEN)
def test_forms_that_a_builder_got_wrong_are_rewritten(name, tmp_path):
    case = REWRITTEN[name].write(tmp_path / name)
    assert trtc.check(case / "model.onnx", "orin").fixed
    verdict = judge(Trial(case, "onnx", "orin"), tmp_path)
    assert verdict.status == "ok", verdict.detail

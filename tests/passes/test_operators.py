import re

import numpy as np
import onnx
import pytest
from operator_cases import CASES

import trtc
from support import (
    ROOT,
    assert_same,
    compiled_alike,
    corpus_cases,
    floats,
    needs_builder,
    ops,
    parse,
    run,
    skip_on_old_onnxruntime,
)
from trtc.bench.harness import PASSED, Trial, judge, judge_in
from trtc.onnx_io.lift import lift
from trtc.pipeline.operator_table import operator_table
from trtc.reference.inputs import guesses, input_roles, input_specs

WRONG_IN_1_23 = ("ngrams", "pad_cut_past_the_data", "pools_dilated", "stft")
# Those with a loop, or for a limit that only a real builder showed.
BUILT = ("conv_transpose_output_shape", "pools_past_the_end", "scatter_elements", "selection_on_outer_axes", "pads")


@pytest.mark.parametrize("name", CASES)
def test_answers_are_unchanged(name, tmp_path):
    skip_on_old_onnxruntime("gets this form wrong", name in WRONG_IN_1_23)
    verdict = judge(Trial(CASES[name].write(tmp_path / name), "onnx", "orin"), tmp_path)
    assert verdict.status == "ok", verdict.detail


@needs_builder
@pytest.mark.parametrize("name", BUILT)
def test_the_stock_parser_takes_the_result(name, tmp_path, worker):
    verdict = judge_in(worker, Trial(CASES[name].write(tmp_path / name), "parser", "native"))
    assert verdict.status in PASSED, verdict.detail


@pytest.mark.parametrize("target", ["orin", "rtx"])
@pytest.mark.parametrize("case", corpus_cases("idioms"))
def test_corpus_idiom(case, target, tmp_path):
    verdict = judge(Trial(case, "onnx", target), tmp_path)
    if target == "orin" and case.name in ("matmul-int64", "bitshift-unsigned"):
        assert verdict.status == "refused" and "32 bits" in verdict.detail
        return
    assert verdict.status == "ok", verdict.detail


def test_the_documented_table_is_current():
    page = (ROOT / "docs" / "operators.md").read_text()
    documented = re.search(r"as of onnx (\d+\.\d+)", page)[1]
    if not onnx.__version__.startswith(f"{documented}."):
        pytest.skip(f"the page lists the operators of onnx {documented}")
    assert operator_table() in page, "paste the output of `trtc targets --operators` into docs/operators.md"


def largest_tensor(model):
    program = lift(model)
    sizes = (program.fact(value).size for node in program.nodes() for value in node.outputs)
    return max(size for size in sizes if isinstance(size, int))


def test_scatter_of_many_edges_needs_little_memory():
    model = parse("""g (float[10000, 2] x, int64[100000, 1] i, float[100000, 2] u) => (float[10000, 2] y) {
        y = ScatterND <reduction="add"> (x, i, u) }""")
    edges = np.random.default_rng(0).integers(0, 10_000, (100_000, 1))
    edges[::3] = 7
    result = compiled_alike(
        model, {"x": floats(10_000, 2), "i": edges, "u": floats(100_000, 2)}, tolerance=1e-4, verify=False
    )
    assert largest_tensor(result.model) < 3 * 100_000


@pytest.mark.parametrize("rows", [4, 3_000_000])
def test_scatter_keeps_infinities_in_their_own_row(rows):
    model = parse(f"""g (float[{rows}] x, int64[4] i, float[4] u) => (float[{rows}] y) {{
        y = ScatterElements <reduction="add"> (x, i, u) }}""")
    compiled_alike(
        model, {"x": floats(rows), "i": np.array([1, -1, 1, 2]), "u": np.float32([np.inf, np.nan, 1, 2])}, verify=False
    )


@pytest.mark.parametrize(("target", "largest"), [("orin", 1), ("nano", 0)])
def test_large_top_k_keeps_the_order_of_ties_and_infinities(target, largest):
    text = (
        f"g (float[9000, 2] x) => (float[?, 2] y, int64[?, 2] i) {{ y, i = TopK <axis=0, largest={largest}> (x, k) }}"
    )
    x = np.round(floats(9000, 2))
    x[::3], x[1::3] = -np.inf, np.inf
    compiled_alike(parse(text, k=[8000]), {"x": x}, target=target, verify=False)


def test_dft_of_a_long_signal_that_varies_needs_little_memory():
    model = parse("g (float[1, t, 1] x) => (float[1, ?, 2] y) { y = DFT <onesided=1> (x) }", 17)
    result = trtc.compile(model, "orin", dims={"t": "1:16000"}, verify=False).model
    assert largest_tensor(result) < 20 * 16_000
    for length in (1, 777, 16_000):
        x = floats(1, length, 1)
        spectrum = np.fft.rfft(x[..., 0].astype(np.float64))
        assert_same(run(result, x=x), [np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)])


@pytest.mark.parametrize("length", [1500, 1031])
def test_long_dft_verifies_though_onnxruntime_is_coarse(length):
    model = parse(f"g (float[n, {length}, 2] x) => (float[n, {length}, 2] y) {{ y = DFT <inverse=1> (x) }}", 17)
    verification = trtc.compile(model, "orin").manifest.verification
    assert verification.largest_error < 1e-5, verification


@pytest.mark.skipif(not onnx.defs.has("Log1p"), reason="the installed onnx is too old")
@pytest.mark.parametrize(("op", "exact"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
def test_small_values_keep_their_digits(op, exact):
    x = np.float32([0, 1e-30, -1e-8, 0.062, -0.062, 0.063, -0.9, 20, np.inf])
    result = trtc.compile(parse(f"g (float[9] x) => (float[9] y) {{ y = {op}(x) }}", 29), "orin").model
    np.testing.assert_allclose(run(result, x=x)[0], exact(x), rtol=2e-6)


def test_generated_divisors_hold_no_zero():
    program = lift(parse("g (int32[50, 2] x, int32[50, 2] d) => (int32[50, 2] y) { y = Div(x, d) }"))
    (specs,) = input_specs(program, input_roles(program))
    assert all(feed["d"].all() for feed in guesses(specs, seed=0))


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_takes_no_regions(ratio):
    model = parse(f"""g (float[1, 2, 5, 5] x, float[r, 4] boxes, int64[r] i) => (float[r, 2, 1, 1] y) {{
        y = RoiAlign <sampling_ratio={ratio}> (x, boxes, i) }}""")
    feed = {"x": floats(1, 2, 5, 5), "boxes": floats(0, 4), "i": np.zeros(0, np.int64)}
    compiled_alike(model, feed, inputs=feed, verify=False)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_cubic_grid_sample_where_there_is_no_layer(padding):
    model = parse(f"""g (float[2, 2, 4, 5] x, float[2, 6, 6, 2] grid) => (float[2, 2, 6, 6] y) {{
        y = GridSample <mode="bicubic", padding_mode="{padding}"> (x, grid) }}""")
    compiled_alike(model, {"x": floats(2, 2, 4, 5), "grid": floats(2, 6, 6, 2)}, target="nano")


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ('y = Resize <mode="linear", axes=[2, 3]> (x, , scales)', "Resize"),
        ("y = MaxPool <kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1> (x)", "MaxPool"),
        ('y = ConvTranspose <auto_pad="SAME_UPPER", strides=[2, 2]> (x, w)', "ConvTranspose"),
    ],
)
def test_a_layer_is_kept_where_it_is_right(body, kept):
    model = parse(
        f"g (float[1, 2, h, w_] x) => (float[1, 2, ?, ?] y) {{ {body} }}",
        scales=np.float32([2, 3]),
        w=floats(2, 2, 3, 3),
    )
    feed = {"x": floats(1, 2, 6, 7)}
    assert ops(compiled_alike(model, feed, inputs=feed, verify=False).model) == [kept]

"""What trained models are used for stays the same in their fp16 engines, on real inputs."""

import numpy as np
import pytest

import trtc
from support import needs_gpu, run
from trtc.backend.tensorrt import build_folder
from trtc.bench.models import fetch
from trtc.bench.samples import SAMPLES
from trtc.runtime.host import Reference

pytestmark = [pytest.mark.download, pytest.mark.gpu, needs_gpu]

NEAR_TIE = 0.1  # between two logits


def in_fp16(name, folder, fit=dict, **settings):
    """The loaded engines, and the inputs."""
    if name != "piper":
        pytest.importorskip("transformers")
    feed = fit(SAMPLES[name]())
    trtc.compile(fetch(name), "native", precision="fp16", inputs=feed, **settings).save(folder / name)
    build_folder(folder / name, inputs=feed, disable="tuning")
    return trtc.load(folder / name, "tensorrt"), feed


def assert_same_choices(expected, actual):
    """Of logits along the last axis."""
    chosen = np.take_along_axis(expected, actual.argmax(-1)[..., None], -1)[..., 0]
    print(f"{np.count_nonzero(chosen < expected.max(-1))} of {chosen.size} choices differ")
    assert (expected.max(-1) - chosen).max() < NEAR_TIE


def test_piper_keeps_its_length_and_30_db(tmp_path):
    engines, feed = in_fp16("piper", tmp_path, dims={"batch_size": 1})
    audio, (expected,) = engines.run(feed)["output"], run(fetch("piper"), **feed)
    assert audio.shape == expected.shape and engines.manifest.accuracy.multiply_adds > 0.5
    assert 10 * np.log10(np.sum(expected**2) / np.sum((audio - expected) ** 2)) >= 30


def test_smollm2_picks_the_same_greedy_tokens(tmp_path):
    """At one shape, as 8.5 takes over 20 minutes to build it for many. No token attends to the padding after it."""
    prompt, steps = 48, 16

    def padded(feed):
        return {"input_ids": np.pad(feed["input_ids"][:4, :prompt], [(0, 0), (0, steps)])}

    engines, feed = in_fp16("smollm2", tmp_path, padded, dims={"batch": 4, "tokens": prompt + steps})
    assert engines.manifest.accuracy.fp16_layers >= 0.9 * engines.manifest.accuracy.layers
    original = Reference(fetch("smollm2"))
    for at in range(prompt, prompt + steps):
        expected, actual = (each.run(feed)["logits"][:, at - 1] for each in (original, engines))
        assert_same_choices(expected, actual)
        feed["input_ids"][:, at] = expected.argmax(-1)


def test_detr_finds_the_same_objects(tmp_path):
    engines, feed = in_fp16("detr-resnet-50", tmp_path, dims={"batch": (1, 16, 16)})
    assert engines.manifest.accuracy.fp16_layers >= 0.9 * engines.manifest.accuracy.layers
    expected, actual = Reference(fetch("detr-resnet-50")).run(feed), engines.run(feed)

    def scores(outputs):
        """The last class is "no object"."""
        return (np.exp(outputs["logits"]) / np.exp(outputs["logits"]).sum(-1, keepdims=True))[..., :-1]

    found = np.maximum(scores(expected), scores(actual)).max(-1) > 0.7
    score_gap = np.abs(scores(expected) - scores(actual))[found].max()
    box_gap = np.abs(expected["pred_boxes"] - actual["pred_boxes"])[found].max()
    print(f"{found.sum()} detections; scores are within {score_gap:.2g}, and boxes within {box_gap:.2g}")
    assert found.sum() > 10 and score_gap < 0.05 and box_gap < 0.01


def test_ppocr_reads_the_same_text(tmp_path):
    engines, feed = in_fp16("ppocr-rec", tmp_path)
    (expected,), (actual,) = run(fetch("ppocr-rec"), **feed), engines.run(feed).values()
    assert_same_choices(np.log(expected + 1e-30), actual)

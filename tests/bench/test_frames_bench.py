"""`python -m trtc.bench frames`."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from image_support import MEAN, STD, convolution, pixels
from support import needs_gpu

pytest.importorskip("cv2")


@pytest.mark.parametrize(
    "flags", [["-t", "orin", "--backend", "onnxruntime"], pytest.param([], marks=[needs_gpu, pytest.mark.gpu])]
)
def test_the_paths_agree_and_each_is_timed(tmp_path, flags):
    onnx.save(convolution(), tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", x=((pixels(2, 16, 24, 3) / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype("f4"))
    command = [sys.executable, "-m", "trtc.bench", "frames", tmp_path / "model.onnx", "-o", tmp_path / "out", *flags]
    subprocess.run([*command, "--frame", "45x80", "--large-batch", "2", "--runs", "2"], check=True)
    results = json.loads((tmp_path / "out/results.json").read_text())
    figures = {(each["table"], each["column"]): each["value"] for each in results["figures"]}
    assert figures["the usual path, batch 2", "agreement with trtc"] > 35, results["notes"]
    usual, ours, gain = (
        figures["frames a second, batch 1", each] for each in ("usual path", "trtc from frames", "gain")
    )
    assert gain == pytest.approx(ours / usual)

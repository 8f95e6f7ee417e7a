"""`--image frames`: an engine that prepares images itself."""

import numpy as np
import pytest

import trtc
from image_support import MEAN, STD, convolution, identity, pixels, saved
from support import assert_same, floats, needs_builder, needs_gpu, ops, run, saved_and_loaded, verified
from trtc.errors import UsageError, VerificationError
from trtc.onnx_io import frames
from trtc.runtime.images.prepare import from_frames


@pytest.mark.parametrize(
    ("pad", "left"), [(0, ["Cast", "Transpose", "Conv", "Relu"]), (1, ["Cast", "Transpose", "Sub", "Conv", "Relu"])]
)
def test_the_mean_is_folded_only_where_nothing_is_padded(tmp_path, pad, left):
    model, given = convolution(pad=pad), pixels(2, 16, 24, 3)
    result = verified(model, image="imagenet,frames=bgr")
    assert ops(result.model) == left
    normalized = ((given[..., ::-1] / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)
    assert_same([saved_and_loaded(result, tmp_path).run({"x": given})["y"]], run(model, x=normalized))


@pytest.mark.parametrize(
    ("image", "model", "settings"),
    [
        ("imagenet,crop=30,frames=72x128:bgra", convolution(), {}),
        ("clip,crop,bicubic,frames=50x31", convolution(pad=0), {}),
        ("letterbox,antialias,bgr,frames=90x40", convolution("n, 3, h, w"), {"image": "size=16x24"}),
        ("letterbox=0,frames=9x40:float", convolution("1, 3, 16, 24"), {"batch": "1:2:4"}),
        ("imagenet,frames=40x40", convolution("1, 16, 24, 3", before="t = Transpose<perm = [0, 3, 1, 2]>(x)"), {"batch": "1:4"}),
        ("mean=0.5,std=0.5,frames=33x21", convolution("n, 1, 8, 8", 0, 1), {"target": "rtx"}),
        ("imagenet,letterbox,frames=33x21", identity("3, 8, 8"), {"target": "nano"}),
        ("imagenet,frames", convolution(before="t = Cast<to = 1>(x)", dtype="float16"), {}),
    ],
)  # fmt: skip
def test_the_engine_prepares_as_the_host_does(tmp_path, image, model, settings):
    settings = {**settings, "image": [image, settings.get("image", "")]}
    loaded = saved_and_loaded(verified(model, **settings), tmp_path)
    described = loaded.manifest.image
    path = saved(tmp_path / "a.png", pixels(*described.frames.size, 3))
    on_host = trtc.compile(model, "orin", verify=False, image=[image.split(",frames")[0], settings["image"][1]])
    (frame,), (feed,) = trtc.read_feeds(loaded.manifest, path), trtc.read_feeds(on_host.manifest, path)
    assert frame["x"].dtype == described.frames.dtype
    assert_same(list(loaded.run(frame).values()), run(model, **feed), 1e-3 if described.dtype == "float16" else 1e-5)


def test_verification_notices_a_wrong_preparation(monkeypatch):
    monkeypatch.setitem(frames._FILTERS, "linear", {"mode": "nearest"})
    with pytest.raises(VerificationError):
        trtc.compile(convolution(), "orin", image="frames=40x40")


@pytest.mark.parametrize("fit", ["stretch", "crop", "crop=28"])
def test_an_image_of_another_size_shows_the_same_part(tmp_path, fit):
    rows, columns = np.mgrid[:250, :120]
    path = saved(tmp_path / "a.png", np.dstack([rows, 2 * columns, rows]).astype(np.uint8))
    plain, framed = (trtc.compile(convolution(), "orin", verify=False, image=fit + more).manifest for more in ("", ",frames=180x320"))  # fmt: skip
    (feed,), (frame,) = trtc.read_feeds(plain, path), trtc.read_feeds(framed, path)
    np.testing.assert_allclose(from_frames(framed.image, framed.image.frames, frame["x"]), feed["x"], atol=0.02)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_normalized_input_does_not_pass_for_pixels(tmp_path, precision):
    result = trtc.compile(convolution(), "orin", image="imagenet,deepstream", precision=precision)
    loaded = saved_and_loaded(result, tmp_path)
    loaded.run({"x": np.full((1, 3, 16, 24), 255, np.float32)})
    with pytest.raises(UsageError, match="normalizes images itself"):
        loaded.run({"x": floats(1, 3, 16, 24)})


def test_a_model_that_takes_bytes_needs_no_frames():
    with pytest.raises(UsageError, match="takes floats"):
        trtc.compile(identity("1, 8, 8, 3", "uint8"), "orin", image="frames=16x16")


@needs_builder
@pytest.mark.parametrize("parser", [False, True])
def test_it_builds(tmp_path, parser):
    from trtc.backend.tensorrt import build_folder

    trtc.compile(convolution(), "native", image="imagenet,letterbox,frames=72x128:bgr", precision="fp16").save(tmp_path)
    (stage,) = build_folder(tmp_path, parser=parser, quick=True).stages
    assert stage.ports[0].dtype == "uint8"


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("image", "precision", "tolerance"),
    [("imagenet,crop=30,frames=720x1280:bgr", "fp32", 1e-3), ("letterbox,frames=72x128:rgba", "fp16", 1e-2)],
)
def test_an_engine_takes_frames(tmp_path, image, precision, tolerance):
    model = convolution(pad=int(precision == "fp32"))
    manifest = trtc.compile(model, "native", image=image, precision=precision).save(tmp_path, engines=True)
    described = manifest.image
    given = pixels(3, *described.frames.size, described.frames.depth)
    expected = run(model, x=from_frames(described, described.frames, given))
    assert_same([trtc.load(tmp_path, "tensorrt").run({"x": given})["y"]], expected, tolerance)
    assert not manifest.stages[0].repairs

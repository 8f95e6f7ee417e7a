"""`--deepstream`."""

import configparser

import numpy as np
import pytest

import trtc
from image_support import MEAN, STD, convolution, identity, pixels, saved_model
from support import assert_same, needs_rtx, parse, run
from trtc.cli import main
from trtc.errors import TrtcError


def properties(folder):
    parser = configparser.ConfigParser()
    parser.read(folder / "config_nvinfer.txt")
    return dict(parser["property"])


def as_nvinfer_feeds(config, rgb):
    ordered = rgb[..., ::-1] if config["model-color-format"] == "1" else rgb
    values = float(config["net-scale-factor"]) * (ordered - np.array(config["offsets"].split(";"), float))
    return (values if config["network-input-order"] == "1" else values.transpose(0, 3, 1, 2)).astype(np.float32)


@pytest.mark.parametrize(
    ("image", "prepare"),
    [
        ("imagenet", lambda x: (x / 255 - MEAN) / STD),
        ("bgr,mean=104,117,123,std=2", lambda x: (x[..., ::-1] - np.array([104, 117, 123])) / 2),
        ("letterbox,bgr,frames", lambda x: x[..., ::-1] / 255),
    ],
)
def test_what_nvinfer_feeds_gives_the_originals_outputs(tmp_path, image, prepare):
    out, given = tmp_path / "out", pixels(2, 16, 24, 3)
    flags = ["-t", "orin", "-o", str(out), "--image", image, "--deepstream", "--batch", "1:4"]
    assert main(["compile", saved_model(tmp_path, convolution()), *flags]) == 0
    config = properties(out)
    assert (config["infer-dims"], config["batch-size"], config["model-engine-file"]) == ("3;16;24", "4", "model.engine")
    assert config["maintain-aspect-ratio"] == config["symmetric-padding"] == str(int("letterbox" in image))
    found = trtc.load(out, "onnxruntime").run({"x": as_nvinfer_feeds(config, given)})
    assert_same([found["y"]], run(convolution(), x=prepare(given).transpose(0, 3, 1, 2).astype(np.float32)))


def test_channels_last_and_a_guess_that_says_so(tmp_path):
    trtc.compile(identity("1, 6, 8, 3"), "orin").save(tmp_path)
    assert any("guess" in each for each in trtc.write_nvinfer(tmp_path).notes)
    assert [properties(tmp_path)[key] for key in ("infer-dims", "network-input-order", "batch-size")] == [
        "3;6;8",
        "1",
        "1",
    ]


def test_nvinferserver_gets_the_preparation_too(tmp_path):
    flags = ["-t", "orin", "-o", str(tmp_path / "out"), "--image", "bgr,mean=9,letterbox", "--deepstream"]
    assert main(["compile", saved_model(tmp_path, convolution()), *flags, "--triton", str(tmp_path / "repo")]) == 0
    text = (tmp_path / "repo/m/config_nvinferserver.txt").read_text()
    assert all(each in text for each in ("IMAGE_FORMAT_BGR", "offsets: [9.0, 9.0, 9.0]", "maintain_aspect_ratio: 1"))
    assert properties(tmp_path / "out")["offsets"] == "9.0;9.0;9.0"


@needs_rtx
def test_a_build_keeps_it_and_an_edit_is_never_lost(tmp_path, capsys):
    out = tmp_path / "out"
    compiling = ["compile", saved_model(tmp_path, convolution()), "-t", "rtx", "-o", str(out), "--emit", "onnx"]
    assert main([*compiling, "--deepstream"]) == main([*compiling, "--deepstream"]) == 0
    assert main(["build", str(out), "--quick", "--deepstream"]) == 0
    assert (out / properties(out)["model-engine-file"]).is_file()
    (out / "config_nvinfer.txt").write_text("mine")
    assert main(compiling) == 2
    with pytest.raises(TrtcError, match="has been changed"):
        trtc.write_nvinfer(out)
    assert (out / "config_nvinfer.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("model", "image", "message"),
    [
        (convolution(), "crop", "cannot crop"),
        (convolution(), "imagenet", "one scale for all channels"),
        (convolution(), "frames", "feeds float32"),
        (parse("g (float[1, 3, 8, 8] x) => (float[24, 8] y) { y = Flatten<axis = 3>(x) }"), "rgb", "first axis"),
    ],
)
def test_what_it_would_feed_wrongly_is_refused(tmp_path, model, image, message):
    trtc.compile(model, "orin", image=image, verify=False).save(tmp_path)
    with pytest.raises(TrtcError, match=message):
        trtc.write_nvinfer(tmp_path)
    assert not (tmp_path / "config_nvinfer.txt").exists()

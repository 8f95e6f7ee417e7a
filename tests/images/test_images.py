"""`--image`: describing an input, and reading files by that."""

import numpy as np
import pytest
from PIL import Image

import trtc
from image_support import MEAN, STD, convolution, identity, pixels, saved, saved_model
from support import assert_same, parse, run
from trtc.cli import main
from trtc.errors import UsageError


def described(image, shape="n, 3, 16, 24", dtype="float", **settings):
    return trtc.compile(identity(shape, dtype), "orin", image=image, verify=False, **settings).manifest


def prepared(path, image, *declared, **settings):
    (feed,) = trtc.read_feeds(described(image, *declared, **settings), path)
    return feed["x"]


def resized(array, height, width, resample=Image.BILINEAR):
    planes = (Image.fromarray(each.astype(np.float32)) for each in array.transpose(2, 0, 1))
    return np.stack([np.asarray(each.resize((width, height), resample)) for each in planes])


@pytest.mark.parametrize(
    "image",
    [
        "imagenet,crop=32",
        ["imagenet", "crop=32"],
        "mean = 0.485, 0.456, 0.406  std=0.229,0.224,0.225\tCROP=32\r\n",
        "mean=123.675,116.28,103.53,std=58.395,57.12,57.375,crop=32,size=16x24,rgb,input=x",
        {"mean": MEAN, "std": list(STD), "crop": 32, "size": (16, 24), "bgr": False},
    ],
)
def test_spellings_of_one_description(image):
    found = described(image).image
    assert (found.mean, found.deviation) == ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
    assert (found.layout, found.size, found.channels, found.fit, found.shorter) == ("NCHW", [16, 24], "rgb", "crop", 32)


@pytest.mark.parametrize(
    ("image", "shape", "message"),
    [
        ("leterbox", "1, 3, 8, 8", 'did you mean "letterbox"'),
        ("crop,letterbox", "1, 3, 8, 8", "choose one"),
        ("mean=1,2", "1, 3, 8, 8", "one for each of 3"),
        ("mean=nan", "1, 3, 8, 8", "one for each of 3"),
        ("std=0", "1, 3, 8, 8", "above 0"),
        ("imagenet,mean=0", "1, 3, 8, 8", "give it or them"),
        ("size=9", "1, 3, 8, 8", "does not fit"),
        ("size", "1, 3, 8, 8", "needs a value"),
        ("crop=4", "1, 3, 8, 8", "from 8 to"),
        ("letterbox=300", "1, 3, 8, 8", "from 0 to 255"),
        ("frames=yuv", "1, 3, 8, 8", 'cannot be "yuv"'),
        ("frames=0x4", "1, 3, 8, 8", "from 1 to"),
        ("bgr", "1, 1, 8, 8", "has 1"),
        ("input=z", "1, 3, 8, 8", 'no input "z"'),
        ("rgb", "1, 3, h, w", "give its size"),
        ("size=8", "a, b, d, e", "nchw or nhwc"),
        ("rgb", "1, 5, 8, 8", "1 or 3 channels"),
    ],
)
def test_a_bad_description_is_refused(image, shape, message):
    with pytest.raises(UsageError, match=message):
        described(image, shape)


@pytest.mark.parametrize(("word", "resample"), [("antialias", Image.BILINEAR), ("bicubic", Image.BICUBIC)])
def test_a_centre_crop_is_pillows(tmp_path, word, resample):
    found = prepared(saved(tmp_path / "a.png", given := pixels(90, 141, 3)), f"imagenet,crop=30,{word}")
    window = resized(given, 30, 47, resample).clip(0, 255)[:, 7:23, 12:36]
    assert_same([found[0]], [((window / 255 - MEAN[:, None, None]) / STD[:, None, None]).astype(np.float32)], 1e-4)


def test_the_default_filter_is_onnxs_linear(tmp_path):
    given = pixels(53, 11, 3)
    resize = parse(
        'g (float[1, 3, 53, 11] x) => (float[] y) { y = Resize<mode = "linear">(x, , , s) }', s=[1, 3, 16, 24]
    )
    expected = run(resize, x=given.transpose(2, 0, 1)[None].astype(np.float32))
    assert_same([prepared(saved(tmp_path / "a.png", given), "range=255")], expected)


def test_a_letterbox_in_bgr_bytes_with_channels_last(tmp_path):
    given = pixels(16, 11, 3)
    expected = np.pad(given[..., ::-1], [(0, 0), (6, 7), (0, 0)], constant_values=114)[None]
    assert_same([prepared(saved(tmp_path / "a.png", given), "letterbox,bgr", "1, 16, 24, 3", "uint8")], [expected])


def test_files_as_people_save_them(tmp_path):
    colour, grey = pixels(16, 24, 3), pixels(16, 24)
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    saved(tmp_path / "0 turned.PNG", np.rot90(colour), exif=exif)
    saved(tmp_path / "1.png", np.dstack([colour, grey]))
    saved(tmp_path / "2.png", grey)
    saved(tmp_path / "3/deep.png", grey.astype(np.uint16) * 257)
    Image.fromarray(grey).convert("P").save(tmp_path / "4.png", transparency=bytes(range(256)))
    Image.new("CMYK", (5, 5), (0, 255, 255, 0)).save(tmp_path / "5.jpeg")
    (tmp_path / "._1.png").write_bytes(b"macOS")
    (tmp_path / "labels.txt").write_text("cat")
    found = [each["x"][0] for each in trtc.read_feeds(described("rgb", "1, 16, 24, 3", "uint8"), tmp_path)]
    assert_same(found, [colour, colour, *[np.dstack([grey] * 3)] * 3, np.full_like(colour, [255, 0, 0])])


def test_feeds_are_read_when_reached_and_fill_their_batch(tmp_path):
    for index in range(5):
        saved(tmp_path / f"{index}.png", np.full((4, 4), index, np.uint8))
    feeds = trtc.read_feeds(described("range=255,size=2", "n, 1, h, w", batch="2:4"), tmp_path)
    assert len(feeds) == 3
    assert [each["x"][:, 0, 0, 0].tolist() for each in feeds] == [[0, 1], [2, 3], [4, 4]]
    (tmp_path / "4.png").write_bytes((tmp_path / "4.png").read_bytes()[:45])
    again = iter(feeds)
    assert next(again)["x"].shape == (2, 1, 2, 2)
    with pytest.raises(UsageError, match=r"cannot read the image .*4\.png"):
        list(again)


def test_the_size_fixes_dynamic_sides_that_have_no_range():
    (found,) = described("size=16x24", "n, 3, h, w", dims={"w": "8:24:32"}).stages[0].inputs
    assert (found.min, found.max) == ([1, 3, 16, 8], [8, 3, 16, 32])


def test_compile_and_run_on_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = saved_model(tmp_path, convolution("1, 3, 16, 24"))
    given = {name: pixels(16, 24, 3, seed=seed) for seed, name in enumerate(["cats/a.png", "dogs/a.png"])}
    for name, array in given.items():
        saved(tmp_path / "photos" / name, array)
    compiling = ["compile", model, "-t", "orin", "--inputs", "photos"]
    assert main(compiling) == 2
    assert "--image" in capsys.readouterr().err
    assert main([*compiling, "--image", "rgb", "--precision", "fp16"]) == 0
    assert "2 given inputs" in capsys.readouterr().out
    assert main(["run", "m.trtc", "--inputs", "photos", "-o", "all.npz"]) == 0
    assert main(["run", "m.trtc", "--inputs", "photos/dogs/a.png", "-o", "one.npz"]) == 0
    results = dict(np.load("all.npz"))
    assert list(results) == ["cats/a.png/y", "dogs/a.png/y"]
    for name, array in given.items():
        assert_same(
            [results[f"{name}/y"]], run(convolution(), x=array.transpose(2, 0, 1)[None] / np.float32(255)), 3e-3
        )
    assert_same([np.load("one.npz")["y"]], [results["dogs/a.png/y"]], 0)

    (tmp_path / "photos/z.jpg").write_text("not an image")
    before = (tmp_path / "all.npz").read_bytes()
    assert main(["run", "m.trtc", "--inputs", "photos", "-o", "all.npz"]) == 2
    assert "z.jpg is not a JPEG" in capsys.readouterr().err
    assert (tmp_path / "all.npz").read_bytes() == before


def test_a_feed_without_the_image_gives_the_other_inputs(tmp_path):
    model = parse("g (float[1, 3, 4, 4] x, float[1] gain) => (float[1, 3, 4, 4] y) { y = Mul(x, gain) }")
    inputs = [saved(tmp_path / "a.png", np.full((9, 9), 255, np.uint8)), {"gain": np.float32([3])}]
    trtc.compile(model, "orin", image="rgb", inputs=inputs).save(tmp_path / "out")
    loaded = trtc.load(tmp_path / "out", "onnxruntime")
    (feed,) = trtc.read_feeds(loaded.manifest, inputs)
    np.testing.assert_allclose(loaded.run(feed)["y"], 3, 1e-6)

import subprocess
import sys
import wave

import numpy as np
import pytest

import trtc
from support import ROOT, needs_gpu, run
from trtc.bench.models import fetch

pytestmark = pytest.mark.download


def noiseless(phonemes, length_scale=1):
    ids = np.random.default_rng(phonemes).integers(3, 120, (1, phonemes))
    ids[:, 1::2] = 0
    return {"input": ids, "input_lengths": np.array([phonemes]), "scales": np.float32([0, length_scale, 0])}


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    folder = tmp_path_factory.mktemp("piper") / "voice"
    trtc.compile(fetch("piper"), "orin").save(folder)
    return folder


@pytest.mark.parametrize(("phonemes", "length_scale"), [(5, 1), (40, 0.7), (250, 2)])
def test_piper_with_noise_off_gives_the_originals_audio(voice, phonemes, length_scale):
    feed = noiseless(phonemes, length_scale)
    compiled = trtc.load(voice, backend="onnxruntime")
    audio, (expected,) = compiled.run(feed)["output"], run(fetch("piper"), **feed)
    assert len(compiled.manifest.stages) == 2 and audio.shape == expected.shape
    assert np.abs(audio - expected).max() <= 1e-3 * np.abs(expected).max()


@pytest.mark.gpu
@needs_gpu
def test_pipers_engines_are_within_50_db(tmp_path):
    trtc.compile(fetch("piper"), "native", dims={"batch_size": 1}).save(tmp_path / "voice", engines=True)
    engines = trtc.load(tmp_path / "voice", backend="tensorrt")
    for feed in (noiseless(20), noiseless(100)):
        audio, (expected,) = engines.run(feed)["output"], run(fetch("piper"), **feed)
        assert audio.shape == expected.shape
        assert 10 * np.log10(np.sum(expected**2) / np.sum((audio - expected) ** 2)) >= 50


def test_kokoro_is_two_stages_and_verifies():
    manifest = trtc.compile(fetch("kokoro"), "orin").manifest
    assert len(manifest.stages) == 2 and manifest.verification.verified


def test_the_example_writes_a_wav_file(voice, tmp_path):
    script, ids = ROOT / "examples" / "piper_to_wav.py", [1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]
    subprocess.run([sys.executable, script, voice, tmp_path / "hello.wav", *map(str, ids)], check=True)
    with wave.open(str(tmp_path / "hello.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    assert 0.2 < len(samples) / 22050 < 2 and np.abs(samples).max() > 1000

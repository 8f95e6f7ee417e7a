"""Real inputs for the models that the benchmark knows by name: 16 different rows of each.

The photographs and the scanned page are scikit-image's sample data, the conversation is pyannote.audio's sample, and
the text is Python's own manual.
"""

from __future__ import annotations

import functools
import itertools
import re
import wave
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from trtc.bench.models import InWheel, OnHub
from trtc.support.arrays import Array, Feed

_ROWS = 16
_PHOTOGRAPHS = "astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg camera.png coins.png ihc.png"
_CALIBRATED = """astronaut.png coffee.png motorcycle_left.png rocket.jpg coins.png ihc.png brick.png grass.png
hubble_deep_field.jpg retina.jpg page.png"""
_UNSEEN = "chelsea.png camera.png clock_motion.png gravel.png"
_MINILM = "Xenova/all-MiniLM-L6-v2"
_IMAGENET_MEAN, _IMAGENET_DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def _pixels(name: str, box: tuple[float, ...], height: int, width: int) -> Array:
    """`box` is the left, top, right and bottom of a crop, as shares of the image."""
    from PIL import Image

    with Image.open(InWheel("scikit-image==0.25.2", f"skimage/data/{name}").fetch()) as image:
        cropped = image.convert("RGB").crop(tuple(np.multiply(box, image.size * 2)))
        return np.asarray(cropped.resize((width, height)), np.float64) / 255


def _photographs(height: int, width: int) -> Feed:
    boxes = (0, 0, 1, 1), (0.2, 0.05, 0.9, 0.75)
    images = np.stack([_pixels(name, box, height, width) for box in boxes for name in _PHOTOGRAPHS.split()])
    return {"pixel_values": _channels_first((images - _IMAGENET_MEAN) / _IMAGENET_DEVIATION)}


def _printed_lines() -> Feed:
    tops = (0.05, 0.235, 0.33, 0.425)
    boxes = [(left, top, left + 0.4, top + 0.115) for left in (0, 0.2, 0.4, 0.6) for top in tops]
    return {"x": _channels_first(np.stack([_pixels("page.png", box, 48, 320) for box in boxes]) * 2 - 1)}


def _channels_first(images: Array) -> Array:
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)


def _spectrograms() -> Feed:
    from transformers import WhisperFeatureExtractor

    with wave.open(str(InWheel("pyannote.audio==3.3.2", "pyannote/audio/sample/sample.wav").fetch())) as file:
        rate, audio = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
    clips = [audio[row * rate :] for row in range(_ROWS)]
    return {"input_features": np.asarray(WhisperFeatureExtractor()(clips, sampling_rate=rate)["input_features"])}


def _tokens(repository: str, length: int) -> Array:
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(OnHub(repository, "tokenizer.json").fetch()))
    tokenizer.enable_truncation(length)
    texts = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text.split()) > 2 * length]
    return np.array([tokenizer.encode(text).ids for text in texts[:_ROWS]])


def _sentences() -> Feed:
    ids = _tokens(_MINILM, 128)
    mask = np.arange(128) < np.linspace(128, 38, _ROWS)[:, None]  # all but the first are padded
    return {"input_ids": ids * mask, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def _phonemes() -> Feed:
    """100 random ones, each after a blank. With the noise off, every run gives the same number of frames."""
    ids = np.random.default_rng(0).integers(14, 60, (1, 100)) * (np.arange(100) % 2)
    return {"input": ids, "input_lengths": np.array([100]), "scales": np.array([0, 1, 0], np.float32)}


SAMPLES: dict[str, Callable[[], Feed]] = {
    **dict.fromkeys(("piper", "piper-john", "piper-cori"), _phonemes),
    **dict.fromkeys(("minilm", "minilm-quantized"), _sentences),
    **dict.fromkeys(("resnet-50", "vit-base", "dinov2-small"), functools.partial(_photographs, 224, 224)),
    "detr-resnet-50": functools.partial(_photographs, 480, 640),
    "whisper-tiny-encoder": _spectrograms,
    "ppocr-rec": _printed_lines,
    "smollm2": lambda: {"input_ids": _tokens("HuggingFaceTB/SmolLM2-135M-Instruct", 64)},
}


def _crops(height: int, width: int, is_unseen: bool) -> Iterator[Feed]:
    """Half of the unseen ones are of photographs that calibration has no part of, and the rest are other crops."""
    random, names = np.random.default_rng(int(is_unseen)), _CALIBRATED.split()
    both = zip(itertools.cycle(_UNSEEN.split()), itertools.cycle(names))
    for name in itertools.chain.from_iterable(both) if is_unseen else itertools.cycle(names):
        size = random.uniform(0.55, 1, 2)
        corner = random.uniform(0, 1 - size)
        image = _pixels(name, (*corner, *(corner + size)), height, width)[None, :, :: random.choice((1, -1))]
        yield {"pixel_values": _channels_first((image - _IMAGENET_MEAN) / _IMAGENET_DEVIATION)}


def _passages(is_unseen: bool) -> Iterator[Feed]:
    """One to four sentences each, padded to 128 tokens. No sentence is both unseen and for calibration."""
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(OnHub(_MINILM, "tokenizer.json").fetch()))
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding(length=128)
    found = re.findall(r"[A-Z][a-z ][\w ,;()-]{40,}\.", " ".join(" ".join(topics.values()).split()))
    random, sentences = np.random.default_rng(int(is_unseen)), sorted(set(found))[int(is_unseen) :: 2]
    while True:
        tokens = tokenizer.encode(" ".join(random.choice(sentences, random.integers(1, 5))))
        ids, mask = np.array([tokens.ids]), np.array([tokens.attention_mask])
        yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


# Endless single inputs: for calibration, or with True, others to measure agreement on.
STREAMS: dict[str, Callable[[bool], Iterator[Feed]]] = {
    **dict.fromkeys(("resnet-50", "vit-base", "dinov2-small"), functools.partial(_crops, 224, 224)),
    "minilm": _passages,
    "detr-resnet-50": functools.partial(_crops, 480, 640),
}

"""Reading an image file."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from trtc.errors import UsageError, one_line, trying_to
from trtc.support.arrays import Array

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_FORMATS = ("JPEG", "MPO", "PNG", "BMP", "WEBP")  # Pillow hands some others to outside programs


def decode(path: Path, is_grey: bool) -> Array:
    """Upright uint8 pixels, `[height, width, channels]`. Alpha is dropped, as OpenCV and torchvision drop it."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise UsageError(f"reading {path} needs Pillow: pip install pillow") from None
    with trying_to(f"read {path}"), path.open("rb") as file:
        try:
            opened = Image.open(file)
            if opened.format not in _FORMATS:
                raise ValueError(f"it is {opened.format}")
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode == "P":  # Pillow warns if a palette with transparency goes straight to RGB
                image = image.convert("RGBA")
            return np.atleast_3d(np.asarray(image.convert("L" if is_grey else "RGB")))
        except UnidentifiedImageError:
            raise UsageError(f"{path} is not a JPEG, PNG, BMP or WebP image") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UsageError(f"cannot read the image {path}: {one_line(error)}") from None

"""Feeds from whatever the user names: arrays, `.npz` files, images, and folders of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import numpy as np

from trtc.errors import UsageError, trying_to
from trtc.files.npz import read_feed
from trtc.runtime.images.decode import SUFFIXES, decode
from trtc.runtime.images.description import Image
from trtc.runtime.images.prepare import prepare
from trtc.runtime.manifest import Manifest
from trtc.support.arrays import Array, Feed

if TYPE_CHECKING:
    from typing import TypeAlias

    from trtc.files.npz import FeedLike

    FeedsLike: TypeAlias = FeedLike | Iterable[FeedLike] | None

MOST_CHECKED = 16  # files of one folder, where all the feeds and their outputs are held in memory


@attrs.frozen
class Feeds:
    """Each feed is read when it is reached, so memory does not grow with their number. It can be iterated again."""

    stored: Sequence[Path | Mapping[str, Array]]  # whole feeds
    images: Sequence[Path]
    image: Image | None
    batch: int  # images in a feed
    others: Mapping[str, Array]  # the inputs that go with every image
    finish: Callable[[Feed], Feed] = dict

    @classmethod
    def find(
        cls, given: FeedsLike, image: Image | None, batch: int = 1, most: int | None = None, flag: str = "--inputs"
    ) -> Feeds:
        """Of a folder, at most `most` files, evenly spread. Beside images, a feed that has no image completes them."""
        stored: list[Path | Mapping[str, Array]] = []
        images: list[Path] = []
        for each in filter(None, [given] if isinstance(given, (str, os.PathLike, Mapping)) else given or ()):
            if isinstance(each, Mapping):
                stored.append(each)
                continue
            for path in _files(Path(each), image is not None, most, flag):
                (images if _is_image(path) else stored).append(path)
        if images and image is None:
            raise UsageError(
                f"{flag}: {images[0]} is an image, and nothing says how the model wants it prepared\n"
                "  help: describe that when compiling, as in --image imagenet,crop=256 or --image letterbox"
            )
        whole, others = [], {}
        for item in stored:
            if image and images and image.input not in (feed := read_feed(item)):
                others.update(feed)
            else:
                whole.append(item)
        return cls(whole, list(dict.fromkeys(images)), image, batch, others)

    @property
    def files(self) -> list[Path]:
        return [*(each for each in self.stored if isinstance(each, Path)), *self.images]

    def __len__(self) -> int:
        return len(self.stored) + -(-len(self.images) // self.batch)

    def __iter__(self) -> Iterator[Feed]:
        yield from (self.finish(read_feed(each)) for each in self.stored)
        for start in range(0, len(self.images), self.batch):
            yield self._of_images(self.images[start : start + self.batch])

    def by_file(self) -> Iterator[tuple[Path | None, Feed]]:
        """One feed a file, where an image is repeated to fill the batch. Arrays in memory have no file."""
        yield from ((each if isinstance(each, Path) else None, self.finish(read_feed(each))) for each in self.stored)
        yield from ((path, self._of_images([path])) for path in self.images)

    def _of_images(self, paths: Sequence[Path]) -> Feed:
        image = self.image
        assert image is not None
        rows = [prepare(image, decode(path, image.channels == "grey")) for path in paths]
        batch = np.stack([rows[index % len(rows)] for index in range(self.batch)])
        return self.finish({**self.others, image.input: batch if image.layout.startswith("N") else batch[0]})


def read_feeds(manifest: Manifest, given: FeedsLike, batch: int | None = None, most: int | None = None) -> Feeds:
    """Feeds for a compiled model. Images come in batches of `batch`, or of the smallest size that it takes."""
    if batch is not None and batch < 1:
        raise UsageError(f"a batch holds at least one image, not {batch}")
    image, smallest = manifest.image, 1
    if image and image.layout.startswith("N"):
        taking = (each for stage in manifest.stages for each in stage.inputs if each.name == image.input)
        smallest = batch or max(min((extent.min[0] for each in taking for extent in each.extents), default=1), 1)
    unused = manifest.unused_inputs or ()
    feeds = Feeds.find(given, image, smallest, most)
    return attrs.evolve(feeds, finish=lambda feed: {name: x for name, x in feed.items() if name not in unused})


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _files(path: Path, takes_images: bool, most: int | None, flag: str) -> list[Path]:
    """A file, or those at any depth of a folder. Hidden ones, such as macOS adds, are not the user's."""
    if not path.is_dir():
        return [path]
    with trying_to(f"read {path}"):
        found = [each for each in sorted(path.rglob("*")) if not each.is_dir()]
    found = [each for each in found if not any(part.startswith(".") for part in each.relative_to(path).parts)]
    images, stored = list(filter(_is_image, found)), [each for each in found if each.suffix.lower() == ".npz"]
    # One kind only: results are often saved beside their images.
    if not (files := (images or stored) if takes_images else (stored or images)):
        raise UsageError(f"{flag}: {path} holds no .npz file, and no JPEG or PNG image")
    count = min(len(files), most or len(files))
    return [files[index * len(files) // count] for index in range(count)]

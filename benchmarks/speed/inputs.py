"""The sets of images, and the copies of them that have distinct keys."""

import io
import itertools
import math
import random
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from benchmarks.common import BATCH, BATCH_OF_LARGE, commented, files_of_kind, typical_of
from benchmarks.speed.contenders import CORES

_FILES_IN_A_FOLDER = 1000
_CAMERA_PIXELS = 8_000_000


def _first(folder, kind, count=BATCH, names="*"):
    return list(itertools.islice(files_of_kind(folder, kind, names), count))


def _web(corpus, kind, camera=False):
    """Files of web size, or else of a camera's."""
    return [
        data
        for data in _first(corpus / "web", kind)
        if (math.prod(Image.open(io.BytesIO(data)).size) > _CAMERA_PIXELS) == camera
    ]


def _mix(corpus, **counts):
    """So many files of each kind, spread evenly."""
    spread = [
        ((number + 0.5) / count, data)
        for kind, count in counts.items()
        for number, data in zip(range(count), itertools.cycle(_web(corpus, kind)))
    ]
    return [data for _, data in sorted(spread)]


def _tiny():
    file = io.BytesIO()
    Image.radial_gradient("L").resize((16, 16)).convert("RGB").save(file, "JPEG")
    return [file.getvalue()]


def _mask_for(data):
    """A palette PNG of the photo's size, as in Pascal VOC: a few objects, with outlines of 255."""
    mask, chance = Image.new("P", Image.open(io.BytesIO(data)).size), random.Random(data)
    mask.putpalette(chance.randbytes(3 * 256))
    for _ in range(4):
        corners = [[chance.randrange(side) for side in mask.size] for _ in range(6)]
        ImageDraw.Draw(mask).polygon(list(map(tuple, corners)), chance.randint(1, 20), 255, 3)
    file = io.BytesIO()
    mask.save(file, "PNG")
    return file.getvalue()


# By name: the largest batch, and a function from the corpus's folder to the files.
SETS = {
    "photos": (math.inf, lambda corpus: _first(corpus / "photos", "baseline")),
    "one photo": (1, lambda corpus: [typical_of(_first(corpus / "photos", "baseline"))]),
    "large": (BATCH_OF_LARGE, lambda corpus: _first(corpus / "large", "baseline", BATCH_OF_LARGE)),
    "png": (math.inf, lambda corpus: _first(corpus / "web", "png")),
    "one png": (1, lambda corpus: [typical_of(_first(corpus / "web", "png"))]),
    "generated": (math.inf, lambda corpus: _first(corpus / "png", "png", names="generated-*")),
    "screenshots": (math.inf, lambda corpus: _first(corpus / "png", "png", names="screen-*")),
    "masks": (math.inf, lambda corpus: _first(corpus / "png", "png", names="mask-*")),
    "webp": (math.inf, lambda corpus: _first(corpus / "web", "webp")),
    "progressive": (math.inf, lambda corpus: _web(corpus, "progressive")),
    "one progressive": (1, lambda corpus: [typical_of(_web(corpus, "progressive"))]),
    "large progressive": (1, lambda corpus: _web(corpus, "progressive", camera=True)[:1]),
    "web mix": (math.inf, lambda corpus: _mix(corpus, baseline=192, progressive=64)),
    "all formats": (
        math.inf,
        lambda corpus: _mix(corpus, baseline=166, progressive=56, png=24, webp=10),
    ),
    "tiny": (math.inf, lambda corpus: _tiny()),
}


def pillow_image(data, upright=True):
    image = Image.open(io.BytesIO(data))
    return (ImageOps.exif_transpose(image) if upright else image).convert("RGB")


@dataclass(frozen=True)
class ImageSet:
    """An endless, numbered series of copies that go round the originals."""

    originals: list[bytes]
    batch: int
    folder: str  # of the copies that `write` has stored

    @classmethod
    def load(cls, name, corpus, batch, scratch):
        largest_batch, find = SETS[name]
        return cls(find(corpus), min(batch, largest_batch), str(Path(scratch, name)))

    def original(self, number):
        return self.originals[number % len(self.originals)]

    def copy(self, number):
        """The original's pixels in a file of other bytes."""
        data, mark = self.original(number), number.to_bytes(8)
        return commented(data, mark) if data.startswith(b"\xff\xd8") else data + mark

    def path(self, number, folder=None):
        """Named as in ImageNet, so that paths are of a usual length."""
        group = f"n{number // _FILES_IN_A_FOLDER:08}"
        return f"{folder or self.folder}/{group}/{group}_{number}.JPEG"

    def numbers(self, batches):
        """The numbers of the copies in each of the first batches."""
        return [range(n * self.batch, (n + 1) * self.batch) for n in range(batches)]

    def paths(self, batches):
        return [self.path(number) for number in range(batches * self.batch)]

    def mask_paths(self, batches):
        return [f"{self.folder}-masks/{number}.png" for number in range(batches * self.batch)]

    def decoded_bytes(self, batches):
        sizes = [3 * math.prod(Image.open(io.BytesIO(data)).size) for data in self.originals]
        return sum(itertools.islice(itertools.cycle(sizes), batches * self.batch))

    def shards(self):
        return [f"{self.folder}-{number}.tar" for number in range(CORES)]

    def write_shards(self, batches):
        """As WebDataset reads them, with a label beside each file."""
        for first, shard in enumerate(self.shards()):
            with tarfile.open(shard, "w", format=tarfile.USTAR_FORMAT) as tar:
                for number in range(first, max(batches * self.batch, 2 * CORES), CORES):
                    for suffix, data in ("jpg", self.copy(number)), ("cls", b"%d" % number):
                        member = tarfile.TarInfo(f"{number}.{suffix}")
                        member.size = len(data)
                        tar.addfile(member, io.BytesIO(data))

    def write_masks(self, batches):
        masks = replace(self, originals=list(map(_mask_for, self.originals)))
        for number, path in enumerate(map(Path, self.mask_paths(batches))):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(masks.copy(number))

    def write(self, batches):
        for number, path in enumerate(self.paths(batches)):
            if number % _FILES_IN_A_FOLDER == 0:
                Path(path).parent.mkdir(parents=True)
            with open(path, "wb", buffering=0) as file:
                file.write(self.copy(number))

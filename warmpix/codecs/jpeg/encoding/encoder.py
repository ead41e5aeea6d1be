"""The encoder's launches, and the copy of its files to the host."""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from warmpix.codecs.jpeg.encoding.recipes import ENCODER_SOURCE, recipe_for
from warmpix.codecs.jpeg.format import JpegFormat
from warmpix.core.images import ADDRESS, CHANNELS, HEIGHT, MODE, WIDTH
from warmpix.device import Scratch, Stream, Transfers
from warmpix.device.base import Ints, Kernel, runs_within
from warmpix.ops.launcher import Launcher, number_blocks
from warmpix.ops.op import Records

_PICTURE = ENCODER_SOURCE.struct("Picture")
_TILE_THREADS = ENCODER_SOURCE.constant("TILE_THREADS")
_STRING_BYTES = 4 * ENCODER_SOURCE.constant("STRING_WORDS")


@functools.cache  # there are 606
def _recipe_and_shape(format: JpegFormat, channels: int) -> tuple[bytes, tuple[int, int, int]]:
    """A Recipe's bytes; and the height and width of its MCU, and how many of those make a tile."""
    recipe = recipe_for(format, channels)
    down, across, blocks = (recipe[name].item() for name in ("down", "across", "mcu_blocks"))
    return recipe.tobytes(), (8 * down, 8 * across, _TILE_THREADS // blocks - 1)


def _describe(images: Ints, formats: Sequence[JpegFormat]) -> tuple[Records, bytes]:
    """Makes a Picture of each image, but for its `first_block`, and the Recipes that they name."""
    numbers: dict[tuple[JpegFormat, int], int] = {}
    kinds = zip(formats, CHANNELS[images[:, MODE]].tolist(), strict=True)
    chosen = np.array([numbers.setdefault(kind, len(numbers)) for kind in kinds])
    recipes, shapes = zip(*itertools.starmap(_recipe_and_shape, numbers), strict=True)
    down, across, tile_mcus = np.array(shapes)[chosen].T
    pictures, heights, widths = np.zeros(len(images), _PICTURE), images[:, HEIGHT], images[:, WIDTH]
    pictures["recipe"], pictures["pixels"] = chosen, images[:, ADDRESS]
    pictures["height"], pictures["width"] = heights, widths
    mcus = -(-heights // down) * -(-widths // across)
    pictures["tiles"] = -(-mcus // tile_mcus)
    return pictures, b"".join(recipes)


class JpegEncoder:
    """Encodes images in device memory, for any number of threads.

    Images go in rounds whose scratch is within `budget`, and one that needs more goes alone. A
    round takes five launches and two waits. The kernels are compiled at first need.
    """

    def __init__(self, transfers: Transfers, budget: int, checkpoint: Callable[[], None]) -> None:
        self._transfers, self._budget, self._checkpoint = transfers, budget, checkpoint
        self._loading = threading.Lock()
        self._kernels: Mapping[str, Kernel] = {}

    def encode(
        self, images: Ints, formats: Sequence[JpegFormat], stream: Stream
    ) -> list[memoryview]:
        """Returns a file for each image, which must be valid on `stream`. Blocks.

        The files may keep staging slots, so copy them soon.
        """
        if not len(images):
            return []
        with self._loading:
            self._kernels = self._kernels or self._transfers.device.load(ENCODER_SOURCE)
        launcher = Launcher(self._transfers, self._kernels, stream, self._budget)
        pictures, recipes = _describe(images, formats)
        files: list[memoryview] = []
        # The zeros that follow each 0xff can make the files twice as large as their strings.
        for run in runs_within(
            pictures["tiles"].astype(np.int64) * 3 * _STRING_BYTES, self._budget
        ):
            self._checkpoint()
            files += self._round(launcher, pictures[run], recipes)
        return files

    def _round(self, launcher: Launcher, pictures: Records, recipes: bytes) -> list[memoryview]:
        transfers, kernels, stream, _ = launcher
        tiles = number_blocks(pictures, pictures["tiles"])
        starts = np.empty(tiles + 1, np.int64)
        sizes = tiles * _STRING_BYTES, 4 * tiles, starts.nbytes, starts.nbytes
        scratch, tables = launcher.scratch_with([pictures.tobytes(), recipes], *sizes)
        given = tables[0], len(pictures), tables[1]
        with scratch as (_, strings, counts, bit_starts, byte_starts):
            kernels["code_tiles"](stream, tiles, *given, strings, counts)
            kernels["sum_tiles"](stream, 1, counts, tiles, bit_starts)
            kernels["measure_tiles"](stream, tiles, *given, strings, bit_starts, counts)
            kernels["sum_tiles"](stream, 1, counts, tiles, byte_starts)
            transfers.download(starts, byte_starts, stream)
            bounds = [*starts[pictures["first_block"]].tolist(), starts.item(tiles)]
            with Scratch(transfers.device, bounds[-1:], stream) as (files,):
                joined = strings, bit_starts, byte_starts, files
                kernels["write_files"](stream, tiles, *given, *joined)
                return self._download(files, bounds, stream)

    def _download(self, address: int, bounds: list[int], stream: Stream) -> list[memoryview]:
        """Copies the files between these offsets to the host."""
        step, end = self._transfers.largest_piece, bounds[-1]
        parts = [(address + at, min(step, end - at)) for at in range(0, end, step)]
        pieces = self._transfers.download_many(parts, 0, stream)

        def file_between(start: int, stop: int) -> memoryview:
            first, offset = divmod(start, step)
            if offset + stop - start <= step:
                return pieces[first][offset : offset + stop - start]
            last, rest = divmod(stop - 1, step)
            spread = [pieces[first][offset:], *pieces[first + 1 : last], pieces[last][: rest + 1]]
            return memoryview(b"".join(spread))

        return list(map(file_between, bounds, bounds[1:]))

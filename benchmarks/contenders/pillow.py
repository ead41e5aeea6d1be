"""Pillow on every core. It is spared sending its files and pixels between processes."""

import io
import multiprocessing

from PIL import Image

from benchmarks.common import median_seconds
from warmpix.settings import usable_cores

_files = []


def _decode(number):
    image = Image.open(io.BytesIO(_files[number % len(_files)]))
    image.load()
    return (image if image.mode == "RGB" else image.convert("RGB")).size


def measure(images):
    _files[:], cores = images.files, usable_cores()
    count = cores * -(-images.batch // cores)
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        seconds = median_seconds(lambda: pool.map(_decode, range(count)), warm_up=1, least=3)
    yield "cold", f"{cores} processes", count / seconds

"""nvJPEG's batched decoder on the hardware engines."""

import ctypes
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy
from PIL import Image

from benchmarks.common import median_seconds
from warmpix.decoder.nvjpeg.library import Library

_RGB_INTERLEAVED = 5
_PER_THREAD = 3


class _Image(ctypes.Structure):
    _fields_ = (("channel", ctypes.c_void_p * 4), ("pitch", ctypes.c_size_t * 4))


class _Decoder:
    """One thread's decoder, with outputs that are allocated once."""

    def __init__(self, call, handle, files):
        self.call, self.handle = call, handle
        self.state, self.stream = ctypes.c_void_p(), cupy.cuda.Stream(non_blocking=True)
        call("JpegStateCreate", handle, ctypes.byref(self.state))
        call("DecodeBatchedInitialize", handle, self.state, len(files), 1, _RGB_INTERLEAVED)
        sizes = [Image.open(io.BytesIO(data)).size for data in files]
        self.outputs = [cupy.empty((height, width, 3), cupy.uint8) for width, height in sizes]
        self.targets = (_Image * len(files))()
        for target, output in zip(self.targets, self.outputs, strict=True):
            target.channel[0], target.pitch[0] = output.data.ptr, output.strides[0]

    def decode(self, files):
        cupy.cuda.runtime.setDevice(0)
        data = (ctypes.c_char_p * len(files))(*files)
        lengths = (ctypes.c_size_t * len(files))(*map(len, files))
        stream = ctypes.c_void_p(self.stream.ptr)
        self.call("DecodeBatched", self.handle, self.state, data, lengths, self.targets, stream)
        self.stream.synchronize()


def _decode(threads, decoders, files):
    """Each thread has whole batches of its own, back to back."""
    list(threads.map(lambda decoder: [decoder.decode(files) for _ in range(_PER_THREAD)], decoders))


def measure(images):
    """It is spared header parsing and the allocation of its outputs."""
    library = Library()
    if not library.hardware:
        raise ImportError("this GPU has no JPEG engines")

    def call(name, *args):
        if status := library.call(name, *args):
            raise RuntimeError(f"nvjpeg{name} returned {status}")

    files = images.fresh()
    for count in (1, 2, 4):
        decoders = [_Decoder(call, library.handle, files) for _ in range(count)]
        with ThreadPoolExecutor(count) as threads:
            seconds = median_seconds(partial(_decode, threads, decoders, files), warm_up=1, least=3)
        yield "cold", f"{count} threads", count * _PER_THREAD * images.batch / seconds
    whole = _Decoder(call, library.handle, images.files)
    whole.decode(images.files)
    yield "pixels", "", (output.get() for output in whole.outputs)
    one = _Decoder(call, library.handle, [images.typical])
    yield "latency", "", median_seconds(partial(one.decode, [images.typical]))

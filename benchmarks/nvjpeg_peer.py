"""nvJPEG's batched decoder on the hardware engines, through ctypes."""

import ctypes
import io
from concurrent.futures import ThreadPoolExecutor

import cupy
from cuda.pathfinder import load_nvidia_dynamic_lib
from PIL import Image

_HARDWARE, _RGB_INTERLEAVED = 3, 5


class _Image(ctypes.Structure):
    _fields_ = (("channel", ctypes.c_void_p * 4), ("pitch", ctypes.c_size_t * 4))


class _Share:
    """One thread's part of the batch, with outputs that are allocated once."""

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


class NvjpegHardware:
    """Decodes batches of the same sizes as `files`. Reading the sizes is not part of `decode`."""

    def __init__(self, files, threads):
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
        self._handle = ctypes.c_void_p()
        self._call("CreateEx", _HARDWARE, None, None, 0, ctypes.byref(self._handle))
        self._shares = [_Share(self._call, self._handle, files[i::threads]) for i in range(threads)]
        self._threads = ThreadPoolExecutor(threads)

    def _call(self, name, *args):
        if status := self._library[f"nvjpeg{name}"](*args):
            raise RuntimeError(f"nvjpeg{name} returned {status}")

    def decode(self, files):
        count = len(self._shares)
        if count == 1:
            self._shares[0].decode(files)
        else:
            parts = [files[i::count] for i in range(count)]
            list(self._threads.map(_Share.decode, self._shares, parts))

    def close(self):
        self._threads.shutdown()
        for share in self._shares:
            self._call("JpegStateDestroy", share.state)
        self._call("Destroy", self._handle)

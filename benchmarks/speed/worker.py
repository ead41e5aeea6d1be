"""A contender's process: it answers one request at a time, and is idle between them."""

import faulthandler
import gc
import importlib
import sys
import traceback
from contextlib import ExitStack
from multiprocessing.connection import Connection

from benchmarks.speed.contenders import CheckError

_OPTIONAL_MODULES = (
    "cv2",
    "nvidia",
    "nvidia.dali",
    "timm",
    "torch",
    "torchvision",
    "transformers",
    "webdataset",
)


class Contender:
    """Its methods are the requests."""

    def __init__(self):
        self._opened, self._cleanup = {}, ExitStack()

    def start(self, module, build, device, with_torch):
        if build:
            sys.path.insert(0, build)
        self._module = importlib.import_module(f"benchmarks.speed.contenders.{module}")
        self._device = device
        return self._module.start(device, with_torch)

    def open(self, work, images):
        kind = getattr(self._module, work.kind)
        self._opened[work] = kind(work, images, self._device, self._cleanup, **dict(work.options))

    def turn(self, work, seconds):
        return self._opened[work].turn(seconds), self._opened[work].notes

    def close(self):
        self._opened.clear()
        self._cleanup.close()
        gc.collect()


def _answer(contender, request, arguments):
    try:
        return "done", getattr(contender, request)(*arguments)
    except CheckError as error:
        return "wrong", str(error)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _OPTIONAL_MODULES:
            return "absent", str(error)
        traceback.print_exc()
        return "broken", f"{type(error).__name__}: {error}"


def serve(connection):
    faulthandler.enable()
    contender = Contender()
    while True:
        try:
            timeout, request, arguments = connection.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(0.95 * timeout)  # shows where a request hangs
        answer = _answer(contender, request, arguments)
        faulthandler.cancel_dump_traceback_later()
        connection.send(answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))

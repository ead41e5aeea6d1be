"""Turns sources into the bytes of output files. Each source fails alone."""

import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from warmpix.api.store import HostArray, Payload, Want
from warmpix.codecs.pillow.writing import image_to_save
from warmpix.device.base import Bytes
from warmpix.engine.answers import AnswersTask, Recipient
from warmpix.engine.engine import Engine
from warmpix.errors import (
    InvalidArgumentError,
    OutOfMemoryError,
    OverloadedError,
    SourceError,
    TooMuchWorkError,
    WarmpixError,
    without_traceback,
)
from warmpix.frontends.transform import Transform
from warmpix.sources.keys import Options

_OF_ONE_SOURCE = SourceError, InvalidArgumentError, OutOfMemoryError
_PORTION_BYTES = 64 << 20  # of pixels
_CALLS_ON_A_GPU = 3  # one reads while one decodes and one encodes


class Recipe(NamedTuple):
    transform: Transform
    options: Options
    quality: int  # of JPEG output


class Output(NamedTuple):
    data: bytes
    shape: tuple[int, ...] = ()  # of all but JPEG


Made: TypeAlias = Output | WarmpixError


def _own(error: WarmpixError) -> WarmpixError:
    """Returns an error that is one source's, and raises any other."""
    if not isinstance(error, _OF_ONE_SOURCE):
        raise without_traceback(error)
    return without_traceback(error)


class Converter:
    """Converts steps, which are lists of sources, for up to `threads` threads at once.

    A step should have at most `step_files` files, and about `step_bytes` bytes.
    """

    def __init__(self, engine: Engine, recipe: Recipe, format: str) -> None:
        self._engine, self._recipe, self._format = engine, recipe, format
        self._options, self._on_gpu = vars(recipe.options), engine.backend.has_kernels
        self._turn = threading.Semaphore(_CALLS_ON_A_GPU) if self._on_gpu else nullcontext()
        self.threads = engine.settings.pillow_threads + _CALLS_ON_A_GPU
        self.step_files, self.step_bytes = 32 if self._on_gpu else 8, 8 << 20
        if self._on_gpu and format == "jpeg":  # the host only reads and writes
            self.threads, self.step_files, self.step_bytes = min(self.threads, 10), 256, 32 << 20

    def portions(self, sources: Sequence[str | bytes]) -> Iterator[list[Made]]:
        """Yields what each source becomes, in order, and as many at once as take little memory."""
        if self._format == "jpeg":
            yield self._jpegs(sources)
            return
        portion, size = [], 0
        for pixels in self._fetched(sources) if self._on_gpu else map(self._pixels, sources):
            portion.append(pixels if isinstance(pixels, WarmpixError) else self._saved(pixels))
            if (size := size + getattr(pixels, "nbytes", 0)) >= _PORTION_BYTES:
                yield portion
                portion, size = [], 0
        if portion:
            yield portion

    def _jpegs(self, sources: Sequence[str | bytes]) -> list[Made]:
        transform, _, quality = self._recipe
        try:
            with self._turn:
                files = self._engine.encode(
                    sources, transform, quality, on_error="skip", **self._options
                )
        except _OF_ONE_SOURCE as error:  # the call passed a limit, which one source alone may not
            if len(sources) == 1:
                return [_own(error)]
        else:
            made: list[Made] = list(map(Output, files))
            for place, failure in sorted(files.errors.items() if len(made) < len(sources) else ()):
                had_a_share = len(sources) > 1 and isinstance(failure, TooMuchWorkError)
                made.insert(place, self._jpegs([sources[place]])[0] if had_a_share else failure)
            return made
        return [self._jpegs([source])[0] for source in sources]

    def _pixels(self, source: str | bytes) -> Bytes | WarmpixError:
        try:
            batch = self._engine.batch(source, self._recipe.transform, **self._options)
            return np.asarray(batch.numpy()[0])
        except WarmpixError as error:
            return _own(type(error)(str(error).removeprefix("source 0: ")))

    def _fetched(self, sources: Sequence[str | bytes]) -> Iterator[Bytes | WarmpixError]:
        """Yields each source's pixels. One call makes those that fit a portion, whichever come
        first. The others are in the cache by then, and are fetched alone."""
        room = _PORTION_BYTES

        def admit(size: int) -> None:
            nonlocal room
            if (room := room - size) < 0:
                raise OverloadedError("the portion is full")

        wants = [Want(Payload.PIXELS, self._recipe.transform)] * len(sources)
        recipient = Recipient(admit)
        task = AnswersTask(list(sources), self._recipe.options, wants, recipient)
        try:
            with self._turn:
                self._engine.run(task)
        except OutOfMemoryError:
            recipient.outcomes.clear()
        for place, source in enumerate(sources):
            result, payload = recipient.outcomes.pop(place, (None, None))
            if isinstance(payload, HostArray):
                pixels = np.frombuffer(payload.memory, np.uint8, offset=payload.headroom)
                yield pixels.reshape(payload.shape)
            elif payload is not None:
                yield payload.numpy()
            elif result and isinstance(result.error, SourceError):
                yield result.error
            else:
                yield self._pixels(source)

    def _saved(self, pixels: Any) -> Output:
        if self._format == "raw":
            return Output(pixels.tobytes(), pixels.shape)
        file = io.BytesIO()
        if self._format == "png":
            image_to_save(pixels, "png").save(file, "PNG", compress_level=1)
        else:
            np.save(file, pixels)
        return Output(file.getvalue(), pixels.shape)

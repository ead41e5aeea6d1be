"""A Hugging Face image processor, run by an engine."""

import dataclasses
import functools
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image

import warmpix
from warmpix.api.keys import Options
from warmpix.api.tensors import Batch
from warmpix.errors import InvalidArgumentError
from warmpix.sources.kinds import Source
from warmpix.torch import probing
from warmpix.torch.arguments import check_engine, current_device
from warmpix.transform.readers.transformers import read_processor
from warmpix.transform.spec import OnError, Transform

if TYPE_CHECKING:
    from warmpix import Client, Engine

_OPTIONS = {"boxes", "flips", *(field.name for field in dataclasses.fields(Options))}


class Processor:
    """Gives what `processor(images, return_tensors="pt")` gives for PIL images, from their files.

    The tensors are torch's own, on the engine's device, and valid on the current torch stream. The
    first call compares a few generated images with the real processor, and raises if they differ.
    Its settings are read once, here.

    engine: by default, a new one on the current device.
    dtype: of `pixel_values`, as if `.to(dtype)` followed.
    arguments: keywords of the processor's call, such as `crop_to_patches=True`.
    """

    def __init__(
        self,
        processor: Any,
        engine: "Engine | Client | None" = None,
        *,
        dtype: Any = None,
        **arguments: Any,
    ) -> None:
        self._exact, self._extras = read_processor(processor, arguments)
        self.transform = dataclasses.replace(self._exact, dtype=dtype or self._exact.dtype)
        if self.transform.dtype == "uint8" != self._exact.dtype:
            raise InvalidArgumentError("the processor gives floats, so dtype cannot be uint8")
        if engine is None:
            engine = warmpix.Engine(current_device())
        check_engine(engine)
        self.engine: Any = engine
        self._name, self._device = type(processor).__name__, torch.device(self.engine.device)
        self._reference = functools.partial(processor, return_tensors="pt", **arguments)
        self._converts = arguments.get("do_convert_rgb", processor.do_convert_rgb)
        self._lock = threading.Lock()
        self._options: dict[str, Any] | None = None  # known once the check has passed

    def __call__(
        self, images: Source | Iterable[Source], *, return_tensors: str = "pt", **options: Any
    ) -> Any:
        """The processor's BatchFeature. `options` are those of `Engine.batch`, such as `exif`."""
        if return_tensors != "pt":
            raise InvalidArgumentError(f"return_tensors must be pt, not {return_tensors!r:.80}")
        if options.get("on_error", "raise") != "raise":
            raise InvalidArgumentError("to skip bad sources, use `batch`, which tells which")
        return self.batch(images, **options)[0]

    def batch(
        self, images: Source | Iterable[Source], *, on_error: OnError = "raise", **options: Any
    ) -> tuple[Any, Batch]:
        """Also returns the engine's batch, for its `indices`, `errors` and `geometry`."""
        if unknown := sorted(options.keys() - _OPTIONS):
            raise InvalidArgumentError(
                f"a Processor's call takes no {unknown[0]}; "
                "give the real processor's keywords to Processor(...)"
            )
        if isinstance(images[0] if isinstance(images, list) and images else images, Image.Image):
            raise InvalidArgumentError("the source is a PIL image; give its path or its bytes")
        with self._lock:
            if self._options is None:
                self._options = self._check()
        return self._run(images, self.transform, on_error=on_error, **self._options | options)

    def _check(self) -> dict[str, Any]:
        """Returns the options with which the engine reads images as the processor does."""
        images = probing.images_for(self._exact)
        options = {}
        if self._converts:
            images.append(probing.with_alpha(images[0]))
            options["background"] = probing.background_of(self._reference, images[0].size)
        ours, batch = self._run(list(map(probing.encoded, images)), self._exact, **options)
        for result in batch.results:
            self.engine.remove(result.key)
        if difference := probing.difference(ours, self._reference(images)):
            raise InvalidArgumentError(
                f"cannot reproduce {self._name} as it is installed: on test images, {difference}"
            )
        return options

    def _run(self, sources: Any, spec: Transform, **options: Any) -> tuple[Any, Batch]:
        from transformers import BatchFeature

        made = []

        def allocate(shape: tuple[int, ...]) -> Any:
            """torch keeps freed memory of any size, and so has it ready for the next batch."""
            made.append(torch.empty(shape, dtype=getattr(torch, spec.dtype), device=self._device))
            return made[0]

        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        batch = self.engine.batch(sources, spec, out=allocate, stream=stream, **options)
        pixels = made[0][: batch.shape[0]] if made else allocate(batch.shape)
        inputs = {"pixel_values": pixels, **self._extras(batch, spec, self._send)}
        return BatchFeature(inputs), batch

    def _send(self, array: Any) -> Any:
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":  # from pinned memory, or the copy would wait for the batch
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor

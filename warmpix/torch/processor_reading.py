"""A Processor's quick path: an image processor that has been read into a Transform."""

import copy
import dataclasses
import functools
from typing import Any

import torch

from warmpix.api.tensors import Batch
from warmpix.device.base import View
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.transform import Transform
from warmpix.frontends.transformers import read_processor
from warmpix.torch import probing


def sent(tensor: Any, device: Any) -> Any:
    if device.type == "cuda" and tensor.is_cpu:  # pinned, or the copy would wait for the batch
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Reading:
    """What a processor does with the settings that it has now. Raises if that is not known."""

    def __init__(self, processor: Any, arguments: dict[str, Any], dtype: Any) -> None:
        self._exact, self._extras = read_processor(processor, arguments)
        self.transform = dataclasses.replace(self._exact, dtype=dtype or self._exact.dtype)
        if self.transform.dtype == "uint8" != self._exact.dtype:
            raise InvalidArgumentError("the processor gives floats, so dtype cannot be uint8")
        # A copy, since a processor keeps tensors that it made under another default type.
        self._processor, self._arguments = copy.copy(processor), arguments
        self._options: dict[str, Any] | None = None  # known once the check has passed

    def check(self, engine: Any) -> None:
        """Compares with the real processor on test images, once, and raises on a difference.
        Finds the options with which the engine reads images as that does."""
        if self._options is not None:
            return
        processor, spec = self._processor, self._exact
        reference = functools.partial(processor, return_tensors="pt", **self._arguments)
        images, options = probing.images_for(spec), {}
        if self._arguments.get("do_convert_rgb", processor.do_convert_rgb):
            images.append(probing.with_alpha(images[0]))
            options["background"] = probing.background_of(reference, images[0].size)
        ours, batch = self._run(engine, list(map(probing.encoded, images)), spec, options)
        for result in batch.results:
            engine.remove(result.key)
        try:
            difference = probing.difference(ours, reference(images))
        except (ValueError, RuntimeError) as error:
            difference = f"it raises {error!r:.200}"
        if difference := difference or probing.difference_at_cap(spec, reference):
            raise InvalidArgumentError(
                f"cannot reproduce {type(processor).__name__} as it is installed: "
                f"on test images, {difference}"
            )
        self._options = options

    def run(self, engine: Any, sources: Any, options: dict[str, Any]) -> tuple[Any, Batch]:
        assert self._options is not None
        return self._run(engine, sources, self.transform, self._options | options)

    def _run(self, engine: Any, sources: Any, spec: Transform, options: Any) -> tuple[Any, Batch]:
        from transformers import BatchFeature

        made, device = [], torch.device(engine.device)

        def allocate(shape: tuple[int, ...]) -> View:
            """Allocates by torch, which keeps freed memory of any size for the next batch."""
            made.append(torch.empty(shape, dtype=getattr(torch, spec.dtype), device=device))
            return View(made[0].data_ptr(), shape, spec.values.dtype, made[0])  # DLPack is slower

        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        batch = engine.batch(sources, spec, out=allocate, stream=stream, **options)
        pixels = made[0][: batch.shape[0]] if made else allocate(batch.shape).owner
        extras = self._extras(batch, spec, lambda array: sent(torch.from_numpy(array), device))
        return BatchFeature({"pixel_values": pixels, **extras}), batch

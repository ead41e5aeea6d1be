"""A Processor's quick path: an image processor that has been read into a Transform."""

import copy
import dataclasses
import functools
import math
from typing import Any, cast

import numpy as np
import torch

from warmpix.api.tensors import Batch
from warmpix.device.base import View
from warmpix.errors import InvalidArgumentError, NotCachedError
from warmpix.frontends.transform import Transform
from warmpix.frontends.transformers import read_processor
from warmpix.sources.kinds import as_list
from warmpix.torch import probing


class Reading:
    """What a processor does with the settings that it has now. Raises if that is not known."""

    def __init__(self, processor: Any, arguments: dict[str, Any], dtype: Any) -> None:
        self._read = read = read_processor(processor, arguments)
        self._dtype = Transform(dtype=dtype or read.transform.dtype).dtype
        if self._dtype == "uint8" != read.transform.dtype:
            raise InvalidArgumentError("the processor gives floats, so dtype cannot be uint8")
        self.transform = read.transform
        if type(read.transform) is Transform:
            self.transform = dataclasses.replace(read.transform, dtype=self._dtype)
        # A copy, since a processor keeps tensors that it made under another default type.
        self._processor, self._arguments = copy.copy(processor), arguments
        self._options: dict[str, Any] | None = None  # known once the check has passed

    @property
    def has_crops(self) -> bool:
        return self._read.crops_of is not None

    def check(self, engine: Any) -> None:
        """Compares with the real processor on test images, once, and raises on a difference.
        Finds the options with which the engine reads images as that does."""
        if self._options is not None:
            return
        processor, spec = self._processor, self._read.transform
        reference = functools.partial(processor, **{"return_tensors": "pt"} | self._arguments)
        images, options = probing.images_for(spec), {}
        try:
            if self._arguments.get("do_convert_rgb", processor.do_convert_rgb):
                images.append(probing.with_alpha(images[0]))
                options["background"] = probing.background_of(reference, images[0].size)
            expected = reference(images)
        except (ValueError, RuntimeError) as error:
            raise self._refusal(f"it raises {error!r:.200}") from None
        ours, batch = self._run(engine, list(map(probing.encoded, images)), spec, options)
        for result in batch.results:
            engine.remove(result.key)
        if found := probing.difference(ours, expected) or probing.difference_at_cap(
            spec, reference
        ):
            raise self._refusal(found)
        self._options = options

    def _refusal(self, difference: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"cannot reproduce {type(self._processor).__name__} as it is installed: "
            f"on test images, {difference}"
        )

    def run(self, engine: Any, sources: Any, options: dict[str, Any]) -> tuple[Any, Batch]:
        assert self._options is not None
        inputs, batch = self._run(engine, sources, self.transform, self._options | options)
        if self.transform.dtype != self._dtype:
            inputs["pixel_values"] = inputs["pixel_values"].to(getattr(torch, self._dtype))
        return inputs, batch

    def _run(self, engine: Any, sources: Any, spec: Transform, options: Any) -> tuple[Any, Batch]:
        from transformers import BatchFeature

        made, device = [], torch.device(engine.device)

        def allocate(shape: tuple[int, ...]) -> View:
            """Allocates by torch, which keeps freed memory of any size for the next batch."""
            made.append(torch.empty(shape, dtype=getattr(torch, spec.dtype), device=device))
            return View(made[-1].data_ptr(), shape, spec.values.dtype, made[-1])  # DLPack is slower

        def send(array: Any) -> Any:
            """From pinned memory, or the copy would wait for the batch."""
            tensor = torch.from_numpy(array)
            return tensor if stream is None else tensor.pin_memory().to(device, non_blocking=True)

        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        run = functools.partial(engine.batch, transform=spec, out=allocate, stream=stream)
        if self.has_crops:
            batch, counts = self._with_crops(engine, run, as_list(sources), options)
            extras = {"num_crops": send(np.array(counts, np.int64))}
        else:
            batch = run(sources, **options)
            extras = self._read.extras(batch, spec, send)
        pixels: Any = made[-1][: batch.shape[0]] if made else allocate(batch.shape).owner
        if self._read.moments:
            mean, std = (np.array(one, np.float32).reshape(-1, 1, 1) for one in self._read.moments)
            pixels.sub_(send(mean)).div_(send(std))
        if spec.ragged:
            shapes = [(spec.depth, *size) for size in batch.geometry.size.tolist()]
            parts = pixels.split(list(map(math.prod, shapes))) if shapes else ()
            pixels = list(map(torch.Tensor.view, parts, shapes))
        return BatchFeature({"pixel_values": pixels, **extras}), batch

    def _with_crops(self, engine: Any, run: Any, sources: list[Any], options: Any) -> Any:
        """Decodes first, since the boxes depend on the images' sizes. Also counts them."""
        if options.keys() & {"boxes", "flips", "on_error"}:
            raise InvalidArgumentError("pan-and-scan goes with neither boxes, flips nor `batch`")
        results, crops_of = engine.add(sources, **options), cast(Any, self._read.crops_of)
        for index, result in enumerate(results):
            if result.error:
                raise result.error.at(index) if hasattr(result.error, "at") else result.error
        crops = [crops_of(*result.shape[:2]) for result in results]
        owners = [index for index, own in enumerate(crops) for _ in range(1 + len(own))]
        boxes = [
            box
            for one, own in zip(results, crops, strict=True)
            for box in ((0, 0, *one.shape[:2]), *own)
        ]
        try:
            batch = run([results[index].key for index in owners], boxes=boxes)
        except NotCachedError:  # the cache is too small for them all
            batch = run([sources[index] for index in owners], boxes=boxes, **options)
        return batch, list(map(len, crops))

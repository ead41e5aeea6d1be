"""A Processor's quick path: an image processor that has been read into a Transform."""

import copy
import dataclasses
import functools
import math
from typing import Any, cast

import numpy as np
import torch

from warmpix.device.base import View
from warmpix.engine.tiles import TileTask
from warmpix.errors import InvalidArgumentError, NotCachedError
from warmpix.frontends.transform import Transform
from warmpix.frontends.transformers import read_processor
from warmpix.sources.keys import Options
from warmpix.sources.kinds import as_list
from warmpix.torch import probing
from warmpix.torch.processor_inputs import unnested


def _engines_options(options: dict[str, Any]) -> Options:
    if options.keys() & {"boxes", "flips"}:
        raise InvalidArgumentError("a processor's own tiles go with neither boxes nor flips")
    return Options(**options)


class Reading:
    """What a processor does with the settings that it has now. Raises if that is not known."""

    def __init__(self, processor: Any, arguments: dict[str, Any], dtype: Any) -> None:
        self._read = read = read_processor(processor, arguments)
        self._dtype = Transform(dtype=dtype or read.transform.dtype).dtype
        if self._dtype == "uint8" != read.transform.dtype:
            raise InvalidArgumentError("the processor gives floats, so dtype cannot be uint8")
        self._casts_to = None if dtype is None else getattr(torch, self._dtype)
        self.transform = read.transform
        if type(read.transform) is Transform:
            self.transform = dataclasses.replace(read.transform, dtype=self._dtype)
        # A copy, since a processor keeps tensors that it made under another default type.
        self._processor, self._arguments = copy.copy(processor), arguments
        self._options: dict[str, Any] | None = None  # known once the check has passed

    @property
    def has_crops(self) -> bool:
        return self._read.crops_of is not None

    @property
    def is_checked(self) -> bool:
        return self._options is not None

    @property
    def is_tiled(self) -> bool:
        """Whether it runs as a task, which only an Engine can."""
        return self._read.tiling is not None

    def takes(self, count: int, nested: list[int] | None) -> bool:
        """Tells whether it can run so many files, in a flat list or in lists of these lengths."""
        if (tiling := self._read.tiling) is None:
            return not nested
        return bool(count and tiling.lengths(nested, count))

    @property
    def background(self) -> Any:
        """What the processor shows behind transparent pixels, if anything. Known after `check`."""
        return (self._options or {}).get("background")

    def check(self, engine: Any) -> None:
        """Compares with the real processor on test images, once, and raises on a difference.
        Finds the options with which the engine reads images as that does."""
        if self.is_checked:
            return
        processor, spec = self._processor, self._read.transform
        reference = functools.partial(processor, **{"return_tensors": "pt"} | self._arguments)
        images, options = probing.images_for(spec, self.is_tiled), {}
        try:
            if self._arguments.get("do_convert_rgb", processor.do_convert_rgb):
                images.append(probing.with_alpha(images[0]))
                options["background"] = probing.background_of(reference, images[0].size)
            expected = reference(self._as_samples(images))
        except (ValueError, RuntimeError) as error:
            raise self._refusal(f"it raises {error!r:.200}") from None
        files = self._as_samples(list(map(probing.encoded, images)))
        ours, batch = self._run(engine, files, spec, options)
        for result in batch.results:
            engine.remove(result.key)
        if found := probing.difference(ours, expected) or probing.difference_at_cap(
            spec, reference
        ):
            raise self._refusal(found)
        self._options = options

    def _as_samples(self, images: list[Any]) -> list[Any]:
        """Gives each image a sample of its own, so that the padding of tiles shows."""
        return [[one] for one in images] if self.is_tiled else images

    def _refusal(self, difference: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"cannot reproduce {type(self._processor).__name__} as it is installed: "
            f"on test images, {difference}"
        )

    def run(self, engine: Any, sources: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """Gives the inputs, and the engine's Batch or Tiled."""
        assert self._options is not None
        inputs, batch = self._run(engine, sources, self.transform, self._options | options)
        if self._casts_to:
            for name, value in list(inputs.items()):
                if isinstance(value, torch.Tensor) and value.is_floating_point():
                    inputs[name] = value.to(self._casts_to)
        return inputs, batch

    def _run(self, engine: Any, sources: Any, spec: Transform, options: Any) -> tuple[Any, Any]:
        from transformers import BatchFeature

        made, device = [], torch.device(engine.device)
        make = torch.zeros if self.is_tiled else torch.empty  # what pads a sample is not written

        def allocate(shape: tuple[int, ...]) -> View:
            """Allocates by torch, which keeps freed memory of any size for the next batch."""
            made.append(make(shape, dtype=getattr(torch, spec.dtype), device=device))
            return View(made[-1].data_ptr(), shape, spec.values.dtype, made[-1])  # DLPack is slower

        def send(array: Any) -> Any:
            """From pinned memory, or the copy would wait for the batch."""
            tensor = torch.from_numpy(array)
            return tensor if stream is None else tensor.pin_memory().to(device, non_blocking=True)

        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        run = functools.partial(engine.batch, transform=spec, out=allocate, stream=stream)
        if tiling := self._read.tiling:
            files, nested = unnested(sources)
            lengths = cast(list[int], tiling.lengths(nested, len(files)))
            own = files, _engines_options(options), tiling, lengths, spec, allocate, stream
            batch = engine.run(TileTask(*own))
            extras = tiling.extras(batch.layout, send, torch.Tensor.repeat)
            return BatchFeature({"pixel_values": made[-1], **extras}), batch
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

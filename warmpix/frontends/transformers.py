"""transformers' image processors, on their torchvision and PIL backends.

A class that keeps its backend's steps is read as that. One with steps of its own is an entry of
`_MODELS`: a function from its settings to a Transform's fields, and one from the finished batch to
whatever its dict has besides `pixel_values`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from warmpix.core.checks import check_per_channel, filter_name
from warmpix.device.base import Ints
from warmpix.frontends.reading import Unsupported, naming
from warmpix.frontends.tiling import Idefics3Tiling, OnevisionTiling, Tiling
from warmpix.frontends.torchvision import arithmetic_on_tensors, default_dtype
from warmpix.frontends.transform import Transform
from warmpix.ops.convert import rounded
from warmpix.ops.grids import Patches, Tiles
from warmpix.ops.resize.views import TORCH_VALUES

Batch: TypeAlias = Any  # the engine's, which lies in a layer above
Fields: TypeAlias = dict[str, Any]
Send: TypeAlias = Callable[[Any], Any]  # from a NumPy array to a tensor on the batch's device
Extras: TypeAlias = Callable[[Batch, Transform, Send], dict[str, Any]]
Box: TypeAlias = tuple[int, int, int, int]

_CONVNEXT_SQUASHES_FROM = 384
_IDEFICS3_LONGEST = 4096  # beyond which it works a size out twice
# Settings that do not change what is made of a PIL image, unless a model's function reads them.
_WITHOUT_EFFECT = {
    *("do_resize", "size", "default_to_square", "crop_pct", "min_pixels", "max_pixels"),
    *("do_center_crop", "crop_size", "do_pad", "pad_size", "min_patches", "max_patches"),
    *("rescale_factor", "image_mean", "image_std", "data_format", "input_data_format"),
    *("device", "return_tensors", "disable_grouping", "image_seq_length"),
    *("format", "do_convert_annotations", "mask_size", "mask_pad_size"),
}


class _Attributes:
    """A processor's attributes, under the arguments that it is called with."""

    def __init__(self, processor: Any, arguments: Mapping[str, Any]) -> None:
        self._processor, self._arguments = processor, arguments
        self._read = {"do_convert_rgb"}  # by Processor

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return self._arguments.get(name, getattr(self._processor, name, None))

    @property
    def kind(self) -> type:
        return type(self._processor)

    @property
    def wants_a_list(self) -> bool:
        """Whether the call's `return_tensors` is None."""
        if wants := self._arguments.get("return_tensors", "pt") is None:
            self._read.add("return_tensors")
        return wants

    def check_all_read(self) -> None:
        """Raises for an unread argument, and for a setting or a method that is not the class's
        own. What the class itself does is left to the comparison on test images."""
        if unread := self._arguments.keys() - self._read:
            raise Unsupported(f"it would not use {', '.join(sorted(unread))}")
        kind = type(self._processor)
        unknown = kind.valid_kwargs.__annotations__.keys() - self._read - _WITHOUT_EFFECT
        for name, value in vars(self._processor).items():
            usual = getattr(kind, name, None)
            if inspect.isroutine(usual):
                raise Unsupported(f"its method {name} has been replaced")
            if name in unknown and repr(value) != repr(usual):
                raise Unsupported(f"it has {name}={value!r:.80}, whose effect is not known")

    def sides(self, name: str, *forms: str) -> dict[str, int]:
        """A size, which must have the keys of one of `forms`."""
        given = getattr(self, name)
        try:
            size = {key: value for key, value in dict(given).items() if value is not None}
        except TypeError:
            size = {}
        if set(size) not in [set(form.split()) for form in forms]:
            keys = " or ".join(f"({', '.join(form.split())})" for form in forms)
            raise Unsupported(f"its {name} is {size or given!r}, and not a dict with {keys}")
        return size

    def pair(self, name: str) -> tuple[int, int]:
        size = self.sides(name, "height width")
        return size["height"], size["width"]


def _resize(given: _Attributes) -> Fields:
    if not given.do_resize:
        return {}
    forms = "height width", "max_height max_width", "shortest_edge", "shortest_edge longest_edge"
    size = given.sides("size", *forms)
    if "height" in size:
        return {"resize": given.pair("size")}
    if "max_height" in size:
        return {"resize": (size["max_height"], size["max_width"]), "resize_rule": "longer_floor"}
    rule = "detr" if "longest_edge" in size else "shorter"
    return {
        "resize": size["shortest_edge"],
        "max_size": size.get("longest_edge"),
        "resize_rule": rule,
    }


def _crop_to(size: Any, given: _Attributes) -> Fields:
    """The fields of a centre crop. The backends differ in where they put an odd pixel."""
    return {"crop": size, "crop_rounding": "floor" if given.backend == "pil" else "truncate"}


def _crop(given: _Attributes) -> Fields:
    return _crop_to(given.pair("crop_size"), given) if given.do_center_crop else {}


def _pad(given: _Attributes) -> Fields:
    if not given.do_pad:
        return {}
    return {"pad": given.pair("pad_size") if given.pad_size else "largest", "pad_value": 0}


def _plain(given: _Attributes) -> Fields:
    return _resize(given) | _crop(given) | _pad(given)


def _convnext(given: _Attributes) -> Fields:
    if not given.do_resize:
        return _crop(given)
    side = given.sides("size", "shortest_edge")["shortest_edge"]
    if side >= _CONVNEXT_SQUASHES_FROM:
        return {"resize": (side, side)} | _crop(given)
    if given.do_center_crop:
        raise Unsupported("with do_center_crop, it crops twice")
    if not given.crop_pct:
        raise Unsupported(f"its crop_pct is {given.crop_pct}")
    return {"resize": int(side / given.crop_pct)} | _crop_to(side, given)


def _detr_extras(batch: Batch, spec: Transform, send: Send) -> dict[str, Any]:
    if not spec.pad:
        return {}
    return {"pixel_mask": batch.geometry.mask(lambda lines: send(lines.astype(np.int64)))}


def _sam(given: _Attributes) -> Fields:
    if given.do_center_crop:
        raise Unsupported("it has do_center_crop")
    if not given.do_resize:
        return _pad(given)
    side = given.sides("size", "longest_edge")["longest_edge"]
    return {"resize": side, "resize_rule": "sam"} | _pad(given)


def _sam_extras(batch: Batch, spec: Transform, send: Send) -> dict[str, Any]:
    geometry = batch.geometry
    original, resized = send(geometry.original_size), send(geometry.size)
    return {"original_sizes": original, "reshaped_input_sizes": resized}


def _grids(batch: Batch, spec: Any) -> Any:
    return batch.geometry.size // spec.patches.size


def _siglip2(given: _Attributes) -> Fields:
    patches = Patches(given.patch_size, count=given.max_num_patches)
    rule = "patches" if given.do_resize else "shorter"
    return {"resize_rule": rule, "patches": patches, "pad_value": 0, "layout": "NHWC"}


def _siglip2_extras(batch: Batch, spec: Transform, send: Send) -> dict[str, Any]:
    grids = _grids(batch, spec)
    mask = np.arange(batch.shape[1]) < grids.prod(axis=1, keepdims=True)
    return {"pixel_attention_mask": send(mask.astype(np.int32)), "spatial_shapes": send(grids)}


def _qwen(given: _Attributes) -> Fields:
    patches = Patches(given.patch_size, given.merge_size, given.temporal_patch_size)
    if not given.do_resize:
        return {"patches": patches}
    size = given.sides("size", "shortest_edge longest_edge")
    areas = {  # the older names override the size
        "min_area": size["shortest_edge"] if given.min_pixels is None else given.min_pixels,
        "max_area": size["longest_edge"] if given.max_pixels is None else given.max_pixels,
    }
    return {"patches": patches, "multiple": patches.size * patches.merge} | areas


def _qwen_extras(batch: Batch, spec: Transform, send: Send) -> dict[str, Any]:
    grids = _grids(batch, spec)
    return {"image_grid_thw": send(np.hstack([np.ones_like(grids[:, :1]), grids]))}


def _internvl(given: _Attributes) -> Fields:
    if not given.crop_to_patches:
        return _resize(given)
    height, width = given.pair("size")
    if height != width:
        raise Unsupported(f"its tiles are {width}x{height}, and only square ones are known")
    return {"tiles": Tiles(height, given.min_patches, given.max_patches)}


def _dpt(given: _Attributes) -> Fields:
    if given.do_pad or given.do_reduce_labels or given.do_center_crop or not given.do_resize:
        raise Unsupported("it pads, crops, reduces labels or does not resize")
    size, multiple = given.pair("size"), given.ensure_multiple_of
    fields = {"resize": size, "ragged": given.wants_a_list}
    if given.keep_aspect_ratio:
        return fields | {"resize_rule": "dpt", "multiple": multiple}
    if size[0] % multiple or size[1] % multiple:
        raise Unsupported(f"its size is no multiple of {multiple}")
    return fields


def _gemma3(given: _Attributes) -> Fields:
    names = "min_crop_size", "max_num_crops", "min_ratio_to_activate"
    limits = [getattr(given, f"pan_and_scan_{name}") for name in names]
    if not given.do_pan_and_scan:
        return _resize(given)
    if None in limits or given.backend == "pil":
        raise Unsupported("its pan-and-scan lacks a limit, or is on the PIL backend")
    scan = given.pan_and_scan_batched

    @functools.lru_cache(4096)
    def crops_of(height: int, width: int) -> list[Box]:
        import torch

        views = scan(torch.empty(1, 1, height, width, device="meta"), *limits)
        return [(*divmod(view.storage_offset(), width), *view.shape[2:]) for view in views]

    return {"resize": given.pair("size"), "crops_of": crops_of}


def _gemma3_extras(batch: Batch, spec: Transform, send: Send) -> dict[str, Any]:
    return {"num_crops": send(np.zeros(batch.shape[0], np.int64))}


class _ResizingValues(Transform):
    """Resizes the float32 values that it converts to. Nothing else may follow its resize."""

    @functools.cached_property
    def numbers(self) -> Ints:
        *sizing, _, grey, fill = super().numbers
        return np.array([*sizing, TORCH_VALUES, grey, fill], np.int64)


def _dinov3(given: _Attributes) -> Fields:
    """It rescales, resizes the floats, and only then normalises."""
    is_usual = given.do_rescale and given.do_resize and not given.do_center_crop
    if not is_usual or default_dtype() != "float32" or given.backend == "pil":
        raise Unsupported("it does more or less than rescale to float32, resize and normalise")
    moments = (given.image_mean, given.image_std) if given.do_normalize else None
    values = {"scaling": "multiply", "mean": None, "std": None, "arithmetic": "torch_float"}
    return values | {"resize": given.pair("size"), "make": _ResizingValues, "moments": moments}


def _tiled(given: _Attributes, tiling: Tiling) -> Fields:
    if not given.do_pad or given.backend == "pil" or default_dtype() != "float32":
        raise Unsupported("its tiles are not padded, not float32, or made by the PIL backend")
    return {"resize": (tiling.side, tiling.side), "tiling": tiling}


def _idefics3(given: _Attributes) -> Fields:
    side = given.sides("max_image_size", "longest_edge")["longest_edge"]
    longest = given.sides("size", "longest_edge")["longest_edge"] if given.do_resize else None
    if longest is not None and not 0 < longest <= _IDEFICS3_LONGEST:
        raise Unsupported(f"its longest_edge is not from 1 to {_IDEFICS3_LONGEST}")
    flags = bool(given.do_image_splitting), bool(given.return_row_col_info)
    return _tiled(given, Idefics3Tiling(side, longest, *flags, given.kind)) | {"dtype": "float32"}


def _onevision(given: _Attributes) -> Fields:
    (side, width), canvases = given.pair("size"), np.array(given.image_grid_pinpoints, object)
    if side != width or side < 1 or given.do_center_crop or given.crop_size:
        raise Unsupported("its tiles are not square, or it has a crop")
    are_pairs = type(given.image_grid_pinpoints) is list and canvases.shape[1:] == (2,)
    if not (are_pairs and all(type(n) is int and n > 0 == n % side for n in canvases.flat)):
        raise Unsupported("its image_grid_pinpoints are not a list of whole tiles' sizes")
    return _tiled(given, OnevisionTiling(side, tuple(map(tuple, canvases))))


class _Family(NamedTuple):
    """Besides a Transform's fields, `fields` may give its class as `make`, and those of Read."""

    fields: Callable[[_Attributes], Fields]
    extras: Extras = lambda batch, spec, send: {}


class Read(NamedTuple):
    """crops_of: gives an image's boxes, each of which has a row after the whole image's.
    moments: the mean and the deviation by which the Transform's result is yet to be normalised.
    tiling: cuts the images up. The Transform then makes one tile of a whole image."""

    transform: Transform
    extras: Extras
    crops_of: Callable[[int, int], list[Box]] | None
    moments: tuple[Any, Any] | None
    tiling: Tiling | None


_MODELS = {
    "ConvNext": _Family(_convnext),
    "Detr": _Family(lambda given: _resize(given) | _pad(given), _detr_extras),
    "DINOv3ViT": _Family(_dinov3),
    "DPT": _Family(_dpt),
    "Gemma3": _Family(_gemma3, _gemma3_extras),
    "GotOcr2": _Family(_internvl, lambda batch, spec, send: {"num_patches": send(batch.counts)}),
    "Idefics3": _Family(_idefics3),
    "LlavaOnevision": _Family(_onevision),
    "Qwen2VL": _Family(_qwen, _qwen_extras),
    "Sam": _Family(_sam, _sam_extras),
    "Siglip2": _Family(_siglip2, _siglip2_extras),
    "SmolVLM": _Family(_idefics3),
}


def _values(given: _Attributes) -> Fields:
    rescales, normalises = given.do_rescale, given.do_normalize
    if rescales and given.rescale_factor != 1 / 255:
        raise Unsupported(f"its rescale_factor is {given.rescale_factor}, and not 1/255")
    if not (rescales or normalises):
        return {"scaling": "none"}
    fields: Fields = {"dtype": "float32", "scaling": "divide" if rescales else "none"}
    moments = {"mean": given.image_mean, "std": given.image_std} if normalises else {}
    if given.backend == "pil" or not rescales:
        return fields | moments
    # This backend applies the factor in torch's default type: to the pixels, or else to `moments`.
    dtype = default_dtype()
    if not normalises:
        return {"scaling": "multiply", "precision": dtype, "dtype": dtype}
    if dtype == "float32":
        return fields | moments | {"scaling": "fused"}
    for name, values in moments.items():
        checked: Any = check_per_channel(name, values, 3)
        fields[name] = rounded(rounded(checked, dtype) * 255, dtype)
    return fields | {"scaling": "none"}


def _changes_nothing(kind: type) -> bool:
    """Tells whether a class adds only defaults and methods that its bases do not call. Those of
    transformers restate `preprocess` for its documentation."""
    restated = {"__init__", "preprocess"} if _is_of_a_model(kind) else {"__init__"}
    own = {name for name, member in vars(kind).items() if hasattr(member, "__get__")} - restated
    return not any(hasattr(base, name) for name in own for base in kind.__bases__)


def _is_of_a_model(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def _model_of(processor: Any) -> _Family:
    """Finds the first class that does anything of its own."""
    if hasattr(processor, "image_processor"):
        raise Unsupported("it handles more than images; pass its image_processor")
    if getattr(processor, "backend", None) not in ("pil", "torchvision"):
        raise Unsupported("it has no known backend; it may be from an older transformers")
    for kind in type(processor).__mro__:
        name = kind.__name__.removesuffix("Pil").removesuffix("ImageProcessor")
        if _is_of_a_model(kind) and name in _MODELS:
            return _MODELS[name]
        if kind.__module__ == "transformers.image_processing_backends":
            return _Family(_plain)
        if len(kind.__bases__) > 1 or not _changes_nothing(kind):
            break
    raise Unsupported("it has steps of its own, for which there is no Transform")


def _on_tensors(filter: str) -> Fields:
    """Says how the torchvision backend resizes. It takes bicubic if torchvision has no Lanczos."""
    try:
        return {"filter": filter, "arithmetic": arithmetic_on_tensors(filter, in_v2=True)}
    except Unsupported:
        if filter != "lanczos":
            raise
    return _on_tensors("bicubic")


def tiling_of(processor: Any, settings: Mapping[str, Any]) -> Tiling:
    """Reads only the tiling of a processor that has one. Raises Unsupported."""
    tiling: Tiling = _model_of(processor).fields(_Attributes(processor, settings))["tiling"]
    return tiling


def read_processor(processor: Any, arguments: Mapping[str, Any]) -> Read:
    """Reads a processor into a Transform. `arguments` are keywords of its call."""
    with naming(type(processor).__name__):
        model, given = _model_of(processor), _Attributes(processor, arguments)
        filter = filter_name("bilinear" if given.resample is None else given.resample, "pillow")
        fields: Fields = {"filter": filter, "layout": "NCHW"} | _values(given) | model.fields(given)
        make = fields.pop("make", Transform)
        more = [fields.pop(name, None) for name in Read._fields[2:]]
        if given.backend != "pil" and make is Transform and Transform(**fields).resizes:
            fields |= _on_tensors(filter)
        given.check_all_read()
        return Read(make(**fields), model.extras, *more)


def settings_of(processor: Any, arguments: Mapping[str, Any]) -> str:
    """A text that changes with anything that `read_processor` or the processor's call may read."""
    names = getattr(getattr(processor, "valid_kwargs", None), "__annotations__", ())
    named = {name: getattr(processor, name, None) for name in names}
    settings = vars(processor) | named | dict(arguments)
    # An array's own text leaves digits out.
    arrays = [value.tolist() for value in settings.values() if hasattr(value, "tolist")]
    return repr((settings, arrays, default_dtype()))

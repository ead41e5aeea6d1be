"""transformers' image processors, on their torchvision and PIL backends.

A model is an entry of `_MODELS`: a function from its settings to a Transform's fields, and one from
the finished batch to whatever its dict has besides `pixel_values`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from warmpix.api.tensors import Batch
from warmpix.errors import InvalidArgumentError
from warmpix.transform.grids import Patches, Tiles
from warmpix.transform.readers.pipeline import Unsupported, naming
from warmpix.transform.spec import Transform

Fields: TypeAlias = dict[str, Any]
Send: TypeAlias = Callable[[Any], Any]  # from a NumPy array to a tensor on the batch's device
Extras: TypeAlias = Callable[[Batch, Transform, Send], dict[str, Any]]

_CONVNEXT_SQUASHES_FROM = 384


class _Settings:
    """A processor's attributes, under the arguments that it is called with."""

    def __init__(self, processor: Any, arguments: Mapping[str, Any]) -> None:
        self._processor, self._arguments = processor, arguments
        self.unread = set(arguments)

    def __getattr__(self, name: str) -> Any:
        self.unread.discard(name)
        return self._arguments.get(name, getattr(self._processor, name, None))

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


def _resize(given: _Settings) -> Fields:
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


def _crop_to(size: Any, given: _Settings) -> Fields:
    """The backends differ in where they put an odd pixel of padding."""
    return {"crop": size, "crop_rounding": "floor" if given.backend == "pil" else "truncate"}


def _crop(given: _Settings) -> Fields:
    return _crop_to(given.pair("crop_size"), given) if given.do_center_crop else {}


def _pad(given: _Settings) -> Fields:
    if not given.do_pad:
        return {}
    return {"pad": given.pair("pad_size") if given.pad_size else "largest", "pad_value": 0}


def _plain(given: _Settings) -> Fields:
    return _resize(given) | _crop(given) | _pad(given)


def _convnext(given: _Settings) -> Fields:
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


def _sam(given: _Settings) -> Fields:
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


def _siglip2(given: _Settings) -> Fields:
    patches = Patches(given.patch_size, count=given.max_num_patches)
    rule = "patches" if given.do_resize else "shorter"
    return {"resize_rule": rule, "patches": patches, "pad_value": 0, "layout": "NHWC"}


def _siglip2_extras(batch: Batch, spec: Transform, send: Send) -> dict[str, Any]:
    grids = _grids(batch, spec)
    mask = np.arange(batch.shape[1]) < grids.prod(axis=1, keepdims=True)
    return {"pixel_attention_mask": send(mask.astype(np.int32)), "spatial_shapes": send(grids)}


def _qwen(given: _Settings) -> Fields:
    patches = Patches(given.patch_size, given.merge_size, given.temporal_patch_size)
    if not given.do_resize:
        return {"patches": patches}
    size = given.sides("size", "shortest_edge longest_edge")
    areas = {"min_area": size["shortest_edge"], "max_area": size["longest_edge"]}
    return {"patches": patches, "multiple": patches.size * patches.merge} | areas


def _qwen_extras(batch: Batch, spec: Transform, send: Send) -> dict[str, Any]:
    grids = _grids(batch, spec)
    return {"image_grid_thw": send(np.hstack([np.ones_like(grids[:, :1]), grids]))}


def _internvl(given: _Settings) -> Fields:
    if not given.crop_to_patches:
        return _resize(given)
    height, width = given.pair("size")
    if height != width:
        raise Unsupported(f"its tiles are {width}x{height}, and only square ones are known")
    return {"tiles": Tiles(height, given.min_patches, given.max_patches)}


class _Model(NamedTuple):
    fields: Callable[[_Settings], Fields]
    extras: Extras = lambda batch, spec, send: {}


_MODELS = {
    "Bit": _Model(_plain),
    "CLIP": _Model(_plain),
    "ConvNext": _Model(_convnext),
    "Detr": _Model(lambda given: _resize(given) | _pad(given), _detr_extras),
    "GotOcr2": _Model(_internvl, lambda batch, spec, send: {"num_patches": send(batch.counts)}),
    "Qwen2VL": _Model(_qwen, _qwen_extras),
    "Sam": _Model(_sam, _sam_extras),
    "Siglip": _Model(_plain),
    "Siglip2": _Model(_siglip2, _siglip2_extras),
    "ViT": _Model(_plain),
}


def _values(given: _Settings) -> Fields:
    rescales, normalises = given.do_rescale, given.do_normalize
    if rescales and given.rescale_factor != 1 / 255:
        raise Unsupported(f"its rescale_factor is {given.rescale_factor}, and not 1/255")
    if not (rescales or normalises):
        return {"scaling": "none"}
    scaling = "divide" if given.backend == "pil" else "fused" if normalises else "multiply"
    fields = {"dtype": "float32", "scaling": scaling if rescales else "none"}
    return fields | ({"mean": given.image_mean, "std": given.image_std} if normalises else {})


def _model_of(processor: Any) -> _Model:
    kind = type(processor)
    if hasattr(processor, "image_processor"):
        raise Unsupported("it handles more than images; pass its image_processor")
    name = kind.__name__.removesuffix("Pil").removesuffix("ImageProcessor")
    if not kind.__module__.startswith("transformers.models.") or name not in _MODELS:
        raise Unsupported(f"the known image processors are those of {', '.join(_MODELS)}")
    if getattr(processor, "backend", None) not in ("pil", "torchvision"):
        raise Unsupported("it has no known backend; it may be from an older transformers")
    return _MODELS[name]


def read_processor(processor: Any, arguments: Mapping[str, Any]) -> tuple[Transform, Extras]:
    """`arguments` are keywords of the processor's call."""
    with naming(type(processor).__name__):
        model, given = _model_of(processor), _Settings(processor, arguments)
        fields: Fields = {
            "filter": "bilinear" if given.resample is None else given.resample,
            "arithmetic": "pillow" if given.backend == "pil" else "torch",
            "layout": "NCHW",
        }
        spec = Transform(**fields | _values(given) | model.fields(given))
        if unread := given.unread - {"do_convert_rgb"}:
            hint = "; give those in size" if unread & {"min_pixels", "max_pixels"} else ""
            raise InvalidArgumentError(f"it would not use {', '.join(sorted(unread))}{hint}")
    return spec, model.extras

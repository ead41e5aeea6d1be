"""The steps that open_clip's evaluation transforms have besides torchvision's."""

from typing import Any

from warmpix.frontends import timm, torchvision
from warmpix.frontends.reading import Pipeline, Reader, Unsupported


def _maybe_convert_mode(pipeline: Pipeline, step: Any) -> None:
    if step.mode != "RGB":
        raise Unsupported(f"it converts to {step.mode}")
    if not pipeline.is_tensor:
        pipeline.rgb()


def _maybe_to_tensor(pipeline: Pipeline, step: Any) -> None:
    """Its releases differ in what they do to a tensor."""
    torchvision.STEPS["torchvision.ToTensor"](pipeline, step)


STEPS: dict[str, Reader] = {
    "open_clip.CenterCropOrPad": lambda pipeline, step: pipeline.crop(step.size, step.fill),
    "open_clip.MaybeConvertMode": _maybe_convert_mode,
    "open_clip.MaybeToTensor": _maybe_to_tensor,
    "open_clip.ResizeKeepRatio": timm.STEPS["timm.ResizeKeepRatio"],
}

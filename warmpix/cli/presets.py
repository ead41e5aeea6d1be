"""`warmpix preset`: published models' preprocessing, as a file for `--presets`."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from warmpix.cli.streams import output, remark
from warmpix.engine.engine import Engine
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.transform import Transform
from warmpix.frontends.transformers import read_processor
from warmpix.service.bodies.presets import Presets


def _from_timm(model: str) -> Transform | None:
    """The evaluation transform of a model that timm lists. Needs no network, and no weights."""
    name = re.sub(r"^(hf[-_]hub:)?timm/", "", model)
    if "/" in name or os.path.isdir(model):
        return None
    with suppress(ImportError):
        import timm
        from timm.data import create_transform, resolve_data_config

        try:
            config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        except RuntimeError as error:  # an unknown tag
            raise InvalidArgumentError(str(error)) from None
        if config is not None:
            data = resolve_data_config(pretrained_cfg=config.to_dict())
            return Transform.like(cast(object, create_transform(**data)))
    return None


def _load_processor(model: str) -> Any:
    try:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
    except ImportError:
        raise InvalidArgumentError(
            "reading it needs timm, or the extra `transformers` for Hugging Face's models"
        ) from None
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(
            f"it is no model of an installed timm, and transformers says: {error}"
        ) from None


def _from_transformers(model: str) -> Transform:
    """A processor's transform, which has given the processor's own tensors on test images."""
    processor = _load_processor(model)
    if hasattr(processor, "val_transforms"):  # it wraps timm
        return Transform.like(cast(object, processor.val_transforms))
    read = read_processor(processor, {})
    if read.crops_of or read.moments or read.tiling or type(read.transform) is not Transform:
        raise InvalidArgumentError(
            f"{type(processor).__name__} does more than one transform can; "
            "use warmpix.torch.Processor"
        )
    from warmpix.torch.processor_reading import Reading  # which loads torch

    reading = Reading(processor, {}, None)
    with Engine(device="cpu", cache_size="64MiB") as engine:
        reading.check(engine)
    if reading.background:
        colour = ",".join(map(str, reading.background))
        remark(f"{model}: for images with alpha, ask with background={colour} too")
    return read.transform


def print_presets(models: Sequence[str]) -> int:
    """Prints one JSON object, with a line for each `MODEL` or `NAME=MODEL`."""
    presets: dict[str, Any] = {}
    for given in models:
        name, _, model = given.partition("=") if "=" in given else ("", "", given)
        name = name or (os.path.basename(os.path.abspath(model)) if os.path.isdir(model) else model)
        try:
            if name in presets:
                raise InvalidArgumentError(f"{name!r} is taken; write NAME=MODEL")
            presets[name] = (_from_timm(model) or _from_transformers(model)).to_dict()
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{model}: {error}") from None
    listing = Presets(presets).listing
    lines = [f"  {json.dumps(name)}: {json.dumps(members)}" for name, members in listing.items()]
    output("{\n" + ",\n".join(lines) + "\n}\n")
    return 0

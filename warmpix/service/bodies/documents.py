"""JSON bodies as models, within the limits."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from warmpix.errors import InvalidArgumentError
from warmpix.service.bodies.limits import BodyLimits
from warmpix.service.bodies.validation import refusal_of

Model = TypeVar("Model", bound=BaseModel)

_MOST_MEMBERS = 256  # far more than any object takes; an error for each of many takes seconds


def _checked(members: dict[str, Any]) -> dict[str, Any]:
    if len(members) > _MOST_MEMBERS:
        raise ValueError(f"an object has {len(members):,} members, and the most is {_MOST_MEMBERS}")
    return members


def load(data: bytes, limits: BodyLimits, what: str = "the body") -> Any:
    # Each value becomes an object, some twenty times the size of `[],`. Base64 has none of these.
    if len(data) > limits.description_size:
        limits.check_description(sum(map(data.count, (b",", b"[", b"{"))))
    try:
        return json.loads(data, object_hook=_checked)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{what} is not valid JSON: {error}") from None


def load_object(data: bytes, limits: BodyLimits, what: str = "the body") -> dict[str, Any]:
    document = load(data, limits, what)
    if not isinstance(document, dict):
        raise InvalidArgumentError(f'{what} must be a JSON object, such as {{"keys": [...]}}')
    return document


def take_images(document: dict[str, Any], limits: BodyLimits) -> list[str | None] | None:
    """Takes `images` out of a document, as they are too large to go through `validate`."""
    images = document.pop("images", None)
    if images is None:
        return None
    if not isinstance(images, list) or not all(isinstance(text, str | None) for text in images):
        raise InvalidArgumentError("images takes a list of strings: base64, or data URLs")
    limits.check_items(len(images))
    return images


def validate(model: type[Model], document: dict[str, Any], limits: BodyLimits) -> Model:
    """Validates by pydantic's rules for JSON, which refuse deep nesting and lone surrogates."""
    try:
        text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
        limits.check_description(len(text))
        return model.model_validate_json(text.encode(errors="backslashreplace"))
    except RecursionError:
        raise InvalidArgumentError("the JSON is nested too deeply") from None
    except ValidationError as error:
        raise refusal_of(error, "body") from None

"""The transforms that requests may ask for by name."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from warmpix.errors import InvalidArgumentError
from warmpix.service.bodies.schemas import BatchBody
from warmpix.service.bodies.validation import refusal_of

_NAME = re.compile(r"[\w./:@-]{1,128}")
_MOST_NAMED = 16


def _checked(name: str, members: Any) -> dict[str, Any]:
    """A preset's JSON in the form that `Transform.to_dict` gives."""
    if not _NAME.fullmatch(name):
        raise InvalidArgumentError("a name takes up to 128 letters, digits and _./:@-")
    if not isinstance(members, dict):
        raise InvalidArgumentError('expected a transform, as in {"thumbnail": {"fit": 256}}')
    try:
        return BatchBody.model_validate_json(json.dumps({"transform": members})).transform.to_dict()
    except ValidationError as error:
        raise refusal_of(error) from None


class Presets:
    """Checks the `presets` setting, and looks its transforms up by name, in any case."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        self.listing: dict[str, dict[str, Any]] = {}
        self._by_name: dict[str, dict[str, Any]] = {}
        for name, members in (given or {}).items():
            try:
                if name.lower() in self._by_name:
                    raise InvalidArgumentError("another name differs from it only in case")
                self.listing[name] = self._by_name[name.lower()] = _checked(name, members)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"the preset {name[:128]!r}: {error}") from None

    def under(self, name: str | None, transform: Any) -> Any:
        """The JSON of a transform, with a preset's members where it has none of its own."""
        if name is None or not isinstance(transform, dict):
            return transform
        if (members := self._by_name.get(name.lower())) is not None:
            return members | transform
        names = ", ".join(list(self.listing)[:_MOST_NAMED])
        more = ", and more at /v1/presets" * (len(self.listing) > _MOST_NAMED)
        known = f"it has {names}{more}" if names else "it was started with none in --presets"
        raise InvalidArgumentError(f"the server has no preset {name[:128]!r}; {known}")

"""The query parameters that several routes share."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, Self, cast

from fastapi import Request
from fastapi.datastructures import QueryParams
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warmpix.api.keys import Options
from warmpix.service.formats import Format
from warmpix.transform.spec import SIZE_PATTERN, Filter, Transform, parse_size


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)  # a misspelt name must not pass

    @classmethod
    def of(cls, request: Request) -> Self:
        """FastAPI's own parsing takes longer than a cache hit, and clients repeat their queries."""
        return cast(Self, _parse(cls, request.scope["query_string"]))

    def with_fields(self, fields: Mapping[str, bytes]) -> Self:
        """With a form's values as well."""
        texts = {name: value.decode(errors="replace").strip() for name, value in fields.items()}
        return cast(Self, _validate(type(self), self.model_dump(exclude_unset=True) | texts))


@functools.lru_cache(256)
def _parse(kind: type[Parameters], query: bytes) -> Parameters:
    return _validate(kind, dict(QueryParams(query)))


def _validate(kind: type[Parameters], values: dict[str, Any]) -> Parameters:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


class Storing(Parameters):
    exif: bool = Field(True, description="turn the image upright")
    store_size: int | None = Field(None, description="cache it scaled down to this shorter side")
    allow_truncated: bool = Field(False, description="decode what there is of a file cut short")
    background: str | None = Field(
        None,
        pattern=r"^[0-9]{1,3}(, ?[0-9]{1,3}){2}$",
        description="red,green,blue: what shows through transparent pixels",
    )

    def options(self) -> Options:
        colour = tuple(map(int, self.background.split(","))) if self.background else None
        return Options(self.exif, self.store_size, self.allow_truncated, colour)


class Viewing(Parameters):
    format: Format = "npy"
    resize: str | None = Field(
        None, pattern=SIZE_PATTERN, description="shorter side, or height,width"
    )
    crop: str | None = Field(
        None, pattern=SIZE_PATTERN, description="centre crop: side, or height,width"
    )
    filter: Filter = "bilinear"

    def transform(self) -> Transform | None:
        if self.resize is None and self.crop is None:
            return None
        resize, crop = (parse_size(text) if text else None for text in (self.resize, self.crop))
        return Transform(resize=resize, crop=crop, filter=self.filter)


class DecodeQuery(Storing, Viewing):
    pass


class AddQuery(Storing):
    format: Literal["json", "frame"] = "json"


class BatchQuery(Storing):
    format: Literal["npy", "raw", "frame"] = "npy"

"""The query parameters that several routes share."""

import functools
from typing import Literal, Self, cast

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


@functools.lru_cache(256)
def _parse(kind: type[Parameters], query: bytes) -> Parameters:
    try:
        return kind.model_validate(dict(QueryParams(query)))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


class Storing(Parameters):
    exif: bool = Field(True, description="turn the image upright")
    store_size: int | None = Field(None, description="cache it scaled down to this shorter side")

    def options(self) -> Options:
        return Options(self.exif, self.store_size)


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

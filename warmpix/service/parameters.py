"""The query parameters that several routes share."""

from typing import Annotated, Literal

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field

from warmpix.keys import Options
from warmpix.service.formats import Format
from warmpix.transform.spec import Filter, Transform

_SIZE = r"^[0-9]{1,6}([x,][0-9]{1,6})?$"


def _size(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    first, _, second = text.replace("x", ",").partition(",")
    return (int(first), int(second)) if second else int(first)


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt `resize` must not pass in silence


class Storing(Parameters):
    exif: bool = Field(True, description="turn the image upright")
    store_size: int | None = Field(None, description="cache it scaled down to this shorter side")

    def options(self) -> Options:
        return Options(self.exif, self.store_size)


class Viewing(Parameters):
    format: Format = "npy"
    resize: str | None = Field(None, pattern=_SIZE, description="shorter side, or height,width")
    crop: str | None = Field(None, pattern=_SIZE, description="centre crop: side, or height,width")
    filter: Filter = "bilinear"

    def transform(self) -> Transform | None:
        if self.resize is None and self.crop is None:
            return None
        return Transform(resize=_size(self.resize), crop=_size(self.crop), filter=self.filter)


class _Decoding(Storing, Viewing):
    pass


class _Adding(Storing):
    format: Literal["json", "frame"] = "json"


class _Batching(Storing):
    format: Literal["npy", "raw", "frame"] = "npy"


DecodeQuery = Annotated[_Decoding, Query()]
AddQuery = Annotated[_Adding, Query()]
BatchQuery = Annotated[_Batching, Query()]
GetQuery = Annotated[Viewing, Query()]

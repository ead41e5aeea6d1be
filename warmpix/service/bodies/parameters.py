"""The query parameters that several routes share."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, cast

from fastapi import Request
from fastapi.datastructures import QueryParams
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from warmpix.codecs.jpeg.format import JpegFormat, Subsampling
from warmpix.core.checks import SIZE_PATTERN, parse_size
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.transform import Transform
from warmpix.ops.resize.spec import Filter
from warmpix.service.bodies.responses import BatchFormat, Format
from warmpix.service.bodies.validation import refusal_of
from warmpix.service.middleware.ignored import note_ignored
from warmpix.service.parse_cache import ParseCache
from warmpix.sources.keys import Mode, Options


def _numbers(pattern: str, expected: str) -> tuple[Any, Any]:
    """Annotations for a list of numbers, which may have spaces, and brackets around it."""

    def read(text: str) -> str:
        tidied = ",".join(number.strip() for number in re.split("[x,]", text.strip("()[]")))
        if not re.fullmatch(pattern, tidied):
            raise ValueError(f"expected {expected}, not {text[:80]!r}")
        return tidied

    return Field(pattern=pattern), BeforeValidator(read)


Sides = Annotated[str, *_numbers(SIZE_PATTERN, "a side, or height,width")]
Levels = Annotated[str, *_numbers(r"^[0-9]{1,3}(,[0-9]{1,3}){2}$", "red,green,blue")]


class Parameters(BaseModel):
    """A route's query. Values may be in any case, but for JSON. A blank one counts as not given."""

    model_config = ConfigDict(extra="forbid", frozen=True)  # a misspelt name must not pass

    @classmethod
    def of(cls, request: Request) -> Self:
        """Parses a request's query, with a cache: FastAPI's parsing takes longer than a hit."""
        query = request.scope["query_string"]
        parameters, repeated = _queries.get((cls, query), len(query), lambda: _parse(cls, query))
        if repeated:
            note_ignored(request.scope, repeated)
        return cast(Self, parameters)

    def with_fields(self, fields: Mapping[str, bytes]) -> Self:
        """Adds a form's values to these parameters."""
        texts = [(name, value.decode("utf-8-sig", "replace")) for name, value in fields.items()]
        values = self.model_dump(exclude_unset=True) | dict(_tidied(type(self), texts))
        return cast(Self, _validate(type(self), values))


def _tidied(kind: type[Parameters], given: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    texts = [
        (name, (text if name == "transform" else text.lower()).strip()) for name, text in given
    ]
    return [(name, text) for name, text in texts if text or name not in kind.model_fields]


_queries = ParseCache[tuple[Parameters, list[str]]]()


def _parse(kind: type[Parameters], query: bytes) -> tuple[Parameters, list[str]]:
    """Parses a query. Also gives the names that are repeated, of which the last value counts."""
    given = _tidied(kind, QueryParams(query).multi_items())
    counts = Counter(name for name, _ in given)
    return _validate(kind, dict(given)), [name for name in counts if counts[name] > 1]


def _validate(kind: type[Parameters], values: dict[str, Any]) -> Parameters:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise refusal_of(error) from None


class Storing(Parameters):
    exif: bool = Field(True, description="turn the image upright")
    store_size: int | None = Field(None, description="cache it scaled down to this shorter side")
    store_filter: str | None = Field(None, description="how, such as bicubic or torch.bicubic")
    allow_truncated: bool = Field(False, description="decode what there is of a file cut short")
    background: Levels | None = Field(
        None, description="red,green,blue: what shows through transparent pixels"
    )
    mode: Mode = Field("RGB", description="unchanged keeps grey, palette indices and alpha")

    @field_validator("mode", mode="before")
    @classmethod
    def _spell_mode(cls, value: object) -> object:
        return "RGB" if value == "rgb" else value

    @functools.cached_property
    def options(self) -> Options:
        colour = tuple(map(int, self.background.split(","))) if self.background else None
        return Options(
            self.exif, self.store_size, self.allow_truncated, colour, self.store_filter, self.mode
        )


class Resizing(Parameters):
    """The members of a transform that may also be given one by one."""

    resize: Sides | None = Field(None, description="shorter side, or height,width")
    fit: Sides | None = Field(None, description="shrink to fit inside: side, or height,width")
    crop: Sides | None = Field(None, description="centre crop: side, or height,width")
    filter: Filter = "bilinear"

    def added_to(self, transform: Any) -> Any:
        """The JSON of a transform, with the members that were given here."""
        if not isinstance(transform, dict):
            return transform
        members = dict(transform)
        for name in sorted(self.model_fields_set & Resizing.model_fields.keys()):
            value = self.filter if name == "filter" else parse_size(getattr(self, name))
            members[name] = list(value) if isinstance(value, tuple) else value
            if transform.get(name) not in (None, members[name]):
                raise InvalidArgumentError(f"{name} has one value in transform, and one beside it")
        return members

    @functools.cached_property
    def spec(self) -> Transform | None:
        texts = self.resize, self.fit, self.crop
        if not any(texts):
            return None
        resize, fit, crop = (parse_size(text) if text else None for text in texts)
        return Transform(resize=resize, fit=fit, crop=crop, filter=self.filter)


class Transforming(Resizing):
    """What every route that gives pixels takes."""

    preset: str | None = Field(None, description="a transform's name, from /v1/presets")


class Viewing(Transforming):
    format: Format = "npy"
    quality: int = Field(95, ge=0, le=100, description="of format=jpeg, as Pillow counts it")
    subsampling: Subsampling = Field("4:2:0", description="of format=jpeg: its chroma's")

    @functools.cached_property
    def jpeg(self) -> JpegFormat | None:
        if self.format == "jpeg":
            return JpegFormat(self.quality, self.subsampling)
        if given := self.model_fields_set & {"quality", "subsampling"}:
            raise InvalidArgumentError(f"{min(given)} needs format=jpeg, not {self.format}")
        return None

    @field_validator("format", mode="before")
    @classmethod
    def _spell_format(cls, value: object) -> object:
        return "jpeg" if value == "jpg" else value


class DecodeQuery(Storing, Viewing):
    transform: str | None = Field(None, description="as JSON, with any member that /v1/batch takes")


class AddQuery(Storing):
    format: Literal["json", "frame"] = "json"


class EncodeQuery(AddQuery, Transforming):
    quality: int = Field(75, ge=0, le=100, description="as Pillow counts it")
    subsampling: Subsampling = Field("4:2:0", description="of the chroma")


class BatchQuery(Storing, Transforming):
    format: BatchFormat = "npy"

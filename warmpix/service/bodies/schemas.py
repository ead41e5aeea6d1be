"""The JSON that the routes take and give."""

from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from warmpix.api.results import Result
from warmpix.api.store import BatchRequest
from warmpix.frontends.boxes import RandomBoxes
from warmpix.frontends.transform import OnError, Transform
from warmpix.service.parse_cache import ParseCache
from warmpix.service.problems import Problem

T = TypeVar("T")
# These stop at the first wrong entry, as an error for each of a million would take seconds.
Entries: TypeAlias = Annotated[list[T], Field(fail_fast=True)]


class ImageResult(BaseModel):
    """The outcome for one image: either `error`, or the other fields."""

    name: str | None = Field(default=None, description="the upload's file name, or the path")
    key: str | None = None
    shape: tuple[int, ...] | None = Field(
        default=None, description="height, width, channels, unless a transform makes it another"
    )
    cached: bool | None = Field(
        default=None, description="a hit: nothing was decoded for this item"
    )
    stored: bool | None = Field(default=None, description="the image is in the cache now")
    decoder: str | None = None
    error: Problem | None = None

    @classmethod
    def of(cls, result: Result, name: str | None = None) -> "ImageResult":
        if result.error is not None:
            return cls(name=name, error=Problem.of(result.error))
        return cls(name=name, **result._asdict())


class ImageResults(BaseModel):
    images: list[ImageResult]


class ItemGeometry(BaseModel):
    """What a batch shows of an item's image. Pairs are (down, across)."""

    original_size: tuple[int, int]
    box: tuple[float, float, float, float] = Field(description="top, left, height, width")
    scale: tuple[float, float]
    size: tuple[int, int] = Field(description="of the picture, without its padding")
    padding: tuple[int, int, int, int] = Field(description="top, left, bottom, right")
    flip: bool
    vertical_flip: bool


class BatchItem(ImageResult):
    """The outcome for one item of a batch. `shape` is that of the image as it is cached."""

    start: int | None = Field(default=None, description="its first entry on the first axis")
    count: int | None = Field(default=None, description="how many entries it has there")
    geometry: ItemGeometry | None = Field(default=None, description="absent if a step may warp")


class BatchAnswer(BaseModel):
    shape: list[int]
    dtype: str
    images: list[BatchItem] = Field(description="one for each item, skipped ones too")
    data: str = Field(description="the tensor's bytes in base64: C-ordered, little-endian")


class EncodedImage(ImageResult):
    """The outcome for one item of /v1/encode. `shape` is that of the image as it is cached."""

    data: str | None = Field(default=None, description="the JPEG file in base64")


class EncodedImages(BaseModel):
    images: list[EncodedImage] = Field(description="one for each item, skipped ones too")


class Selection(BaseModel):
    model_config = ConfigDict(extra="forbid")

    keys: Entries[str | None] | None = Field(
        default=None, description="null stands for the next uploaded file, or of images"
    )
    paths: Entries[str] | None = Field(default=None, description="files under the server's root")
    images: list[str | None] | None = Field(default=None, description="base64, or data URLs")


_transforms = ParseCache[Transform]()
_WITH_FLAGS = "ragged", "thumbnail", "augment", "erase"
_MOST_VALUES = 16  # far more than any member but augment takes


def _has_boolean(value: Any) -> bool:
    """Whether a value has true or false where a number belongs."""
    if isinstance(value, dict):
        value = [member for name, member in value.items() if name not in _WITH_FLAGS]
    if isinstance(value, list):
        return not set(map(type, value)) <= {int, float} and any(map(_has_boolean, value))
    return isinstance(value, bool)


class BatchBody(Selection):
    transform: Transform = Transform()
    preset: str | None = Field(default=None, description="gives the members that transform lacks")
    boxes: Entries[tuple[int, int, int, int] | None] | RandomBoxes | None = Field(
        default=None, description="for each item: top, left, height, width"
    )
    flips: Entries[bool] | None = None
    sizes: Entries[tuple[int, int]] | None = Field(
        default=None, description="for each item: the height and width to resize it to"
    )
    seeds: Entries[int] | None = Field(
        default=None, description="for each item: what decides its augmentation and erasing"
    )
    steps: Entries[Entries[dict[str, Any]] | None] | None = Field(
        default=None, description="for each item: steps of its own, before the transform's augment"
    )
    on_error: OnError = "raise"

    @field_validator("transform", "boxes", "sizes", "seeds", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuses booleans, which pydantic would read as numbers, in the known members."""
        known = value
        if info.field_name == "transform" and isinstance(value, dict):
            known = {name: member for name, member in value.items() if hasattr(Transform, name)}
        if _has_boolean(known):
            raise ValueError("true and false are not numbers")
        return value

    @field_validator("transform", mode="wrap")
    @classmethod
    def _read_once(cls, value: Any, read: ValidatorFunctionWrapHandler) -> Any:
        """Parses a transform with a cache, since a loader sends the same with each batch."""
        for name, member in value.items() if isinstance(value, dict) else ():
            if name != "augment" and isinstance(member, list) and len(member) > _MOST_VALUES:
                raise ValueError(f"{name:.80} cannot have {len(member):,} entries")
        text = repr(value)
        return _transforms.get(text, len(text), lambda: read(value))

    def request(self) -> BatchRequest:
        return BatchRequest(
            self.transform,
            self.boxes,
            self.flips,
            self.on_error,
            sizes=self.sizes,
            seeds=self.seeds,
            steps=self.steps,
        )


class PresetList(BaseModel):
    presets: dict[str, dict[str, Any]] = Field(description="each name's transform")


class SharingInfo(BaseModel):
    socket: str


class Keys(BaseModel):
    keys: Entries[str]


class MissingKeys(BaseModel):
    missing: list[str]


class Health(BaseModel):
    status: str
    device: str
    decoder: str

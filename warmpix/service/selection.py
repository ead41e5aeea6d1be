"""Which images a request means: uploads, keys, or paths under the root."""

import asyncio
from typing import Generic, NamedTuple, TypeVar

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from warmpix.api import wire
from warmpix.decoder.limits import Limits
from warmpix.errors import ForbiddenPathError, InvalidArgumentError, TooLargeError, detached
from warmpix.api.keys import Key
from warmpix.service.root import Root
from warmpix.service.schemas import Selection
from warmpix.service.uploads import BodyLimits, Upload, read_parts
from warmpix.sources.kinds import Refused, Source

Model = TypeVar("Model", bound=BaseModel)
Body = TypeVar("Body", bound=Selection)


class Selected(NamedTuple, Generic[Body]):
    body: Body
    sources: list[Source]
    names: list[str | None]


class Selector:
    def __init__(self, limits: BodyLimits, file_limits: Limits, root: Root | None) -> None:
        self.limits, self._file_limits, self._root = limits, file_limits, root

    def _source_of(self, upload: Upload) -> bytes | Refused:
        refusal = self._file_limits.refusal_of_size(upload.size)
        return Refused(refusal) if refusal else upload.take()

    def _check_file(self, part: Upload) -> None:
        if part.size > (limit := self.limits.file_size):
            raise TooLargeError(f"the file is larger than max_file_size, {limit:,} bytes")

    def _check_description(self, part: Upload) -> None:
        if part.size > self.limits.json_size and _is_description(part):
            self.limits.check_json(part.size)

    def _parse(self, model: type[Model], upload: Upload) -> Model:
        try:
            return model.model_validate_json(upload.take())
        except ValidationError as error:
            raise RequestValidationError(
                [{**e, "loc": ("body", *e["loc"])} for e in error.errors()]
            ) from None

    async def json(self, request: Request, model: type[Model]) -> Model:
        """Under any content type."""
        parts = await read_parts(request, self.limits, lambda p: self.limits.check_json(p.size))
        return self._parse(model, parts[0] if parts else Upload())

    async def one_file(self, request: Request) -> bytes:
        files = _files_among(await read_parts(request, self.limits, self._check_file))
        if len(files) != 1:
            raise InvalidArgumentError(
                f"expected one image, got {len(files)}; /v1/images takes several"
            )
        source = self._source_of(files[0])
        if isinstance(source, Refused):
            raise detached(source.error)
        return source

    async def select(self, request: Request, model: type[Body]) -> Selected[Body]:
        parts = await read_parts(request, self.limits, self._check_description)
        described = next((part for part in parts if _is_description(part)), None)
        body = model() if described is None else self._parse(model, described)
        files = _files_among([part for part in parts if part is not described])
        if body.paths is not None:
            if files or body.keys is not None:
                raise InvalidArgumentError("paths cannot be mixed with keys or uploads")
            self.limits.check_items(len(body.paths))
            return Selected(body, await self._vet(body.paths), list(body.paths))
        if body.keys is None and not files:
            raise InvalidArgumentError("the request holds no file, keys or paths")
        keys = [None] * len(files) if body.keys is None else body.keys
        self.limits.check_items(len(keys))
        if keys.count(None) != len(files):
            raise InvalidArgumentError(f"keys has {keys.count(None)} nulls for {len(files)} files")
        remaining = iter(files)
        picked = [next(remaining) if key is None else Key.parse(key) for key in keys]
        sources = [self._source_of(p) if isinstance(p, Upload) else p for p in picked]
        return Selected(body, list(sources), [getattr(p, "name", None) for p in picked])

    async def _vet(self, paths: list[str]) -> list[Source]:
        root = self._root
        if root is None:
            raise ForbiddenPathError("paths need a server that was started with --root")
        return await asyncio.to_thread(lambda: list[Source](map(root.vet, paths)))


def _is_description(part: Upload) -> bool:
    """No image starts with a brace, so a bare body needs no content type to be known for JSON."""
    if part.field is None:
        return bool(part.pieces) and part.pieces[0].lstrip()[:1] == b"{"
    return part.field == wire.REQUEST_FIELD and part.name is None


def _files_among(parts: list[Upload]) -> list[Upload]:
    """Plain fields beside files are not images. Without any file, they are all there is to try."""
    return [part for part in parts if part.name is not None] or parts

"""What a request asks for, and of which images: uploads, base64, keys, or paths under the root."""

import itertools
import re
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from fastapi import Request

from warmpix.api import wire
from warmpix.codecs.limits import Limits
from warmpix.errors import (
    EmptyImageError,
    ForbiddenPathError,
    InvalidArgumentError,
    NotAnImageError,
    SourceError,
    TooLargeError,
    without_traceback,
)
from warmpix.frontends.transform import Transform
from warmpix.service.bodies import documents
from warmpix.service.bodies.forms import Form, is_inline
from warmpix.service.bodies.limits import BodyLimits
from warmpix.service.bodies.parameters import (
    DecodeQuery,
    Parameters,
    Resizing,
    Transforming,
    Viewing,
)
from warmpix.service.bodies.parts import BodyPart, read_parts
from warmpix.service.bodies.path_sandbox import PathSandbox
from warmpix.service.bodies.presets import Presets
from warmpix.service.bodies.responses import check_format
from warmpix.service.bodies.schemas import BatchBody, Selection
from warmpix.service.middleware.admission import ticket_of
from warmpix.service.middleware.ignored import note_ignored
from warmpix.service.parse_cache import ParseCache
from warmpix.service.threads import in_thread
from warmpix.sources import inline
from warmpix.sources.keys import checked_keys
from warmpix.sources.kinds import Refused, SharedFile, Source

Body = TypeVar("Body", bound=Selection)
Query = TypeVar("Query", bound=Parameters)

_QUICK_JSON = 16 << 10  # parsing more could hold the event loop up
_SMALL_JSON = 512 << 10  # whose copies are not counted
_JSON_COPIES = 2  # besides the body: its text and its strings, or those and their files
_NUMBERS = re.compile(r"[0-9]{1,18}(,[0-9]{1,18})+")
_URLENCODED = re.compile(r"[\w.%+\[\]-]{1,64}=")


class Requested(NamedTuple, Generic[Query, Body]):
    query: Query
    body: Body
    sources: list[Source]
    names: list[str | None]


def _refusal_of_text(body: BodyPart) -> NotAnImageError | None:
    """The error for a body that was meant as a form, or as JSON, where an image belongs."""
    start = "" if body.is_binary() else body.ascii()
    if start.startswith("{"):
        return NotAnImageError(
            "the body is JSON, and /v1/decode takes the image's own bytes; "
            '{"images": [base64]}, keys and paths go to /v1/images or /v1/batch'
        )
    if _URLENCODED.match(start):
        return NotAnImageError(
            "the body is a urlencoded form, which no route takes; "
            "send the image's own bytes, or multipart/form-data (curl -F, not -d)"
        )
    return None


class RequestReader:
    """Reads requests' sources and options. The URL and `request` beat a form's other fields."""

    def __init__(
        self, limits: BodyLimits, file_limits: Limits, sandbox: PathSandbox | None, presets: Presets
    ) -> None:
        self.limits, self.sandbox, self.presets = limits, sandbox, presets
        self._file_limits = file_limits
        self._transforms = ParseCache[Transform | None]()

    def _source_of(self, part: BodyPart) -> bytes | Refused:
        if is_inline(part):
            return self._source_of_text(part.take().decode(errors="replace"))
        refusal = self._file_limits.refusal_of_size(part.size)
        if refusal is None and part.field is None:
            refusal = _refusal_of_text(part)
        return Refused(refusal) if refusal else part.take()

    def _source_of_text(self, text: str | None) -> bytes | Refused:
        try:
            if text is None:
                raise EmptyImageError("null stands in this image's place")
            data = inline.bytes_of(text)
        except SourceError as error:
            return Refused(without_traceback(error))
        refusal = self._file_limits.refusal_of_size(len(data))
        return Refused(refusal) if refusal else data

    def _shared_files(self, request: Request) -> list[Source] | None:
        """The files that a sharing client has put into a segment. They count as a body."""
        if (described := request.headers.get(wire.FILES)) is None:
            return None
        session = request.headers.get(wire.SESSION)
        if session is None or not _NUMBERS.fullmatch(described):
            raise InvalidArgumentError(
                f"{wire.FILES} takes a segment and its files' sizes, and needs {wire.SESSION}"
            )
        segment, *sizes = map(int, described.split(","))
        self.limits.check_items(len(sizes))
        if sum(sizes) > (limit := self.limits.request_size):
            raise TooLargeError(f"the files are larger than max_request_size, {limit:,} bytes")
        ticket_of(request).take_body(sum(sizes))
        return [
            Refused(refusal)
            if (refusal := self._file_limits.refusal_of_size(size))
            else SharedFile(session, segment, start, size)
            for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        ]

    def _check_file(self, part: BodyPart) -> None:
        if part.size > (limit := self.limits.file_size):
            raise TooLargeError(f"the file is larger than max_file_size, {limit:,} bytes")

    def _check_part(self, part: BodyPart) -> None:
        """Limits a part's size. Only base64 and JSON with `images` may outgrow a description."""
        limits = self.limits
        if part.size <= min(limits.description_size, limits.file_size, limits.json_size):
            return
        if not part.holds_images and part.field in (None, wire.REQUEST_FIELD) and part.is_json():
            part.holds_images = '"images"' in part.ascii(limits.description_size)
            if not part.holds_images:
                limits.check_description(part.size)
        part.holds_images = part.holds_images or is_inline(part)
        if part.holds_images:
            limits.check_json(part.size)
        elif part.field is None:
            self._check_file(part)

    async def read_json(self, request: Request, model: type[documents.Model]) -> documents.Model:
        """Reads the body as JSON, under any content type."""
        limits = self.limits
        parts = await read_parts(request, limits, lambda part: limits.check_description(part.size))
        note_ignored(request.scope, [str(part.field) for part in parts[1:]])
        document = documents.load_object(parts[0].take() if parts else b"", limits)
        return documents.validate(model, document, limits)

    def _take_text(self, part: BodyPart) -> bytes:
        if not part.holds_images:
            self._check_file(part)
            self.limits.check_description(part.size)
        return part.take()

    def _with_fields(self, query: Query, form: Form, but: Iterable[str] = ()) -> Query:
        """Adds a form's fields to the query, and takes them out of `form`."""
        names = (form.fields.keys() & type(query).model_fields) - {*query.model_fields_set, *but}
        given = {name: self._take_text(form.fields.pop(name)) for name in names}
        return query.with_fields(given) if given else query

    def _take_json(self, form: Form, name: str) -> Any:
        text = self._take_text(form.fields.pop(name))
        if text.strip().isalpha() and text.strip() != b"null":  # as in on_error=skip
            return text.strip().decode()
        return documents.load(text, self.limits, f"the field {name!r}")

    def _read_transform(self, query: Viewing, text: str) -> Transform | None:
        data = (text or "null").encode(errors="backslashreplace")
        given = documents.load(data, self.limits, "'transform'")
        if given is None and query.preset is None:
            return query.spec
        members = query.added_to({} if given is None else given)
        document = {"transform": self.presets.under(query.preset, members)}
        spec = documents.validate(BatchBody, document, self.limits).transform
        check_format(spec, query.format)
        return None if spec == Transform(filter=spec.filter) else spec

    async def transform_of(self, query: Viewing) -> Transform | None:
        """What a query asks to be done to one image. None leaves it as it is."""
        text = (query.transform or "") if isinstance(query, DecodeQuery) else ""
        if not (text or query.preset):
            return query.spec
        filter = query.filter if "filter" in query.model_fields_set else None
        key = text, query.preset, query.resize, query.fit, query.crop, filter, query.format
        reading = key, (length := len(text)), lambda: self._read_transform(query, text)
        if length > _QUICK_JSON:
            return await in_thread(self._transforms.get, *reading)
        return self._transforms.get(*reading)

    async def read_one(
        self, request: Request, query: DecodeQuery
    ) -> tuple[DecodeQuery, Transform | None, Source]:
        spec = await self.transform_of(query)
        files = await read_parts(request, self.limits, self._check_file)
        if not files or files[0].field is not None:
            form = Form(files, DecodeQuery.model_fields)
            query = self._with_fields(query, form)
            spec, files = await self.transform_of(query), form.likeliest()
            note_ignored(request.scope, form.ignored(files))
        sent = self._shared_files(request) or files
        if len(sent) != 1:
            raise InvalidArgumentError(
                f"expected one image, got {len(sent)}; /v1/images takes several"
            )
        source = self._source_of(sent[0]) if isinstance(sent[0], BodyPart) else sent[0]
        if isinstance(source, Refused):
            raise without_traceback(source.error)
        return query, spec, source

    async def read_many(
        self, request: Request, query: Query, model: type[Body]
    ) -> Requested[Query, Body]:
        parts = await read_parts(request, self.limits, self._check_part, may_be_json=True)
        if parts and parts[0].field is None and parts[0].is_json():
            form = Form([], ())
            form.fields[wire.REQUEST_FIELD] = parts[0]
        else:
            names = {wire.REQUEST_FIELD, *type(query).model_fields, *model.model_fields}
            form = Form(parts, names)
        query = self._with_fields(query, form, but=Resizing.model_fields)  # `request` beats those
        texts = [*form.fields.values(), *filter(is_inline, form.rows())]
        if (size := sum(part.size for part in texts)) > _SMALL_JSON:
            ticket_of(request).take_body(_JSON_COPIES * size)
        if size > _QUICK_JSON:
            requested = await in_thread(self._gather, request, query, form, model)
        else:
            requested = self._gather(request, query, form, model)
        if (paths := requested.body.paths) is None:
            return requested
        return requested._replace(sources=await self._vet(paths), names=list(paths))

    def _gather(
        self, request: Request, query: Query, form: Form, model: type[Body]
    ) -> Requested[Query, Body]:
        """Collects all that a request asks for, but for the paths' sources."""
        body, images = self._describe(query, form, model)
        images = self._shared_files(request) or images
        wants_files = images is None and body.paths is None and None in (body.keys or [None])
        files = form.rows() if wants_files else form.files()
        note_ignored(request.scope, form.ignored(files))
        return Requested(query, body, *self._sources(body, files, images))

    def _describe(
        self, query: Parameters, form: Form, model: type[Body]
    ) -> tuple[Body, list[Source] | None]:
        """The body, and its `images`. Takes the fields that it uses out of `form`."""
        document: dict[str, Any] = {}
        if described := form.fields.pop(wire.REQUEST_FIELD, None):
            what = f"the field {described.field!r}" if described.field else "the body"
            document = documents.load_object(self._take_text(described), self.limits, what)
        given = document.get("transform")
        taken = {*query.model_fields_set, *(given if isinstance(given, dict) else ())}
        names = Resizing.model_fields.keys() - taken
        for name in (form.fields.keys() & model.model_fields) - document.keys():
            document[name] = self._take_json(form, name)
        if steps := {n: self._take_text(form.fields.pop(n)) for n in names & form.fields.keys()}:
            resizing = Resizing.model_validate({}).with_fields(steps)
            document["transform"] = resizing.added_to(document.get("transform", {}))
        if isinstance(query, Transforming):
            self._complete_transform(document, query)
        if isinstance(boxes := document.get("boxes"), dict) and type(boxes.get("seeds")) is list:
            self.limits.check_items(len(boxes["seeds"]))
        texts = documents.take_images(document, self.limits)
        body = documents.validate(model, document, self.limits)
        return body, None if texts is None else list(map(self._source_of_text, texts))

    def _complete_transform(self, document: dict[str, Any], query: Transforming) -> None:
        """Adds the query's members to a body's transform, and then the preset's."""
        name = query.preset if document.get("preset") is None else document["preset"]
        if not isinstance(name, str | None):
            return  # and `validate` refuses it
        if name is not None and query.preset not in (None, name.lower()):
            raise InvalidArgumentError("preset has one value in the JSON, and one beside it")
        if members := self.presets.under(name, query.added_to(document.get("transform", {}))):
            document["transform"] = members

    def _sources(
        self, body: Selection, files: list[BodyPart], images: list[Source] | None
    ) -> tuple[list[Source], list[str | None]]:
        """The request's sources and their names. Both are empty if it gives paths."""
        if body.paths is not None:
            if files or images is not None or body.keys is not None:
                raise InvalidArgumentError("paths cannot be mixed with keys, images or uploads")
            self.limits.check_items(len(body.paths))
            return [], []
        if files and images is not None:
            raise InvalidArgumentError("images cannot be mixed with uploads")
        if body.keys is None and images is None and not files:
            raise InvalidArgumentError("the request holds no file, images, keys or paths")
        sent = images or files
        keys = [None] * len(sent) if body.keys is None else body.keys
        self.limits.check_items(len(keys))
        if keys.count(None) != len(sent):
            raise InvalidArgumentError(f"keys has {keys.count(None)} nulls for {len(sent)} files")
        remaining, named = iter(sent), iter(checked_keys([key for key in keys if key is not None]))
        picked = [next(remaining) if key is None else next(named) for key in keys]
        sources = [self._source_of(p) if isinstance(p, BodyPart) else p for p in picked]
        return sources, [p.name if isinstance(p, BodyPart) else None for p in picked]

    async def _vet(self, paths: list[str]) -> list[Source]:
        sandbox = self.sandbox
        if sandbox is None:
            raise ForbiddenPathError("paths need a server that was started with --root")
        return await in_thread(lambda: list[Source](map(sandbox.vet, paths)))

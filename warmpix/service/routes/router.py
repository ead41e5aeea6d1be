"""The routes. docs/api.md describes them."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse

from warmpix.api import wire
from warmpix.api.results import Result
from warmpix.api.store import Delivery, Store
from warmpix.codecs.jpeg.format import LARGEST_SIDE, JpegFormat
from warmpix.codecs.pillow.writing import can_hold
from warmpix.core.admit import check_bytes
from warmpix.errors import (
    ForbiddenPathError,
    InvalidArgumentError,
    NotCachedError,
    PreconditionFailedError,
)
from warmpix.frontends.transform import Transform, check_encoding
from warmpix.ops.resize.views import axes_for
from warmpix.service.bodies.batch_responses import batch_response, files_response
from warmpix.service.bodies.limits import UploadLimits
from warmpix.service.bodies.parameters import (
    AddQuery,
    BatchQuery,
    DecodeQuery,
    EncodeQuery,
    Viewing,
)
from warmpix.service.bodies.request_sources import RequestReader
from warmpix.service.bodies.responses import (
    MEDIA_TYPES,
    image_headers,
    image_response,
    results_response,
)
from warmpix.service.bodies.schemas import (
    BatchBody,
    Health,
    ImageResult,
    ImageResults,
    Keys,
    MissingKeys,
    PresetList,
    Selection,
    SharingInfo,
)
from warmpix.service.load import Load
from warmpix.service.metrics import collect_own, exposition, families_of
from warmpix.service.middleware.admission import ticket_of
from warmpix.service.middleware.scope import route_path
from warmpix.service.routes import openapi
from warmpix.service.routes.conditions import (
    etag_of,
    fails_if_match,
    has_current_copy,
    is_conditional,
    is_repeatable,
    is_unchanged,
    refuse_if_match,
)
from warmpix.service.routes.files import RootFiles
from warmpix.settings import EngineSettings
from warmpix.sources.keys import Key, Options, checked_keys

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

_NO_OPTIONS = Options()  # a key names its own
_FILES = "/v1/files/"


def _check_client(request: Request, format: str) -> None:
    if format == "frame" and wire.COLUMNS not in request.headers:
        raise InvalidArgumentError(
            "this warmpix.Client is too old for the server; upgrade warmpix where the client runs "
            "(other programs ask for npy, raw or json, not for frame)"
        )


def _delivery_for(
    request: Request, format: str, session: str | None, jpeg: JpegFormat | None = None
) -> Delivery:
    _check_client(request, format)
    admit = ticket_of(request).take_answer
    if session is None or format != "frame":
        return Delivery(format != "json", admit, jpeg=jpeg)
    returned = re.findall(r"[0-9]{1,18}", request.headers.get(wire.RETURNED, ""))
    return Delivery(True, admit, session, tuple(map(int, returned)))


def _measure_view(
    shape: tuple[int, int, int], spec: Transform | None, settings: EngineSettings
) -> tuple[tuple[int, int, int], bool]:
    """A view's shape, and whether it is so large that GET might refuse it."""
    if spec is None:
        return shape, max(shape) > LARGEST_SIDE
    (axes,) = axes_for([shape[:2]], spec)
    (height, width), depth = axes["window"].tolist(), spec.depth_for(shape[2])
    longest = max(*shape[:2], *axes["resized"].tolist(), height, width)
    most_pixels = min(settings.max_pixels, settings.max_output_size // depth)
    return (height, width, depth), height * width > most_pixels or longest > LARGEST_SIDE


def _file_name(request: Request) -> str:
    """The name after /v1/files/. A server puts U+FFFD for bytes that are not UTF-8."""
    if "\ufffd" in (path := route_path(request.scope)):
        path = unquote(request.scope.get("raw_path") or path, errors="surrogateescape")
    return path.partition(_FILES)[2]


def build_router(
    store: Store, reader: RequestReader, load: Load, caching: dict[str, str]
) -> APIRouter:
    files = RootFiles(store, reader.sandbox) if reader.sandbox else None
    router = APIRouter(responses=openapi.PROBLEMS, generate_unique_id_function=openapi.name_of)

    async def prove_session(request: Request) -> str | None:
        """Proves a sharing session early, since an unproven one would not outlast a long upload."""
        if (session := request.headers.get(wire.SESSION)) is not None:
            await store.prove_session(session)
        return session

    async def fetch(request: Request, key: str, query: Viewing, spec: Transform | None) -> Response:
        delivery = _delivery_for(request, query.format, await prove_session(request), query.jpeg)
        answer = await store.image(Key(key), _NO_OPTIONS, spec, delivery)
        return await image_response(answer, query.format, query.jpeg)

    def admit_copy(delivery: Delivery, size: int) -> None:
        check_bytes(size, store.settings.max_output_size)
        delivery.admit(size)

    def get(path: str, **options: Any) -> Callable[[Endpoint], Endpoint]:
        """Adds a route for GET and HEAD, whose answers have no ETag."""
        options["dependencies"] = [Depends(refuse_if_match)]
        head = router.head(path, **options, include_in_schema=False)
        return lambda endpoint: head(router.get(path, **options)(endpoint))

    async def check_if_match(request: Request, key: str, *tag_starts: str) -> None:
        if fails_if_match(request, *tag_starts):
            await store.info(Key(key))  # an absent image is a 404 in any case
            raise PreconditionFailedError("If-Match names no current ETag of this image")

    async def key_to_change(request: Request, key: str) -> Key:
        """Checks If-Match, which the ETag of any view satisfies, and returns the key."""
        await check_if_match(request, key.lower(), f'"{key.lower()}.')
        return Key(key.lower())

    @router.post("/v1/decode", **openapi.DECODE)
    async def decode(request: Request) -> Response:
        """Decode one image, sent raw or as a multipart file, and return its pixels."""
        in_url = DecodeQuery.of(request)
        _, session = in_url.options, await prove_session(request)  # both may refuse it early
        query, spec, file = await reader.read_one(request, in_url)
        delivery = _delivery_for(request, query.format, session, query.jpeg)
        answer = await store.image(file, query.options, spec, delivery)
        return await image_response(answer, query.format, query.jpeg)

    @router.head(_FILES + "{path:path}", include_in_schema=False)
    @router.get(_FILES + "{path:path}", **openapi.FILE)
    async def get_file(request: Request) -> Response:
        """The pixels of a file under the server's root. It is decoded unless it is cached."""
        if files is None:
            raise ForbiddenPathError("/v1/files needs a server that was started with --root")
        query = DecodeQuery.of(request)
        spec, session = await reader.transform_of(query), await prove_session(request)
        delivery = _delivery_for(request, query.format, session, query.jpeg)
        file = await files.find(_file_name(request), query.options)
        conditional, repeatable = is_conditional(request), is_repeatable(spec) and not session

        def validators(key: str | None) -> dict[str, str]:
            if not repeatable:
                return {"Cache-Control": "no-store"}
            return {"ETag": etag_of(str(key), query, spec), **caching}

        if conditional and file.key:  # the engine need not be asked
            headers = validators(file.key)
            if is_unchanged(request, headers.get("ETag")):
                return Response(None, 304, headers)
        answer = await files.image(file, spec, delivery)
        headers = validators(answer.results[0].key)
        if conditional and is_unchanged(request, headers.get("ETag")):
            return Response(None, 304, headers)
        return await image_response(answer, query.format, query.jpeg, headers)

    @router.post("/v1/images", **openapi.ADD)
    async def add_images(request: Request) -> Response:
        """Decode and cache images. Each has its own result, in order."""
        query = AddQuery.of(request)
        await prove_session(request)
        query, _, sources, names = await reader.read_many(request, query, Selection)
        _check_client(request, query.format)
        results = await store.add(sources, query.options)
        if query.format == "frame":
            return results_response(results)
        images = ImageResults(images=list(map(ImageResult.of, results, names)))
        return Response(images.model_dump_json(exclude_none=True), media_type=MEDIA_TYPES["json"])

    @router.post("/v1/batch", **openapi.BATCH)
    async def batch(request: Request) -> Response:
        """One tensor from many images."""
        query, session = BatchQuery.of(request), await prove_session(request)
        query, body, sources, names = await reader.read_many(request, query, BatchBody)
        delivery = _delivery_for(request, query.format, session)
        answer = await store.batch(sources, query.options, body.request(), delivery)
        admit = functools.partial(admit_copy, delivery)
        return await batch_response(answer, names, body.transform, query.format, admit)

    @router.post("/v1/encode", **openapi.ENCODE)
    async def encode(request: Request) -> Response:
        """A JPEG file for each of many images. It takes the body of /v1/batch."""
        query = EncodeQuery.of(request)
        await prove_session(request)
        query, body, sources, names = await reader.read_many(request, query, BatchBody)
        _check_client(request, query.format)
        check_encoding(body.transform, body.on_error)
        jpeg = JpegFormat(query.quality, query.subsampling)
        delivery = Delivery(admit=ticket_of(request).take_answer, jpeg=jpeg)
        answer = await store.encode(sources, query.options, body.request(), delivery)
        admit = functools.partial(admit_copy, delivery)
        return await files_response(answer, names, query.format, admit)

    @router.post("/v1/images/missing", **openapi.MISSING)
    async def missing_images(request: Request) -> MissingKeys:
        """Which of these keys need uploading."""
        keys = (await reader.read_json(request, Keys)).keys
        reader.limits.check_items(len(keys))
        return MissingKeys(missing=list(await store.missing(checked_keys(keys))))

    @get("/v1/images")
    async def list_images() -> Keys:
        """The key of every cached image."""
        return Keys(keys=list(await store.keys()))

    @router.delete("/v1/images", status_code=204)
    async def clear_images() -> None:
        """Empty the cache."""
        await store.clear()

    @router.head("/v1/images/{key}", **openapi.HEAD)
    @router.get("/v1/images/{key}", **openapi.GET)
    async def get_image(request: Request, key: str) -> Response:
        """A cached image's pixels. HEAD gives only their headers, and counts no hit or miss."""
        query = Viewing.of(request)
        key, spec = key.lower(), await reader.transform_of(query)
        etag = etag_of(key, query, spec) if is_repeatable(spec) else None
        await check_if_match(request, key, *filter(None, [etag]))
        unchanged = has_current_copy(request, etag or "*")
        if unchanged or request.method == "HEAD":  # a cache adopts these headers for its copy
            info = await store.info(Key(key))
            shape, doubtful = _measure_view(info.shape, query.spec, store.settings)
            headers = image_headers(Result(info.key, shape, True, info.decoder, True))
            if doubtful or query.preset or not can_hold(query.format, shape[2]):
                made = await fetch(request, key, query, spec)
                headers["X-Image-Shape"] = made.headers["X-Image-Shape"]
            headers |= {"X-Reads": str(info.reads), "X-Pinned": str(info.pinned).lower()}
            response = Response(None, 304 if unchanged else 200, headers, MEDIA_TYPES[query.format])
            del response.headers["content-length"]
        else:
            response = await fetch(request, key, query, spec)
        response.headers.update({"ETag": etag} if etag else {"Cache-Control": "no-store"})
        return response

    @router.delete("/v1/images/{key}", status_code=204)
    async def delete_image(request: Request, key: str) -> None:
        """Drop an image from the cache."""
        if not await store.remove(await key_to_change(request, key)):
            raise NotCachedError.of(key)

    @router.put("/v1/images/{key}/pin", status_code=204)
    async def pin_image(request: Request, key: str) -> None:
        """Exempt an image from eviction."""
        await store.set_pinned(await key_to_change(request, key), True)

    @router.delete("/v1/images/{key}/pin", status_code=204)
    async def unpin_image(request: Request, key: str) -> None:
        """Let an image be evicted again."""
        await store.set_pinned(await key_to_change(request, key), False)

    @get("/v1/presets")
    async def list_presets() -> PresetList:
        """The transforms that `preset` may name."""
        return PresetList(presets=reader.presets.listing)

    @get("/v1/limits")
    async def upload_limits() -> UploadLimits:
        """How large a file and a request may be, so that a client need not send one to find out."""
        limits = reader.limits
        return UploadLimits(max_file_size=limits.file_size, max_request_size=limits.request_size)

    @get("/v1/sharing")
    async def sharing_info(request: Request) -> SharingInfo:
        """Where a client on this machine connects to get device tensors."""
        await prove_session(request)
        return SharingInfo(socket=await store.sharing_socket())

    @get("/v1/stats", **openapi.STATS)
    async def stats() -> Response:
        """Live counters and memory use."""
        return JSONResponse(await store.stats() | load.stats())

    @get("/metrics", **openapi.METRICS)
    async def metrics(request: Request) -> Response:
        """For Prometheus."""
        families = await store.metrics([*families_of(load.stats()), *collect_own()])
        text, media_type = exposition(families, request.headers.get("accept", ""))
        return Response(text, media_type=media_type)

    @get("/healthz")
    async def health() -> Health:
        """Fails once the GPU has failed for good, so that a supervisor restarts the process."""
        return Health(status="ok", **(await store.health())._asdict())

    @get("/readyz")
    async def readiness() -> Health:
        """Passes only once the kernels are compiled and a test decode was right."""
        return Health(status="ok", **(await store.readiness())._asdict())

    return router

"""The routes. docs/api.md describes them."""

from typing import Any

from fastapi import APIRouter, Request, Response

from warmpix.errors import DeviceFaultError, InvalidArgumentError, NotCachedError
from warmpix.keys import Key, Options
from warmpix.results import Result
from warmpix.service.backend import Backend
from warmpix.service.formats import MEDIA_TYPES, Format
from warmpix.service.schemas import Health, ImageResult, ImageResults, Keys, MissingKeys
from warmpix.service.uploads import BodyLimits, read_uploads


def _headers(result: Result) -> dict[str, str]:
    return {
        "X-Image-Key": str(result.key),
        "X-Cache": "HIT" if result.cached else "MISS",
        "X-Decoder": str(result.decoder),
        "X-Image-Shape": ",".join(map(str, result.shape or ())),
    }


def _image_response(result: Result, body: memoryview, format: Format) -> Response:
    content = (
        ImageResult.of(result).model_dump_json(exclude_none=True) if format == "json" else body
    )
    return Response(content, headers=_headers(result), media_type=MEDIA_TYPES[format])


def _has_current_copy(request: Request, etag: str) -> bool:
    tags = request.headers.get("if-none-match", "").split(",")
    return any(tag.strip().removeprefix("W/") in (etag, "*") for tag in tags)


def build_router(backend: Backend, limits: BodyLimits) -> APIRouter:
    router = APIRouter()
    engine = backend.engine

    @router.post("/v1/decode")
    async def decode(request: Request, format: Format = "npy", exif: bool = True) -> Response:
        """Decode one image, sent raw or as a multipart file, and return its pixels."""
        uploads = await read_uploads(request, limits)
        if len(uploads) != 1:
            raise InvalidArgumentError(
                f"expected one image, got {len(uploads)}; /v1/images takes several"
            )
        if refusal := engine.limits.refusal_of_size(uploads[0].size):
            raise refusal
        return _image_response(
            *await backend.decode(uploads[0].take(), Options(exif), format), format
        )

    @router.post("/v1/images", response_model_exclude_none=True)
    async def add_images(request: Request, exif: bool = True) -> ImageResults:
        """Decode and cache images. Each has its own result, in order."""
        uploads = await read_uploads(request, limits)
        if not uploads:
            raise InvalidArgumentError("the request holds no file")
        refusals = [engine.limits.refusal_of_size(upload.size) for upload in uploads]
        files = [u.take() for u, refusal in zip(uploads, refusals, strict=True) if not refusal]
        added = iter(await backend.add(files, Options(exif)))
        results = [
            Result.failure(None, refusal) if refusal else next(added) for refusal in refusals
        ]
        names = [upload.name for upload in uploads]
        return ImageResults(images=list(map(ImageResult.of, results, names)))

    @router.post("/v1/images/missing")
    async def missing_images(body: Keys) -> MissingKeys:
        """Which of these keys need uploading."""
        limits.check_items(len(body.keys))
        return MissingKeys(missing=list(engine.missing(map(Key.parse, body.keys))))

    @router.head("/v1/images/{key}")
    @router.get("/v1/images/{key}")
    async def get_image(request: Request, key: str, format: Format = "npy") -> Response:
        """A cached image's pixels. HEAD probes for it, and counts no hit or miss."""
        etag = f'"{key}.{format}"'
        unchanged = _has_current_copy(request, etag)
        if unchanged or request.method == "HEAD":
            info = engine.info(key)
            headers = _headers(Result(info.key, info.shape, True, info.decoder, True))
            response = Response(None, 304 if unchanged else 200, headers, MEDIA_TYPES[format])
            del response.headers["content-length"]
        else:
            response = _image_response(*await backend.fetch(Key(key), format), format)
        response.headers["ETag"] = etag
        return response

    @router.delete("/v1/images/{key}", status_code=204)
    async def delete_image(key: str) -> None:
        """Drop an image from the cache."""
        if not await backend.call(engine.remove, key):
            raise NotCachedError.of(key)

    @router.get("/v1/stats")
    async def stats() -> dict[str, Any]:
        """Live counters and memory use."""
        return await backend.stats()

    @router.get("/healthz")
    async def health() -> Health:
        """Fails once the GPU has failed for good, so that a supervisor restarts the process."""
        if engine.fault:
            raise DeviceFaultError(*engine.fault.args)
        return Health(status="ok", device=engine.device, decoder=engine.decoder)

    return router

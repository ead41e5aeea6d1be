"""What FastAPI cannot infer, because the routes read their queries and bodies themselves."""

from typing import Any, get_args

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from pydantic.json_schema import models_json_schema

from warmpix.api import wire
from warmpix.service.bodies.parameters import (
    AddQuery,
    BatchQuery,
    DecodeQuery,
    EncodeQuery,
    Parameters,
    Resizing,
    Viewing,
)
from warmpix.service.bodies.responses import MEDIA_TYPES, BatchFormat, Format
from warmpix.service.bodies.schemas import (
    BatchAnswer,
    BatchBody,
    EncodedImages,
    ImageResult,
    ImageResults,
    Keys,
    Selection,
)
from warmpix.service.problems import MEDIA_TYPE, Problem
from warmpix.service.stats import Stats

_MODELS = (
    BatchAnswer,
    BatchBody,
    EncodedImages,
    ImageResult,
    ImageResults,
    Keys,
    Problem,
    Selection,
    Stats,
)
_BINARY = {"type": "string", "format": "binary"}
_HEADERS = {
    "X-Image-Key": "the key that the image is cached under",
    "X-Cache": "HIT or MISS",
    "X-Decoder": "the decoder that made the pixels",
    "X-Image-Shape": "height,width,channels, unless a transform makes it another",
    "X-Image-Dtype": "of an array: uint8, float16, bfloat16, float32 or float64",
    "X-Reads": "hits since the image was stored",
    "X-Pinned": "true or false",
    "X-Batch-Shape": "the tensor's sides, with commas",
    "X-Batch-Dtype": "uint8, float16, bfloat16, float32 or float64",
    "X-Skipped": "the places of skipped items, with commas",
    "X-Skipped-Codes": "why, as code=count with commas",
    "ETag": "for If-None-Match and If-Match",
    "Cache-Control": "the setting cache_control, or no-store if the transform has steps",
    "X-Ignored-Fields": "fields and repeated parameters that did nothing, with commas",
    "Retry-After": "seconds to wait",
}


def _reference(model: type) -> dict[str, Any]:
    return {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}


def _fields_of(query: type[Parameters]) -> dict[str, Any]:
    """The schema of each parameter, with its default in words.

    Swagger UI and generated clients send every `default`. But a value that is sent beats a form's,
    and may clash with the rest, as `quality` does with `format=npy`.
    """
    fields: dict[str, Any] = query.model_json_schema()["properties"]
    for field in fields.values():
        field.update(field.pop("anyOf", [{}])[0])  # its type, without null: None means not given
        if (default := field.pop("default", None)) is not None:
            said = f"default: {default if isinstance(default, str) else str(default).lower()}"
            field["description"] = "; ".join(filter(None, (field.get("description"), said)))
    return fields


def _form(query: type[Parameters], **fields: Any) -> dict[str, Any]:
    fields |= _fields_of(query)
    return {"multipart/form-data": {"schema": {"type": "object", "properties": fields}}}


def _json_body(model: type) -> dict[str, Any]:
    example: dict[str, Any] = {"keys": ["0" * 64]}
    if model is BatchBody:
        example["transform"] = {"resize": 256, "crop": 224}
    return {"application/json": _reference(model) | {"example": example}}


def _selection(model: type, query: type[Parameters], **fields: Any) -> dict[str, Any]:
    described = {"type": "string", "description": "the JSON body; a null key stands for a file"}
    fields |= {"files": {"type": "array", "items": _BINARY}, wire.REQUEST_FIELD: described}
    form = _form(query, **fields)
    return _takes(_json_body(model) | form, query)


def _takes(content: dict[str, Any] | None, query: type[Parameters] = Parameters) -> dict[str, Any]:
    fields = _fields_of(query)
    extra: dict[str, Any] = {
        "parameters": [
            {"name": name, "in": "query", "description": s.pop("description", ""), "schema": s}
            for name, s in fields.items()
        ]
    }
    if content:
        extra["requestBody"] = {"required": True, "content": content}
    return {"openapi_extra": extra}


def _headers(*names: str) -> dict[str, Any]:
    return {name: {"description": _HEADERS[name], "schema": {"type": "string"}} for name in names}


def _gives(
    *formats: Format | BatchFormat, json: type = ImageResult, headers: tuple[str, ...] = ()
) -> Any:
    content = {
        MEDIA_TYPES[f]: _reference(json) if f == "json" else {"schema": _BINARY} for f in formats
    }
    success = {"content": content, "headers": _headers(*headers)}
    return {"response_class": Response, "responses": {200: success}}


def _problem(description: str, *headers: str) -> dict[str, Any]:
    content = {MEDIA_TYPE: _reference(Problem)}
    return {"description": description, "content": content, "headers": _headers(*headers)}


_IMAGE = ("X-Image-Key", "X-Cache", "X-Decoder", "X-Image-Shape", "X-Image-Dtype")
_BATCH = ("X-Batch-Shape", "X-Batch-Dtype", "X-Skipped", "X-Skipped-Codes")
_IGNORED = "X-Ignored-Fields"
PROBLEMS: dict[int | str, dict[str, Any]] = {
    429: _problem("The service is full", "Retry-After"),
    "4XX": _problem("The request, or its image, is at fault"),
    "5XX": _problem("The service is at fault"),
}
GET = _gives(*get_args(Format), headers=(*_IMAGE, "ETag")) | _takes(None, Viewing)
HEAD = _gives(headers=(*_IMAGE, "ETag", "X-Reads", "X-Pinned")) | _takes(None, Viewing)
GET["responses"][304] = HEAD["responses"][304] = {"description": "The client's copy is current"}
DECODE = _gives(*get_args(Format), headers=(*_IMAGE, _IGNORED)) | _takes(
    {"application/octet-stream": {"schema": _BINARY}, **_form(DecodeQuery, file=_BINARY)},
    DecodeQuery,
)
FILE = _gives(*get_args(Format), headers=(*_IMAGE, "ETag", "Cache-Control")) | _takes(
    None, DecodeQuery
)
FILE["responses"][304] = GET["responses"][304]
FILE["openapi_extra"]["parameters"].insert(
    0, {"name": "path", "in": "path", "required": True, "schema": {"type": "string"}}
)
ADD = _gives("json", "frame", json=ImageResults, headers=(_IGNORED,)) | _selection(
    Selection, AddQuery
)
BATCH = _gives(*get_args(BatchFormat), json=BatchAnswer, headers=(*_BATCH, _IGNORED)) | _selection(
    BatchBody, BatchQuery, **_fields_of(Resizing)
)
ENCODE = _gives("json", "frame", json=EncodedImages, headers=(_IGNORED,)) | _selection(
    BatchBody, EncodeQuery, **_fields_of(Resizing)
)
MISSING = _takes(_json_body(Keys))
STATS = _gives("json", json=Stats)
METRICS: dict[str, Any] = {"response_class": PlainTextResponse}


def name_of(route: APIRoute) -> str:
    """The operation's id, which generated clients name their methods after."""
    return "probe_image" if route.methods == {"HEAD"} else route.name


def install(app: FastAPI, open_paths: frozenset[str] | None) -> None:
    """Adds the schemas that the descriptions above refer to, and the key if some paths need it."""
    generate = app.openapi

    def complete() -> dict[str, Any]:
        document = generate()
        _, schemas = models_json_schema(
            [(model, "validation") for model in _MODELS],
            ref_template="#/components/schemas/{model}",
        )
        document["components"]["schemas"].update(schemas["$defs"])
        if open_paths is not None:
            document["components"]["securitySchemes"] = {
                "key": {"type": "http", "scheme": "bearer"}
            }
            for path, operations in document["paths"].items():
                for operation in operations.values():
                    operation["security"] = [] if path in open_paths else [{"key": []}]
        return document

    app.openapi = complete  # type: ignore[method-assign]

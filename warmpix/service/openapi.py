"""What FastAPI cannot infer, because the routes read their queries and bodies themselves."""

from typing import Any

from fastapi import FastAPI, Response
from pydantic.json_schema import models_json_schema

from warmpix import wire
from warmpix.service.formats import MEDIA_TYPES, Format
from warmpix.service.parameters import AddQuery, BatchQuery, DecodeQuery, Parameters, Viewing
from warmpix.service.problems import MEDIA_TYPE, Problem
from warmpix.service.schemas import BatchBody, ImageResult, ImageResults, Keys, Selection

_MODELS = (BatchBody, ImageResult, ImageResults, Keys, Problem, Selection)
_BINARY = {"type": "string", "format": "binary"}


def _reference(model: type) -> dict[str, Any]:
    return {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}


def _form(**fields: Any) -> dict[str, Any]:
    return {"multipart/form-data": {"schema": {"type": "object", "properties": fields}}}


def _selection(model: type) -> dict[str, Any]:
    described = {"type": "string", "description": "the JSON body; a null key stands for a file"}
    form = _form(**{"files": {"type": "array", "items": _BINARY}, wire.REQUEST_FIELD: described})
    return {"application/json": _reference(model), **form}


def _takes(content: dict[str, Any] | None, query: type[Parameters] = Parameters) -> dict[str, Any]:
    fields = query.model_json_schema()["properties"]
    extra: dict[str, Any] = {
        "parameters": [{"name": name, "in": "query", "schema": s} for name, s in fields.items()]
    }
    if content:
        extra["requestBody"] = {"required": True, "content": content}
    return {"openapi_extra": extra}


def _gives(*formats: Format, json: type = ImageResult) -> dict[str, Any]:
    content = {
        MEDIA_TYPES[f]: _reference(json) if f == "json" else {"schema": _BINARY} for f in formats
    }
    return {"response_class": Response, "responses": {200: {"content": content}}}


PROBLEMS: dict[int | str, dict[str, Any]] = {
    statuses: {"description": "A problem document", "content": {MEDIA_TYPE: _reference(Problem)}}
    for statuses in ("4XX", "5XX")
}
GET = _gives(*MEDIA_TYPES) | _takes(None, Viewing)
GET["responses"][304] = {"description": "The client's copy is current"}
DECODE = _gives(*MEDIA_TYPES) | _takes(
    {"application/octet-stream": {"schema": _BINARY}, **_form(file=_BINARY)}, DecodeQuery
)
ADD = _gives("json", "frame", json=ImageResults) | _takes(_selection(Selection), AddQuery)
BATCH = _gives("npy", "raw", "frame") | _takes(_selection(BatchBody), BatchQuery)
MISSING = _takes({"application/json": _reference(Keys)})


def install(app: FastAPI) -> None:
    """Adds the schemas that the descriptions above refer to."""
    generate = app.openapi

    def complete() -> dict[str, Any]:
        document = generate()
        _, schemas = models_json_schema(
            [(model, "validation") for model in _MODELS],
            ref_template="#/components/schemas/{model}",
        )
        document["components"]["schemas"].update(schemas["$defs"])
        return document

    app.openapi = complete  # type: ignore[method-assign]

"""pydantic's complaints as one error, which says where a misplaced option belongs."""

from dataclasses import fields

from pydantic import ValidationError

from warmpix.errors import InvalidArgumentError
from warmpix.frontends.transform import Transform
from warmpix.sources.keys import Options

_MOST_SHOWN = 8
_UNKNOWN_NAME = ("extra_forbidden", "unexpected_keyword_argument")
_IN_TRANSFORM = 'inside "transform", in the JSON body of /v1/batch or the URL of /v1/decode'
_IN_DECODING_URL = "in the URL of the POST that decodes"
_PLACES = {
    name: place
    for names, place in {
        " ".join(field.name for field in fields(Options)): _IN_DECODING_URL,
        " ".join(field.name for field in fields(Transform)): _IN_TRANSFORM,
        "format": "in the URL",
        "preset": "in the URL of a route that gives pixels",
        "quality subsampling": "in the URL, with format=jpeg or of /v1/encode",
        "resize fit crop filter": f"{_IN_TRANSFORM}, or in the URL of a route that gives pixels",
        "transform boxes flips sizes seeds steps on_error": (
            "at the top of the JSON body of /v1/batch"
        ),
        "keys paths images": "at the top of the JSON body of /v1/images or /v1/batch",
    }.items()
    for name in names.split()
}


def refusal_of(error: ValidationError, *within: str) -> InvalidArgumentError:
    """Turns a ValidationError into one of ours. `within` goes before each field's name."""
    faults = []
    for fault in error.errors()[:_MOST_SHOWN]:
        path, reason = [*within, *map(str, fault["loc"])], fault["msg"]
        if fault["type"] in _UNKNOWN_NAME and path[-1] in _PLACES:
            reason = f"not taken here; it belongs {_PLACES[path[-1]]}"
        faults.append(f"{'.'.join(path)}: {reason.removeprefix('Value error, ')}")
    return InvalidArgumentError("; ".join(faults))

"""X-Ignored-Fields, which names what did nothing in a request."""

from collections.abc import Iterable
from urllib.parse import quote

from starlette.types import Scope

_NAMES = "warmpix.ignored"
_MOST_NAMED, _LONGEST_NAME = 32, 64  # proxies refuse long headers


def note_ignored(scope: Scope, names: Iterable[str]) -> None:
    """Has them named in the answer, also if that is an error."""
    scope.setdefault(_NAMES, []).extend(names)


def ignored_header(scope: Scope) -> list[tuple[bytes, bytes]]:
    """Empty if nothing was ignored."""
    if not scope.get(_NAMES):
        return []
    names = list(dict.fromkeys(quote(name[:_LONGEST_NAME], safe="") for name in scope[_NAMES]))
    shown = names[:_MOST_NAMED] + ["..."] * (len(names) > _MOST_NAMED)
    return [(b"x-ignored-fields", ",".join(shown).encode())]

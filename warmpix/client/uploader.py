"""Names sources by key, and sends the files of only those that the server lacks."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from warmpix.api import wire
from warmpix.api.keys import Key, Options, keys_of, looks_like_key
from warmpix.api.results import Result
from warmpix.client.connection import Connection
from warmpix.device import Sizing
from warmpix.errors import NotCachedError, SourceError, TooLargeError
from warmpix.settings import usable_cores
from warmpix.sources.paths import Paths
from warmpix.sources.table import SourceTable

T = TypeVar("T")


class File(NamedTuple):
    """A source that can be sent if the server lacks it."""

    key: Key
    table: SourceTable
    row: int

    def size(self) -> int:
        return self.table.files(np.array([self.row])).sizes[0]

    def read(self) -> bytes:
        return self.table.read(self.row)


Resolved: TypeAlias = Key | File | SourceError


class Uploader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._paths = Paths(Sizing(1, 1), min(usable_cores(), 4))
        self._keys_per_probe = 1024  # lowered if the server takes fewer

    def missing(self, keys: Sequence[str]) -> list[Key]:
        asked = list(filter(looks_like_key, keys))
        present = set(asked)
        while asked:
            body = {"keys": asked[: self._keys_per_probe]}
            try:
                answer = self._connection.request("POST", "/v1/images/missing", json=body)
            except TooLargeError:
                if len(body["keys"]) == 1:
                    raise
                self._keys_per_probe = len(body["keys"]) // 2
                continue
            present.difference_update(answer.json()["missing"])
            del asked[: len(body["keys"])]
        return [Key(key) for key in keys if key not in present]

    def resolve(self, sources: object, options: Options, first_index: int = 0) -> list[Resolved]:
        """Hashes the files whose keys are not known."""
        table = SourceTable(sources, options, self._paths, first_index)
        table.hash_on_host(table.unnamed)
        resolved: list[Resolved] = [
            File(k, table, row) for row, k in enumerate(keys_of(table.keys))
        ]
        for row in table.named.tolist():
            key = table.sources[row]
            resolved[row] = Key(key) if looks_like_key(key) else NotCachedError.of(key)
        for row, error in table.errors.items():
            resolved[row] = error
        return resolved

    def exchange(
        self,
        resolved: list[Resolved],
        body: dict[str, Any],
        send: Callable[[dict[str, Any]], tuple[T, list[Result]]],
    ) -> tuple[T, list[Result]]:
        """Calls `send` with a request's content until no image is lacking that could be sent.

        An image may be evicted between the probe and its use. It then goes along with the next
        try, and on the third all do, so that one cannot fail for this reason.
        """
        keys = {place: item.key for place, item in enumerate(resolved) if isinstance(item, File)}
        lacking = set(self.missing(list(keys.values())))
        for attempt in range(3):
            answer, results = send(self._content(resolved, lacking, body))
            evicted = {
                k for place, k in keys.items() if isinstance(results[place].error, NotCachedError)
            }
            if not evicted:
                break
            lacking.update(keys.values() if attempt else evicted)
        return answer, [
            Result.failure(None, source) if isinstance(source, SourceError) else result
            for source, result in zip(resolved, results, strict=True)
        ]

    def _content(
        self, resolved: list[Resolved], lacking: set[Key], body: dict[str, Any]
    ) -> dict[str, Any]:
        """A source that failed here goes as an empty file, to keep the others in their places."""
        keys: list[Key | None] = []
        files = []
        for index, source in enumerate(resolved):
            key = source.key if isinstance(source, File) else source
            if isinstance(key, Key) and (key is source or key not in lacking):
                keys.append(key)
                continue
            data = b""
            try:
                data = source.read() if isinstance(source, File) else b""
            except SourceError as error:
                resolved[index] = error
            keys.append(None)
            files.append(("files", ("image", data)))
        described = json.dumps({"keys": keys, **body})
        return (
            {"data": {wire.REQUEST_FIELD: described}, "files": files}
            if files
            else {"content": described}
        )

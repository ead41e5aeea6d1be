"""Names sources by key, and sends the files of only those that the server lacks."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from warmpix import wire
from warmpix.client.connection import Connection
from warmpix.device import Sizing
from warmpix.errors import NotCachedError, SourceError, TooLargeError
from warmpix.keys import Key, Options, looks_like_key
from warmpix.results import Result
from warmpix.sources import Files, Item, Source, data_of

T = TypeVar("T")


class Uploader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._files = Files(Sizing(1, 1))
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

    def item_of(self, index: int, source: Source, options: Options) -> Item:
        """With its key. Raises a SourceError for a path that cannot be read."""
        item = self._files.item_of(index, source)
        self._files.find_digest(item)
        item.key = options.key(item.digest)
        return item

    def resolve(self, index: int, source: Source, options: Options) -> Key | Item | SourceError:
        if isinstance(source, Key):
            return Key(source) if looks_like_key(source) else NotCachedError.of(source)
        try:
            return self.item_of(index, source, options)
        except SourceError as error:
            return error

    def exchange(
        self,
        resolved: list[Key | Item | SourceError],
        body: dict[str, Any],
        send: Callable[[dict[str, Any]], tuple[T, list[Result]]],
    ) -> tuple[T, list[Result]]:
        """Calls `send` with a request's content until no image is lacking that could be sent.

        An image may be evicted between the probe and its use. It then goes along with the next
        try, and on the third all do, so that one cannot fail for this reason.
        """
        keys = {place: item.key for place, item in enumerate(resolved) if isinstance(item, Item)}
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
        self, resolved: list[Key | Item | SourceError], lacking: set[Key], body: dict[str, Any]
    ) -> dict[str, Any]:
        """A source that failed here goes as an empty file, to keep the others in their places."""
        keys: list[Key | None] = []
        files = []
        for index, source in enumerate(resolved):
            key = source.key if isinstance(source, Item) else source
            if isinstance(key, Key) and (key is source or key not in lacking):
                keys.append(key)
                continue
            data = b""
            try:
                data = data_of(source) if isinstance(source, Item) else b""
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

"""Names sources by key, and sends the files of only those that the server may lack."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmpix.api.keys import Key, Options, keys_of, looks_like_key
from warmpix.api.result_table import CACHED, ResultTable
from warmpix.api.results import Result
from warmpix.client.connection import Connection
from warmpix.client.upload import Upload
from warmpix.device import Sizing
from warmpix.device.base import Ints
from warmpix.errors import NotCachedError, TooLargeError
from warmpix.settings import usable_cores
from warmpix.sources.paths import Paths
from warmpix.sources.table import SourceTable

T = TypeVar("T")


def _are_few(hits: NDArray[Any]) -> bool:
    return 4 * int(np.count_nonzero(hits)) < len(hits)


class Uploader:
    """While `shares()`, passing a file costs less than hashing it, so the server does that."""

    def __init__(self, connection: Connection, shares: Callable[[], bool]) -> None:
        self._connection, self._shares = connection, shares
        self._paths = Paths(Sizing(1, 1), min(usable_cores(), 8))
        self._keys_per_probe = 1024  # lowered if the server takes fewer
        self._lacked = True  # whether the server lacked an image of the last exchange
        self._lacked_most = False  # and most of the last that had hints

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

    def resolve(self, sources: object, options: Options, first_index: int = 0) -> SourceTable:
        """A file whose key is not known has zeros in its place."""
        table = SourceTable(sources, options, self._paths, first_index)
        if not self._shares():
            table.hash_on_host(table.unnamed)
        elif table.has_paths and len(unknown := table.without_key(table.unnamed)):
            table.stamp(unknown)
        for row in table.without_key(table.named).tolist():
            if not looks_like_key(table.sources[row]):
                table.errors[row] = NotCachedError.of(table.sources[row])
        return table

    def exchange(
        self,
        table: SourceTable,
        rows: Ints,
        body: dict[str, Any],
        send: Callable[[Upload], tuple[T, ResultTable]],
    ) -> tuple[T, ResultTable]:
        """Calls `send` until none of `rows` is lacking that could be sent.

        While a loader's hints mostly prove wrong, sharing all files costs less than the probe and
        the further tries.
        """
        may_send_all = table.hinted and self._shares()
        try:
            return self._exchange(table, rows, body, send, may_send_all)
        except TooLargeError:  # perhaps only for files that the server has already
            unknown = np.setdiff1d(table.without_key(rows), [*table.errors, *table.named])
            if not len(unknown) and not may_send_all:
                raise
        table.hash_on_host(unknown)
        self._lacked = True
        return self._exchange(table, rows, body, send)

    def _exchange(
        self,
        table: SourceTable,
        rows: Ints,
        body: dict[str, Any],
        send: Callable[[Upload], tuple[T, ResultTable]],
        may_send_all: bool = False,
    ) -> tuple[T, ResultTable]:
        """An image may be evicted between the probe and its use. It then goes along with the
        next try, and on the third all do, so that one cannot fail for this reason. While a loader's
        hints keep proving right, there is no probe.
        """
        keys, is_file = keys_of(table.keys[rows]), np.ones(len(table), bool)
        is_file[table.named] = False
        is_file = is_file[rows]
        sent = is_file & ~table.keys[rows].any(axis=1)
        send_all = may_send_all and self._lacked_most
        if not send_all and (self._lacked or not table.hinted):
            known = np.flatnonzero(is_file & ~sent).tolist()
            lacking = set(self.missing([keys[place] for place in known]))
            sent[[place for place in known if keys[place] in lacking]] = True
            send_all = may_send_all and _are_few(~sent)
        sent |= is_file & send_all
        for attempt in range(3):
            if table.hinted and table.has_paths and sent.any():
                table.stamp(np.setdiff1d(rows[sent], list(table.errors)))
            sent |= np.isin(rows, list(table.errors)) if table.errors else False
            named = [None if goes else key for key, goes in zip(keys, sent.tolist(), strict=True)]
            answer, results = send(Upload(table, rows[sent], {"keys": named, **body}))
            if table.hinted and not attempt:  # a later try finds what the first has decoded
                self._lacked_most = _are_few(results.facts[:, CACHED])
            evicted = [
                place
                for place, failure in results.failures.items()
                if is_file[place] and isinstance(failure.error, NotCachedError)
            ]
            if not evicted:
                break
            sent[is_file if attempt else evicted] = True
        self._lacked = bool(sent.any())
        for place in list(results.failures):
            if error := table.errors.get(int(rows[place])):
                results.failures[place] = Result.failure(None, error)
        sent[list(results.failures)] = False
        self.learn(table, rows[sent], results.keys[sent])
        return answer, results

    def learn(self, table: SourceTable, rows: Ints, keys: Ints) -> None:
        """Remembers the keys that the server has found for the files of `rows`."""
        if self._shares() and len(rows):
            table.remember(rows, keys)

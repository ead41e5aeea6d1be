"""Gathers a group's files, uploads them and hashes them, whichever codecs are to decode them.

A small group stays on the host and is hashed there, so its hits need no GPU. If it has misses, it
is packed into pinned memory that kernels read directly, and so needs no staging and no copy.
"""

import itertools
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from warmpix.device import Device, Fence, KernelSource, Scratch, Stream, Transfers
from warmpix.device.base import Ints, address_of
from warmpix.device.packing import Packing, Part
from warmpix.device.upload import Upload
from warmpix.sources.files import Files
from warmpix.sources.keys import digests_of

UPLOAD_HEADER = Path(__file__).parent / "kernels" / "upload.cuh"
EXIF_HEADER = UPLOAD_HEADER.with_name("exif.cuh")
HASH_SOURCE = KernelSource(UPLOAD_HEADER.parent, (UPLOAD_HEADER.name, "blake3.cu"))

MAX_FILES = 1024  # in one group
SMALL_BYTES = 410 << 10  # of a small group's upload

PAGE_BYTES = HASH_SOURCE.constant("PAGE_BYTES")
_CHUNK_BYTES = HASH_SOURCE.constant("CHUNK_BYTES")
_READ_AHEAD = HASH_SOURCE.constant("READ_AHEAD")
_HASH_THREADS = HASH_SOURCE.constant("HASH_THREADS")
_HASH_BYTES = HASH_SOURCE.struct("Hash").itemsize
_PINNED_BYTES = 512 << 10  # pinned blocks come in powers of two


class UploadContext:
    """A stream and pinned memory that one group at a time has to itself."""

    def __init__(self, device: Device) -> None:
        self.stream = device.new_urgent_stream()
        digests, files = np.split(device.host_memory(_PINNED_BYTES), [MAX_FILES * _HASH_BYTES])
        self.digests, self.digests_at = digests.view(np.int64), address_of(digests)
        self.files, self.files_at = files.data, address_of(files)  # of a small group
        self.in_use_until: Fence | None = None  # by kernels that nobody has waited for

    def await_idle(self) -> None:
        if self.in_use_until is not None:
            self.in_use_until.synchronize()
            self.in_use_until = None


class Ingest:
    """An engine's way in for files. Without `uploads`, every group stays on the host."""

    def __init__(self, transfers: Transfers, uploads: bool) -> None:
        self.transfers, self.device, self.uploads = transfers, transfers.device, uploads
        self.kernels = self.device.load(HASH_SOURCE) if uploads else {}
        self.idle: list[UploadContext] = []

    def close(self) -> None:
        while self.idle:
            self.idle.pop().await_idle()


class StagedFiles:
    """Up to MAX_FILES files, none of them empty, on their way to the device. It must be closed.

    Making it starts to gather them in the background. Call `send`, let the codecs queue their first
    kernels on `context.stream` and `mark` those, and then ask for the `digests`.
    """

    host_bytes: list[bytes | memoryview]  # of a small group, or with `keep_host_bytes`
    context: UploadContext  # this and the rest once it `is_packed`
    address: int  # of the upload: in pinned memory if the group is small, else on the device
    size: int  # of the upload, with its padding
    table_at: int  # the offset of its FileSpans, at which the files end

    def __init__(self, ingest: Ingest, files: Files, keep_host_bytes: bool = False) -> None:
        self._ingest, self.files, self.count = ingest, files, len(files.sizes)
        self.small = sum(files.sizes) + (self.count + 6) * _CHUNK_BYTES <= SMALL_BYTES
        self.is_packed = self._is_marked = False
        self._has_bytes = ingest.uploads and (self.small or keep_host_bytes)
        self._upload: Upload | None = None  # until it is sent
        self._scratch: list[Scratch] = []
        self._is_last_user = [True]
        self._scope = ExitStack()
        try:
            if self._has_bytes:
                self.host_bytes = files.in_memory(self._scope)
            if ingest.uploads and not self.small:
                self.pack()
        except BaseException:
            self.close()
            raise

    @property
    def can_pack_at_once(self) -> bool:
        """Whether `pack` would neither make a context nor wait for one."""
        return any(context.in_use_until is None for context in self._ingest.idle[-1:])

    def pack(self) -> None:
        """Takes a context, and starts to lay the files out. For a small group, a codec asks for it,
        and it is complete on return."""
        ingest, sizes = self._ingest, self.files.sizes
        try:
            context = self.context = ingest.idle.pop()
        except IndexError:
            context = self.context = UploadContext(ingest.device)
        self.is_packed = True
        context.await_idle()  # guard: context-idle
        padded = map((-_CHUNK_BYTES).__and__, map((_CHUNK_BYTES - 1).__add__, sizes))
        offsets = list(itertools.accumulate(padded, initial=_CHUNK_BYTES))
        words = sizes * 2
        words[::2], words[1::2] = offsets[:-1], sizes
        table, self.table_at = struct.pack(f"{len(words)}I", *words), offsets[-1]
        self.size = size = (self.table_at + len(table) + PAGE_BYTES - 1 & -PAGE_BYTES) + _READ_AHEAD
        parts: list[Part] = [*(self.host_bytes if self._has_bytes else self.files.parts), table]
        if self.small:
            self.address = context.files_at
            Packing(context.files[:size], 0, offsets, parts, 1, True).synchronize()
            return
        self.address, self._nodes = self.allocate(
            [size, self.table_at // _CHUNK_BYTES * _HASH_BYTES]
        )
        self._upload = ingest.transfers.new_upload(
            self.address, size, offsets, parts, context.stream, self.files.statuses
        )
        self._upload.begin()

    def allocate(self, sizes: Sequence[int]) -> list[int]:
        """Takes device memory that is valid on the context's stream, and freed with the upload."""
        self._scratch.append(Scratch(self._ingest.device, sizes, self.context.stream))
        return self._scratch[-1].addresses

    def on_device(self, stream: Stream) -> int:
        """The address of the packed and hashed upload in device memory, for kernels that outlast
        the group. A small group's copy is queued on `stream`: wait for it before `close`."""
        if not self.small:
            return self.address
        self._scratch.append(Scratch(self._ingest.device, [self.size], stream))
        (copy,) = self._scratch[-1].addresses
        self._ingest.device.copy(copy, self.address, self.size, stream)
        return copy

    def send(self) -> None:
        """Waits until a large group is gathered, and queues its copies and its hashing."""
        if self._upload is None:
            return
        self._upload.finish()
        self._upload = None
        kernels, stream, table = (
            self._ingest.kernels,
            self.context.stream,
            self.address + self.table_at,
        )
        chunks = self.table_at // _CHUNK_BYTES
        blocks = -(-chunks // _HASH_THREADS)
        kernels["hash_chunks"](stream, blocks, self.address, table, self.count, chunks, self._nodes)
        kernels["hash_trees"](stream, self.count, table, self._nodes, self.context.digests_at)

    def mark(self) -> None:
        """Has `context.await_idle` wait for all that is queued so far. A codec calls it after its
        look at the headers, so that one wait covers those and the digests."""
        self.context.in_use_until, self._is_marked = self.context.stream.record(), True

    def digests(self) -> Ints:
        """Each file's BLAKE3. Blocks. Paths that could not be read have their errors afterwards."""
        if not self._ingest.uploads:
            with ExitStack() as scope:
                return digests_of(self.files.in_memory(scope))
        if self.small:
            return digests_of(self.host_bytes)
        if not self._is_marked:
            self.mark()
        self.context.await_idle()
        return self.context.digests.reshape(MAX_FILES, -1)[: self.count].copy()

    def bytes_of(self, place: int) -> bytes | None:
        """One file as it was hashed, or None if it is a path whose bytes have changed since."""
        if self._has_bytes:
            return bytes(self.host_bytes[place])
        data = self.files.bytes_of(place)
        return data if (digests_of([data]) == self.digests()[place]).all() else None

    def share(self) -> None:
        """Keeps the device memory past `close` for one more user, who is to call `free`."""
        self._is_last_user.append(False)

    def free(self) -> None:
        """Ends one use of the device memory, from any thread, once its kernels have ended."""
        if self._is_last_user.pop():
            while self._scratch:
                self._scratch.pop().free()

    def close(self) -> None:
        with self._scope:
            if not self.is_packed:
                return
            self.is_packed = False
            try:
                if self._upload is not None:
                    self._upload.close()
            finally:
                self.free()
                self._ingest.idle.append(self.context)

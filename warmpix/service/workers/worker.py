"""A worker's process: the application on uvicorn, with no engine and no CUDA."""

import asyncio
import contextlib
import pickle
import socket
import sys
from typing import NamedTuple

import uvicorn
import uvloop

from warmpix.core.segments import Segment
from warmpix.service import logs
from warmpix.service.app import build_app
from warmpix.service.load import Load
from warmpix.service.server.setup import freeze_gc, server_for
from warmpix.service.server.sockets import remove_if_dead
from warmpix.service.workers.arena import Arena
from warmpix.service.workers.store import RemoteStore, WorkerChannel
from warmpix.settings import EngineSettings, ServiceSettings

_REPORT_SECONDS = 2  # a killed worker takes the counts of this long with it


class Descriptors(NamedTuple):
    """What a worker inherits."""

    listener: int
    calls: int
    calls_side: int
    rows: int
    rows_side: int
    load: int
    answers: int
    uploads: int


class Orders(NamedTuple):
    engine_settings: EngineSettings
    settings: ServiceSettings
    worker_index: int
    descriptors: Descriptors


async def _attend(
    calls: WorkerChannel, rows: WorkerChannel, server: uvicorn.Server, pause: float
) -> None:
    """Sends reports, which show that this loop runs, and stops the server once a channel ends."""
    while not (calls.lost.is_set() or rows.lost.is_set()):
        calls.report()
        rows.flush()  # which returns the memory of the last answers
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(calls.lost.wait(), pause)
    server.config.timeout_graceful_shutdown = 1  # no request can succeed any more
    server.should_exit = True


async def _serve(orders: Orders) -> None:
    engine_settings, settings, worker_index, given = orders
    answers, uploads = Segment(given.answers).map(), Arena(Segment(given.uploads), 0)
    calls = WorkerChannel(socket.socket(fileno=given.calls_side), answers, uploads)
    rows = WorkerChannel(socket.socket(fileno=given.rows_side), answers, uploads)
    await calls.open(socket.socket(fileno=given.calls))
    await rows.open(socket.socket(fileno=given.rows))
    load = Load.of(engine_settings, settings, Segment(given.load).map().data, worker_index)
    app = build_app(RemoteStore(calls, rows, engine_settings), settings, load)
    server = server_for(app, settings)
    pause = min(_REPORT_SECONDS, settings.worker_timeout / 5)
    attending = asyncio.create_task(_attend(calls, rows, server, pause))
    freeze_gc()
    with socket.socket(fileno=given.listener) as listener:
        await server.serve([listener])
    if attending.done():  # the engine's process was killed, and could not remove them
        if settings.uds:
            remove_if_dead(settings.uds, socket.SOCK_STREAM)
        if settings.share:
            remove_if_dead(settings.share, socket.SOCK_SEQPACKET)


def main() -> None:
    """Runs a worker. Its orders come on standard input, as a process's arguments are public."""
    orders: Orders = pickle.load(sys.stdin.buffer)
    logs.configure(orders.settings.log_format, orders.settings.log_level)
    uvloop.run(_serve(orders))

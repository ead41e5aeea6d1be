"""`warmpix serve`."""

import logging
import os
import resource
import socket
from contextlib import closing
from typing import Any

from warmpix.engine.engine import Engine
from warmpix.service import logs
from warmpix.service.app import build_app
from warmpix.service.bodies.presets import Presets
from warmpix.service.local.store import LocalStore
from warmpix.service.middleware.origins import is_loopback
from warmpix.service.server.deadline import Deadline
from warmpix.service.server.setup import freeze_gc, server_for
from warmpix.service.server.sockets import BACKLOG, bind_port, listen_on_path
from warmpix.service.workers.supervisor import supervise
from warmpix.settings import EngineSettings, ServiceSettings, likely_mistakes, usable_cores

_USUAL_WORKERS = 4  # twice as many serve more still, but each takes memory

log = logging.getLogger("warmpix")


def announce(settings: ServiceSettings, address: str | tuple[Any, ...]) -> None:
    """Logs where the service listens. `address` is a path, or a host and a port."""
    if isinstance(address, str):
        log.info("listening on unix://%s", os.path.abspath(address))
        return
    host, port = address[:2]
    if not settings.has_key and not is_loopback(host):
        log.warning("whoever can reach this address can use the service; set WARMPIX_API_KEY")
    log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)


def count_of_workers(settings: ServiceSettings, device: str) -> int:
    """Chooses how many workers serve. On `cpu` decoders need the cores; under three gain little."""
    if settings.workers != "auto":
        return settings.workers
    # Their shared memory counts as files.
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
    worthwhile = device != "cpu" and usable_cores() >= 2 * _USUAL_WORKERS
    return _USUAL_WORKERS if worthwhile and unlimited else 0


def _serve_from(
    engine: Engine, settings: ServiceSettings, listener: socket.socket, deadline: Deadline
) -> None:
    def on_ready() -> None:
        log.info("%s", engine.description)
        size, policy = engine.settings.cache_size, engine.settings.cache_policy
        log.info("cache of %d MiB, %s", size >> 20, policy)
        if settings.share:
            log.info("sharing through %s", os.path.abspath(settings.share))
        announce(settings, listener.getsockname())
        freeze_gc()

    store = LocalStore.serving(engine, settings)
    listener.listen(BACKLOG)
    if workers := count_of_workers(settings, engine.device):
        supervise(store, settings, workers, listener, on_ready, deadline)
        return
    with closing(store):
        server = server_for(build_app(store, settings), settings, deadline.start_drain)
        on_ready()
        server.run([listener])
        deadline.end_drain()


def serve(engine_settings: EngineSettings, settings: ServiceSettings) -> None:
    """Serves until SIGINT or SIGTERM, then drains the requests and closes the engine.

    If that takes too long, it ends the process.
    """
    Presets(settings.presets)  # refuses a bad one before anything starts
    logs.configure(settings.log_format, settings.log_level)
    for warning in likely_mistakes(engine_settings):
        log.warning("%s", warning)
    bound = (
        listen_on_path(settings.uds) if settings.uds else bind_port(settings.host, settings.port)
    )
    with bound as listener, Deadline(settings) as deadline:
        with Engine(**dict(engine_settings)) as engine:
            deadline.has_failed = lambda: engine.fault is not None
            _serve_from(engine, settings, listener, deadline)
        log.info("stopped")

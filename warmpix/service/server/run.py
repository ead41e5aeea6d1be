"""Runs the application on uvicorn."""

import gc
import logging
import os
import signal
from typing import Any

import uvicorn
from fastapi import FastAPI

from warmpix.engine.engine import Engine
from warmpix.service import logs
from warmpix.service.app import create_app
from warmpix.service.middleware.origins import is_loopback
from warmpix.service.server.connections import watched_connections
from warmpix.service.server.sockets import BACKLOG, bind_port, listen_on_path
from warmpix.settings import EngineSettings, ServiceSettings, likely_mistakes

log = logging.getLogger("warmpix")


def announce(settings: ServiceSettings, address: str | tuple[Any, ...]) -> None:
    """`address` is a socket's: a path, or a host and a port."""
    if isinstance(address, str):
        log.info("listening on unix://%s", os.path.abspath(address))
        return
    host, port = address[:2]
    if not settings.api_key and not is_loopback(host):
        log.warning("whoever can reach this address can use the service; set WARMPIX_API_KEY")
    log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)


def configure_uvicorn(app: FastAPI, settings: ServiceSettings) -> uvicorn.Config:
    return uvicorn.Config(
        app.state.with_shortcut,
        http=watched_connections(settings.stall_timeout),
        ws="none",
        proxy_headers=False,
        server_header=False,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=settings.drain_timeout,
        timeout_keep_alive=75,  # longer than clients keep theirs, so that they close first
    )


def freeze_gc() -> None:
    """For a process that has finished starting: a collection need not walk its modules."""
    gc.freeze()
    gc.set_threshold(20_000)


def serve(engine_settings: EngineSettings, settings: ServiceSettings) -> None:
    """Returns after SIGINT or SIGTERM, once requests have drained and the engine has closed."""
    logs.configure(settings.log_format, settings.log_level)
    for warning in likely_mistakes(engine_settings):
        log.warning("%s", warning)
    bound = (
        listen_on_path(settings.uds) if settings.uds else bind_port(settings.host, settings.port)
    )
    with bound as listener, Engine(**dict(engine_settings)) as engine:
        server = uvicorn.Server(configure_uvicorn(create_app(engine, settings), settings))
        # uvicorn raises the signal again once it has stopped, which would skip the engine's close.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listener.listen(BACKLOG)
        log.info("%s", engine.description)
        log.info(
            "cache of %d MiB, %s", engine_settings.cache_size >> 20, engine_settings.cache_policy
        )
        announce(settings, listener.getsockname())
        freeze_gc()
        server.run([listener])

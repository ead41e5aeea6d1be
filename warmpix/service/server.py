"""Runs the application on uvicorn."""

import gc
import logging
import os
import signal
import socket
from ipaddress import ip_address

import uvicorn

from warmpix.engine.engine import Engine
from warmpix.service import logs
from warmpix.service.app import create_app
from warmpix.service.connections import watched_connections
from warmpix.service.sockets import BACKLOG, bind_port, listen_on_path
from warmpix.settings import EngineSettings, ServiceSettings

log = logging.getLogger("warmpix")


def _url_of(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix://{os.path.abspath(listener.getsockname())}"
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _is_public(listener: socket.socket) -> bool:
    return (
        listener.family != socket.AF_UNIX and not ip_address(listener.getsockname()[0]).is_loopback
    )


def serve(engine_settings: EngineSettings, settings: ServiceSettings) -> None:
    """Returns after SIGINT or SIGTERM, once requests have drained and the engine has closed."""
    logs.configure(settings)
    bound = (
        listen_on_path(settings.uds) if settings.uds else bind_port(settings.host, settings.port)
    )
    with bound as listener, Engine(**dict(engine_settings)) as engine:
        config = uvicorn.Config(
            create_app(engine, settings),
            http=watched_connections(settings.stall_timeout),
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=settings.drain_timeout,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that they close first
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has stopped, which would skip the engine's close.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listener.listen(BACKLOG)
        log.info("%s", engine.description)
        log.info(
            "cache of %d MiB, %s", engine_settings.cache_size >> 20, engine_settings.cache_policy
        )
        if not settings.api_key and _is_public(listener):
            log.warning("whoever can reach this address can use the service; set WARMPIX_API_KEY")
        log.info("listening on %s", _url_of(listener))
        gc.freeze()  # or each full collection would walk every module, and stall all requests
        gc.set_threshold(20_000)
        server.run([listener])

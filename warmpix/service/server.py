"""Runs the application on uvicorn."""

import logging
import signal
import socket

import uvicorn

from warmpix.engine.engine import Engine
from warmpix.errors import InvalidArgumentError
from warmpix.service.app import create_app
from warmpix.settings import EngineSettings, ServiceSettings

log = logging.getLogger("warmpix")


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InvalidArgumentError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None
    return listener


def serve(engine_settings: EngineSettings, settings: ServiceSettings) -> None:
    """Returns after SIGINT or SIGTERM, once requests have drained and the engine has closed."""
    with _bind(settings.host, settings.port) as listener, Engine(**dict(engine_settings)) as engine:
        server = uvicorn.Server(
            uvicorn.Config(create_app(engine, settings), log_config=None, access_log=False)
        )
        # uvicorn raises the signal again once it has stopped, which would skip the engine's close.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listener.listen(2048)
        host, port = listener.getsockname()[:2]
        log.info("%s", engine.description)
        log.info(
            "cache of %d MiB, %s", engine_settings.cache_size >> 20, engine_settings.cache_policy
        )
        log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        server.run([listener])

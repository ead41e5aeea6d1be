"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

import warmpix
from warmpix.api.store import Store
from warmpix.codecs.limits import Limits
from warmpix.service import problems
from warmpix.service.bodies.limits import BodyLimits
from warmpix.service.bodies.path_sandbox import PathSandbox
from warmpix.service.bodies.presets import Presets
from warmpix.service.bodies.request_sources import RequestReader
from warmpix.service.load import Load
from warmpix.service.middleware.admission import Admission
from warmpix.service.middleware.api_key import RequireKey
from warmpix.service.middleware.expectations import CloseIfBodyIsUnwanted
from warmpix.service.middleware.observing import Observing
from warmpix.service.middleware.origins import RefuseOtherSites, ShareWithListedSites
from warmpix.service.middleware.shortcut import Shortcut
from warmpix.service.page import router as page
from warmpix.service.routes import openapi
from warmpix.service.routes.router import build_router
from warmpix.settings import ServiceSettings

if TYPE_CHECKING:
    from warmpix.engine.engine import Engine

_BUSIEST = "decode", "get_file"
_PROBES = frozenset({"/healthz", "/readyz"})
_OPEN_PATHS = _PROBES | page.PATHS  # need no key
_WATCHING_PATHS = _OPEN_PATHS | {"/metrics", "/v1/stats"}  # answer under any load


def create_app(engine: "Engine", settings: ServiceSettings | None = None) -> FastAPI:
    """The routes over `engine`, which the caller closes after the application has stopped."""
    from warmpix.service.local.store import LocalStore  # which a worker has no use for

    settings = settings or ServiceSettings.load()
    return build_app(LocalStore.serving(engine, settings), settings)


def build_app(store: Store, settings: ServiceSettings, load: Load | None = None) -> FastAPI:
    """Closes `store` when it stops. `load` is for one that other processes share."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        store.close()

    load = load or Load.of(store.settings, settings)
    file_limits = Limits.of(store.settings)
    limits = BodyLimits(
        file_limits.file_size,
        settings.max_request_size,
        settings.max_json_size,
        settings.max_items,
        settings.stall_timeout,
    )
    sandbox = PathSandbox(settings.root) if settings.root else None
    reader = RequestReader(limits, file_limits, sandbox, Presets(settings.presets))
    caching = {"Cache-Control": settings.cache_control}
    if settings.has_key and "public" not in settings.cache_control.lower():
        caching["Vary"] = "Authorization"  # or nginx gives its copy to clients without the key
    router = build_router(store, reader, load, caching)
    app = FastAPI(
        title="warmpix",
        version=warmpix.__version__,
        lifespan=lifespan,
        docs_url=None,  # FastAPI's own pages load scripts from another host
        redoc_url=None,
    )
    app.state.load = load
    app.include_router(router)
    app.include_router(page.router)

    def guard(app: ASGIApp) -> ASGIApp:
        check = RequireKey(settings) if settings.has_key else RefuseOtherSites(settings)
        open_paths = _OPEN_PATHS if settings.has_key else _PROBES
        app = Observing(Admission(app, check, open_paths, load, _WATCHING_PATHS), _WATCHING_PATHS)
        if settings.allowed_hosts:  # around the rest, so that a page can read a refusal too
            app = ShareWithListedSites(app, settings.allowed_hosts)
        return CloseIfBodyIsUnwanted(app)

    app.add_middleware(guard)
    app.state.with_shortcut = app  # for our own servers
    for route in router.routes:
        if isinstance(route, APIRoute) and route.name in _BUSIEST and route.methods != {"HEAD"}:
            app.state.with_shortcut = Shortcut(app.state.with_shortcut, route, guard)
    problems.install(app, router)
    openapi.install(app, _OPEN_PATHS if settings.has_key else None)
    return app

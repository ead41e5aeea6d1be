"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

import warmpix
from warmpix.engine.engine import Engine
from warmpix.service import openapi, problems
from warmpix.service.access import RequireKey
from warmpix.service.backend import Backend
from warmpix.service.root import Root
from warmpix.service.routes import build_router
from warmpix.service.selection import Selector
from warmpix.service.sharing import Sharing
from warmpix.service.uploads import BodyLimits
from warmpix.settings import ServiceSettings


def create_app(engine: Engine, settings: ServiceSettings | None = None) -> FastAPI:
    """The routes over `engine`, which the caller closes after the application has stopped."""
    settings = settings or ServiceSettings.load()
    sharing = None
    if settings.share:
        sharing = Sharing(engine._core.device, settings.share, settings.max_shared_size)
    backend = Backend(engine)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        backend.close()
        if sharing:
            sharing.close()

    limits = BodyLimits(engine.limits.file_size, settings.max_request_size, settings.max_items)
    selector = Selector(limits, engine.limits, Root(settings.root) if settings.root else None)
    router = build_router(backend, selector, sharing)
    app = FastAPI(title="warmpix", version=warmpix.__version__, lifespan=lifespan)
    app.include_router(router)
    if settings.api_key:
        app.add_middleware(RequireKey, key=settings.api_key.get_secret_value())
    problems.install(app, router)
    openapi.install(app)
    return app

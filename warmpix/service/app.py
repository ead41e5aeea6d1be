"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

import warmpix
from warmpix.engine.engine import Engine
from warmpix.service import problems
from warmpix.service.backend import Backend
from warmpix.service.routes import build_router
from warmpix.service.uploads import BodyLimits
from warmpix.settings import ServiceSettings


def create_app(engine: Engine, settings: ServiceSettings | None = None) -> FastAPI:
    """The routes over `engine`, which the caller closes after the application has stopped."""
    settings = settings or ServiceSettings.load()
    backend = Backend(engine)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        backend.close()

    app = FastAPI(title="warmpix", version=warmpix.__version__, lifespan=lifespan)
    problems.install(app)
    limits = BodyLimits(engine.limits.file_size, settings.max_request_size, settings.max_items)
    app.include_router(build_router(backend, limits))
    return app

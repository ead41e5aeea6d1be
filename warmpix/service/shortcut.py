"""Takes the busiest route past FastAPI's routing, which costs more than a cache hit."""

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from warmpix.service import problems
from warmpix.service.access import route_path


class Shortcut:
    """The route has a fixed path, and its endpoint takes only the request and gives a Response."""

    def __init__(self, app: ASGIApp, route: APIRoute) -> None:
        self._app, self._route = app, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._route
        if scope.get("method") not in (route.methods or ()) or route_path(scope) != route.path:
            await self._app(scope, receive, send)
            return
        scope["route"] = route
        try:
            response = await route.endpoint(Request(scope, receive))
        except problems.EXPECTED as error:
            await problems.problem_of(error).send(scope, receive, send)
        else:
            await response(scope, receive, send)

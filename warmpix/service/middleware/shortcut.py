"""Takes the busiest route past FastAPI's own layers, which cost more than a cache hit."""

from collections.abc import Callable

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from warmpix.service import problems
from warmpix.service.middleware.scope import route_path


class Shortcut:
    """Stands in front of `app`, whose middleware `guard` must put around the route as well.

    The route's endpoint takes only the request and gives a Response.
    """

    def __init__(self, app: ASGIApp, route: APIRoute, guard: Callable[[ASGIApp], ASGIApp]) -> None:
        self._app, self._route, self._guarded = app, route, guard(self._answer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._route
        taken = scope.get("method") in (route.methods or ()) and route.path_regex.match(
            route_path(scope)
        )
        await (self._guarded if taken else self._app)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["route"] = self._route
        try:
            response = await route.endpoint(Request(scope, receive))
        except problems.EXPECTED as error:
            await problems.problem_of(error).send(scope, receive, send)
        else:
            await response(scope, receive, send)

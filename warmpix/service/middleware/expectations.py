"""`Expect: 100-continue`."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class CloseIfBodyIsUnwanted:
    """Ends the connection after answering a client that still waits for leave to send its body.

    That body will never come, and the server would take the client's next request for it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or b"expect" not in dict(scope["headers"]):
            await self._app(scope, receive, send)
            return
        invited = False

        async def invite_and_receive() -> Message:  # the server sends the 100 when first asked
            nonlocal invited
            invited = True
            return await receive()

        async def send_closing(message: Message) -> None:
            if message["type"] == "http.response.start" and not invited:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        await self._app(scope, invite_and_receive, send_closing)

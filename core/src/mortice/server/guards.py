"""What every request passes before it reaches a route: the API key and the limit on its size."""

import secrets

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mortice.server.openai.errors import error_reply

MAX_BODY_BYTES = 32 * 2**20
OPEN_PATHS = ("/health",)


class Guards:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._authorised(scope):
            refusal = HTTPException(
                401, "Send the API key as a bearer token.", {"WWW-Authenticate": "Bearer"}
            )
            return await error_reply(refusal)(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
            return message

        return await self._app(scope, receive_within_limit, send)

    def _authorised(self, scope: Scope) -> bool:
        if self._key is None or scope["path"] in OPEN_PATHS:
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and secrets.compare_digest(token.strip(), self._key)

"""What surrounds every request: its id, who may send it, its count in the metrics and its line in the log."""

import logging
import re
import secrets
import time
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mortice.server import logs, metrics
from mortice.server.api.call import Call
from mortice.server.api.failures import ErrorShape
from mortice.server.service import Service
from mortice.settings import Settings

access = logging.getLogger("mortice.access")
OPEN_PATHS = ("/health", "/ping", "/live", "/health_generate")
CLIENT_LEFT = 499


def _has_key(headers: Mapping[bytes, bytes], key: bytes) -> bool:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    return any(secrets.compare_digest(one, key) for one in offered)


def _is_from_unlisted_page(headers: Mapping[bytes, bytes], listed: list[str]) -> bool:
    """CORS stops neither a request with no body, nor a page whose own name is made to resolve to us."""
    origin = headers.get(b"origin", b"").decode("latin-1")
    if "*" in listed or origin in listed:
        return False
    if origin:  # other schemes are those of desktop programs and browser extensions
        return origin == "null" or origin.startswith(("http:", "https:"))
    return headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")


class Guards:
    def __init__(
        self, app: ASGIApp, service: Service, settings: Settings, shapes: Mapping[str, ErrorShape]
    ) -> None:
        """`shapes` has each route's path."""
        self._app, self._service, self._settings, self._shapes = app, service, settings, shapes
        self._key = settings.api_key.get_secret_value().encode() if settings.api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, headers, status = time.monotonic(), dict(scope["headers"]), CLIENT_LEFT
        given = headers.get(b"x-request-id", b"")
        request_id = given if re.fullmatch(rb"[\w.:-]{1,128}", given) else secrets.token_hex(16).encode()
        earlier_id = logs.request_id.set(request_id.decode())
        call = scope["call"] = Call(self._service, self._settings, Request(scope, receive))
        call.error_shape = self._shapes.get(scope["path"], call.error_shape)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                # The first is OpenAI's name for it, and the second Anthropic's.
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", request_id),
                    (b"request-id", request_id),
                ]
            await send(message)

        try:
            if scope["path"] in OPEN_PATHS or not (refusal := self._refusal(headers)):
                return await self._app(scope, receive, send_with_id)
            await call.refusal(refusal)(scope, receive, send_with_id)
        finally:
            call.close()
            if call.failure and status == 200:  # a stream that ended with an error
                status = call.error_shape(call.failure)[0]
            self._record(call, status, time.monotonic() - began)
            logs.request_id.reset(earlier_id)

    def _refusal(self, headers: Mapping[bytes, bytes]) -> HTTPException | None:
        if self._key is not None and not _has_key(headers, self._key):
            return HTTPException(401, "Send the API key as a bearer token.", {"WWW-Authenticate": "Bearer"})
        if self._key is None and _is_from_unlisted_page(headers, self._settings.allowed_origins):
            return HTTPException(403, "A web page may call this server only if --cors-origins lists it.")
        return None

    def _record(self, call: Call, status: int, seconds: float) -> None:
        # A path that is no route's is the client's own text, which must become neither a label nor a line.
        scope = call.request.scope
        route = scope["path"] if scope["path"] in self._shapes else "other"
        metrics.http_requests.labels(route, status).inc()
        fields = {
            "method": scope["method"],
            "route": route,
            "status": status,
            "seconds": round(seconds, 4),
            "client": call.request.client and call.request.client.host,
            "prompt_tokens": call.prompt_tokens,
            "output_tokens": call.output_tokens,
        }
        level = logging.DEBUG if route in (*OPEN_PATHS, "/metrics") else logging.INFO
        access.log(level, "%s %s %d", scope["method"], route, status, extra={"fields": fields})

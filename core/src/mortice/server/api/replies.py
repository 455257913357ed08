"""Responses that do their work while they watch the client, and stop it when the client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

encode_json = msgspec.json.Encoder().encode
DONE = b"data: [DONE]\n\n"
STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)


class JsonReply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)


async def until_disconnect(work: Coroutine[Any, Any, Any], receive: Receive) -> Any:
    """The result of `work`, or `None` if the client leaves first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        watching.cancel()


class EventStream(Response):
    """Server-sent events. Those that are ready together go out in one write."""

    def __init__(
        self,
        events: AsyncGenerator[list[Any]],
        on_error: Callable[[Exception], Any],
        named: bool = False,
        last: bytes = b"",
    ) -> None:
        """If `named`, each event goes under the name of its `type`."""
        self._events, self._on_error, self._named, self._last = events, on_error, named, last
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_disconnect(self._write(send), receive)

    def _frame(self, event: Any) -> bytes:
        name = b"event: %b\n" % event["type"].encode() if self._named else b""
        return b"%bdata: %b\n\n" % (name, encode_json(event))

    async def _write(self, send: Send) -> None:
        def body(events: list[Any], end: bytes = b"", more: bool = True) -> dict[str, Any]:
            data = b"".join(map(self._frame, events))
            return {"type": "http.response.body", "body": data + end, "more_body": more}

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        failure = []
        try:
            async with aclosing(self._events) as batches:
                async for events in batches:
                    if events:
                        await send(body(events))
        except Exception as error:
            failure = [self._on_error(error)]
        await send(body(failure, self._last, more=False))

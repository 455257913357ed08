"""One replica: an engine and the whole HTTP API, called by a gateway in place of a socket."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from starlette.types import Message, Scope

from mortice.errors import MorticeError
from mortice.server import logs
from mortice.server.app import create_app
from mortice.server.frontend import Frontend
from mortice.server.replicas.local import stay_on_loopback
from mortice.server.service import Service
from mortice.settings import Settings

log = logging.getLogger("mortice")


class Replica:
    async def __init__(self, values: dict[str, Any], needs_key: bool) -> None:  # type: ignore[misc]
        """The API key is not among `values`: it comes from this node's own environment."""
        settings = Settings.load(**values)
        if needs_key and settings.api_key is None:
            raise MorticeError("This node has no API key: set MORTICE_API_KEY for its `ray start`.")
        stay_on_loopback()
        logs.configure(settings)
        self._frontend = await Frontend.start(settings)
        service = Service(settings.served_name, self._frontend)
        self._app = create_app(service, settings)
        self._name = serve.get_replica_context().replica_id.unique_id
        log.info("Replica %s is ready, as process %d.", self._name, os.getpid())

    async def __del__(self) -> None:
        """Serve awaits this once the replica's requests have ended."""
        if hasattr(self, "_frontend"):
            await self._frontend.supervisor.close()

    async def check_health(self) -> None:
        """The supervisor replaces a lost engine. Once it gives up, Ray replaces the replica."""
        if self._frontend.supervisor.task.done():
            await self._frontend.supervisor.task

    async def stream(self, scope: Scope, body: bytes, blocks: list[bytes]) -> AsyncIterator[list[Message]]:
        """The response's ASGI messages, as many at a time as are ready. `blocks` is for the router."""
        received, sent = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        received.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._app(scope, received.get, sent.put))
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while not (task.done() and sent.empty()):
                ready = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                if messages := [self._signed(message) for message in ready if message]:
                    yield messages
        finally:
            received.put_nowait({"type": "http.disconnect"})
            await task

    async def whole(self, scope: Scope, body: bytes) -> tuple[str, list[Message]]:
        return self._name, [message async for ready in self.stream(scope, body, []) for message in ready]

    def _signed(self, message: Message) -> Message:
        if message["type"] != "http.response.start":
            return message
        # Ray's proxy gives the request an id, which the API has taken up, and adds that header itself.
        headers = [header for header in message["headers"] if header[0] != b"x-request-id"]
        return {**message, "headers": [*headers, (b"x-mortice-replica", self._name.encode())]}

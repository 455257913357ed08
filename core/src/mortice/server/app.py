"""The HTTP server. It listens while the engine starts, and `/health` says when that is warm."""

import asyncio
import gc
import socket

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from mortice.server import logs
from mortice.server.api import anthropic, openai, operations, sglang, tgi
from mortice.server.api.guards import Guards
from mortice.server.api.routing import mount
from mortice.server.frontend import Frontend
from mortice.server.process import EngineProcess
from mortice.server.service import Service
from mortice.settings import Settings

DRAIN_SECONDS = 30
UNREAD_SECONDS = 60
ROUTES = [route for module in (openai, anthropic, tgi, sglang, operations) for route in module.dialect.routes]
"""Where two dialects share a path, the first answers for a body that belongs to neither."""


def create_app(service: Service, settings: Settings) -> FastAPI:
    # The documentation pages would load scripts from a CDN; the spec stays at /openapi.json.
    app = FastAPI(title="Mortice", version=operations.VERSION, docs_url=None, redoc_url=None)
    mount(app, ROUTES)
    shapes = {route.path: route.error_shape for route in reversed(ROUTES)}
    app.add_middleware(Guards, service=service, settings=settings, shapes=shapes)
    if settings.cors_origins:  # outside the guards, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: Exception) -> Response:
        refusal: Response = request.scope["call"].refusal(error)
        return refusal

    return app


def drop_stalled_readers(listener: socket.socket) -> None:
    """Linux can end a connection whose client takes no data, which frees its places and its unsent reply."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)


async def serve(settings: Settings, listener: socket.socket, process: EngineProcess) -> None:
    """Serve until a signal says to stop, or raise what made the engine give up."""
    service = Service(settings.served_name)
    app = create_app(service, settings)
    drop_stalled_readers(listener)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS + 2,
    )

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            if service.frontend is not None:  # so that what is still running ends with an error, not a cut
                give_up = service.frontend.supervisor.give_up
                asyncio.get_running_loop().call_later(DRAIN_SECONDS, give_up, "The server is shutting down.")
            await super().shutdown(sockets)

    server = Server(config)

    async def run_engine() -> None:
        try:
            service.frontend = await Frontend.start(settings, process)
            gc.freeze()  # or each full collection would walk all of transformers while the streams wait
            gc.enable()
            logs.announce(settings, *listener.getsockname()[:2])
            await service.frontend.supervisor.task
        finally:
            server.should_exit = True

    engine = asyncio.create_task(run_engine())
    await server.serve([listener])
    await engine

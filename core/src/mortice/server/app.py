"""The HTTP server. It listens while the engine starts, and `/health` says when that is warm."""

import asyncio
import logging
import socket

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from mortice.errors import MorticeError
from mortice.server import openai
from mortice.server.frontend import Frontend
from mortice.server.guards import Guards
from mortice.server.openai.errors import error_reply
from mortice.server.process import EngineProcess
from mortice.server.replies import JsonReply
from mortice.server.service import Service
from mortice.settings import Settings

log = logging.getLogger("mortice")
DRAIN_SECONDS = 30


def create_app(service: Service, settings: Settings) -> FastAPI:
    # The documentation pages would load scripts from a CDN; the spec stays at /openapi.json.
    app = FastAPI(title="Mortice", docs_url=None, redoc_url=None)
    app.add_middleware(Guards, api_key=settings.api_key.get_secret_value() if settings.api_key else None)
    app.include_router(openai.router(service))

    async def on_error(_: Request, error: Exception) -> Response:
        return error_reply(error)

    for kind in MorticeError, HTTPException, RequestValidationError:
        app.add_exception_handler(kind, on_error)

    @app.get("/health")
    async def health() -> Response:
        """200 while a warm engine serves; 503 while one starts."""
        if service.frontend is None or not service.frontend.supervisor.ready:
            return JsonReply({"status": "starting"}, 503)
        return JsonReply({"status": "ok", "attention": service.frontend.supervisor.engine.plan.plugins})

    return app


async def serve(settings: Settings, listener: socket.socket, process: EngineProcess) -> None:
    """Serve until a signal says to stop, or raise what made the engine give up."""
    service = Service(settings.served_model_name or settings.model)
    app = create_app(service, settings)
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
            host, port = listener.getsockname()[:2]
            log.info(
                "Serving %s at http://%s:%d", service.model_name, f"[{host}]" if ":" in host else host, port
            )
            await service.frontend.supervisor.task
        finally:
            server.should_exit = True

    engine = asyncio.create_task(run_engine())
    await server.serve([listener])
    await engine

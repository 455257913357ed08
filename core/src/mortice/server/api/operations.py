"""Routes for those who run the server."""

from importlib.metadata import version

from fastapi import Response
from prometheus_client import generate_latest

from mortice.server import metrics
from mortice.server.api.call import Call
from mortice.server.api.failures import Json
from mortice.server.api.replies import JsonReply
from mortice.server.api.routing import Dialect

VERSION = version("mortice-core")
dialect = Dialect()


@dialect.route("GET", "/health", "/ping")
async def health(call: Call) -> Response:
    """Readiness: 200 while a warm engine serves, and 503 while one starts."""
    if (frontend := call.service.frontend) is None or not frontend.supervisor.ready:
        return JsonReply({"status": "starting"}, 503)
    return JsonReply({"status": "ok", "attention": frontend.supervisor.engine.plan.plugins})


@dialect.route("GET", "/live")
async def live(call: Call) -> Json:
    """Liveness: 200 also while an engine starts. A server that has given up exits."""
    return {"status": "alive"}


@dialect.route("GET", "/version")
async def get_version(call: Call) -> Json:
    return {"version": VERSION}


@dialect.route("GET", "/metrics")
async def get_metrics(call: Call) -> Response:
    if (frontend := call.service.frontend) is not None:
        supervisor, load = frontend.supervisor, frontend.supervisor.load
        metrics.ready.set(supervisor.ready)
        metrics.running.set(load.running)
        metrics.waiting.set(load.waiting)
        metrics.cache_usage.set(load.cache_usage)
        metrics.plugin.clear()
        for name in supervisor.engine.plan.plugins:
            metrics.plugin.labels(name, call.service.model_name).set(1)
    return Response(generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

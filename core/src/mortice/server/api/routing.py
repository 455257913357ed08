"""Dialects' routes in the app. Bodies are read by `Call`, so FastAPI is only told of them."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.requests import ClientDisconnect

from mortice.server.api.bodies import Body
from mortice.server.api.call import Call
from mortice.server.api.failures import ErrorShape, Json, openai_error
from mortice.server.api.guards import CLIENT_LEFT
from mortice.server.api.replies import JsonReply

Handler = Callable[..., Awaitable[Any]]
"""Takes the `Call` and, if it names one, a `body`. Gives a response, or JSON."""
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    body: type[Body] | None
    error_shape: ErrorShape


@dataclass
class Dialect:
    error_shape: ErrorShape = openai_error
    routes: list[Route] = field(default_factory=list)

    def route(self, methods: str, *paths: str) -> Callable[[H], H]:
        def add(handler: H) -> H:
            body = get_type_hints(handler).get("body")
            self.routes += [
                Route(method, path, handler, body, self.error_shape)
                for method in methods.split()
                for path in paths
            ]
            return handler

        return add


def mount(app: FastAPI, routes: Sequence[Route]) -> None:
    shared: dict[tuple[str, str], list[Route]] = {}
    for route in routes:
        shared.setdefault((route.method, route.path), []).append(route)
    for (method, path), rivals in shared.items():
        first = rivals[0].handler
        app.add_api_route(
            path,
            _endpoint(rivals),
            methods=[method],
            name=f"{method} {first.__name__}".lower(),
            description=first.__doc__,
            openapi_extra=_parameters(path),
        )

    def openapi() -> Json:
        if app.openapi_schema is None:
            app.openapi_schema = _with_bodies(
                get_openapi(title=app.title, version=app.version, routes=app.routes), routes
            )
        return app.openapi_schema

    app.openapi = openapi  # type: ignore[method-assign]


def _endpoint(rivals: list[Route]) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        call: Call = request.scope["call"]
        call.request, route = request, rivals[0]

        def read(body: Json) -> Body:
            """Where dialects share a path, the body goes to the one that knows most of its fields."""
            nonlocal route
            route = max(rivals, key=lambda rival: len(body.keys() & (rival.body or Body).names()))
            call.error_shape = route.error_shape
            return (route.body or Body).read(body)

        try:
            body = [await call.body(read)] if route.body else []
            reply = await route.handler(call, *body)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        except Exception as error:
            return call.refusal(error)
        return reply if isinstance(reply, Response) else JsonReply(reply)

    return endpoint


def _parameters(path: str) -> Json:
    string = {"in": "path", "required": True, "schema": {"type": "string"}}
    return {"parameters": [string | {"name": name} for name in re.findall(r"{(\w+)", path)]}


def _with_bodies(spec: Json, routes: Sequence[Route]) -> Json:
    bodies = [(route, route.body) for route in routes if route.body]
    references, definitions = models_json_schema(
        [(body, "validation") for _, body in bodies], ref_template="#/components/schemas/{model}"
    )
    for route, body in bodies:
        empty = {"required": True, "content": {"application/json": {"schema": {"anyOf": []}}}}
        content = spec["paths"][route.path][route.method.lower()].setdefault("requestBody", empty)["content"]
        content["application/json"]["schema"]["anyOf"].append(references[body, "validation"])
    return spec | {"components": {"schemas": definitions["$defs"]}}

"""Ray's proxy routes a request before its body has come, so a gateway reads the body and routes again."""

from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from mortice.server.api.call import MAX_BODY_BYTES
from mortice.server.replicas.local import stay_on_loopback
from mortice.server.replicas.routing import prefix_blocks

ATTEMPTS = 3
SCOPE_KEYS = (
    *("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "root_path"),
    *("query_string", "headers", "client", "server"),
)
FOR_EVERY_REPLICA = ("/metrics", "/flush_cache", "/reset_prefix_cache")


class Gateway:
    def __init__(self, replicas: DeploymentHandle[Any]) -> None:
        stay_on_loopback()
        self._replicas, self._streams = replicas, replicas.options(stream=True, method_name="stream")

    async def __call__(self, request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break  # enough for the replica to refuse it
        scope = {key: request.scope[key] for key in SCOPE_KEYS if key in request.scope}
        route = scope["path"].removeprefix(scope.get("root_path", ""))
        if route in FOR_EVERY_REPLICA:
            return await self._ask_all(scope, bytes(body), merge_metrics=route == "/metrics")
        return _Relay(self._streams, scope, bytes(body))

    async def _ask_all(self, scope: Scope, body: bytes, merge_metrics: bool) -> Response:
        """A refusal by any replica is the answer. One that has died has no figures and no cache."""
        results = await self._replicas.broadcast("whole", scope, body).results_async(return_exceptions=True)
        answers = {one[0]: _response(one[1]) for one in results if not isinstance(one, BaseException)}
        if not answers:
            return Response("No replica answered.", 503)
        answer = max(answers.values(), key=lambda one: one.status_code)
        if merge_metrics and answer.status_code == 200:
            answer.body = generate_latest(_Merged(answers))
            answer.headers["content-length"] = str(len(answer.body))
            del answer.headers["x-mortice-replica"]
        return answer


class _Relay(Response):
    """When the client leaves, Ray cancels this, and with it the replica's work."""

    def __init__(self, replicas: DeploymentHandle[Any], scope: Scope, body: bytes) -> None:
        self._replicas, self._scope, self._body = replicas, scope, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        blocks, begun = prefix_blocks(self._body), False
        for attempt in range(1, ATTEMPTS + 1):
            response: Any = self._replicas.remote(self._scope, self._body, blocks=blocks)
            unsent: list[Message] = []
            try:
                async for messages in response:
                    # The head waits for some body: until then, another replica can take over unseen.
                    unsent += messages
                    if unsent[-1]["type"] == "http.response.body":
                        begun = True
                        for message in unsent:
                            await send(message)
                        unsent = []
                return
            except RayActorError:
                if begun or attempt == ATTEMPTS:
                    raise


def _response(messages: list[Message]) -> Response:
    start, *parts = messages
    response = Response(b"".join(part.get("body", b"") for part in parts), start["status"])
    response.raw_headers = start["headers"]
    return response


class _Merged(Collector):
    """Every replica's metrics, told apart by a label."""

    def __init__(self, answers: dict[str, Response]) -> None:
        self._answers = answers

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for replica, answer in self._answers.items():
            for family in text_string_to_metric_families(bytes(answer.body).decode()):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
        return list(merged.values())

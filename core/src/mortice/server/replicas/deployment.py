"""What Ray Serve is asked to run."""

from ray import serve
from ray.serve.config import RequestRouterConfig

from mortice.errors import MorticeError
from mortice.server.app import DRAIN_SECONDS
from mortice.server.replicas.gateway import Gateway
from mortice.server.replicas.replica import Replica
from mortice.server.replicas.routing import PrefixRouter
from mortice.settings import Settings


def resources(settings: Settings) -> dict[str, int]:
    """One replica's. A cluster may have no nodes yet to look at, so `auto` means GPUs."""
    if settings.device not in ("auto", "cuda", "cpu"):
        raise MorticeError(
            f"Ray picks each replica's GPUs, so --device is cuda or cpu, not {settings.device}."
        )
    ranks = settings.tensor_parallel_size
    return {"num_cpus": settings.replica_cpus or ranks, "num_gpus": 0 if settings.device == "cpu" else ranks}


def application(settings: Settings) -> serve.Application:
    count = settings.replicas or 1
    # Ray would queue without bound what a replica does not take. With room to spare, the replica says 429.
    most_requests = 2 * settings.max_queue + 64
    replicas = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options=resources(settings),
        max_ongoing_requests=most_requests,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),  # type: ignore[arg-type]
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=3,
    )
    gateways = serve.deployment(
        Gateway,
        num_replicas=count,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=most_requests,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
    )
    values = settings.model_dump(exclude={"api_key", "config"})
    return gateways.bind(replicas.bind(values, settings.api_key is not None))

"""`mortice serve --replicas`: a private Ray cluster on this machine, which ends with the command."""

import logging
import os
import re
import secrets
import signal
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

from mortice.errors import MorticeError
from mortice.server import logs
from mortice.settings import Settings

APPLICATION = "mortice"
HOST_MEMORY_FRACTION = 0.8
"""Shared among CPU replicas. Each would otherwise take half for itself."""


def _environment(settings: Settings) -> dict[str, str]:
    """Ray reads these as it is imported, and its processes inherit them."""
    return {
        # Despite its name this holds on Linux: Ray binds to loopback, and looks for no other address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEDUP_LOGS": "0",
        "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
        **({"MORTICE_API_KEY": settings.api_key.get_secret_value()} if settings.api_key else {}),
    }


def _start_cluster() -> dict[str, float]:
    import ray

    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process, only for
    # it to ask cloud metadata addresses where it runs. No setting stops that. Finding a TPU asks them too.
    with mock.patch("ray._private.services.start_api_server", return_value=(None, None)):
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},
            object_store_memory=2**30,
            logging_level=logging.WARNING,
        )
    found: dict[str, float] = ray.cluster_resources()
    return found


def stay_on_loopback() -> None:
    """Serve opens a gRPC port on every interface in each of its replicas, even on a loopback cluster."""
    replica: Any = import_module("ray.serve._private.replica")
    if import_module("ray.util").get_node_ip_address() in ("127.0.0.1", "::1"):
        bind = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: bind(server, "localhost:0")


def share_out(settings: Settings, cpus: int, gpus: int) -> Settings:
    """Settings with which the replicas fit on one machine. Ray would wait for ever for what it lacks."""
    count, ranks = settings.replicas or 1, settings.tensor_parallel_size
    device = ("cuda" if gpus else "cpu") if settings.device == "auto" else settings.device
    each = settings.replica_cpus or max(1, cpus // count)
    for noun, needed, found in ("GPUs", 0 if device == "cpu" else ranks, gpus), ("cores", each, cpus):
        if count * needed > found:
            raise MorticeError(
                f"{count} replicas need {count * needed} {noun}, and this machine has {found}."
            )
    shared: dict[str, object] = {"device": device, "replica_cpus": each}
    if device == "cpu" and not (settings.memory_fraction or settings.kv_cache_tokens):
        shared["memory_fraction"] = HOST_MEMORY_FRACTION / count
    return settings.model_copy(update=shared)


def serve_locally(settings: Settings, port: int) -> None:
    if find_spec("ray") is None:
        raise MorticeError("--replicas needs Ray Serve: install the extra `mortice[ray]`.")
    os.environ.update(_environment(settings))

    import ray
    from ray import serve

    from mortice.server.replicas.deployment import application

    try:
        found = _start_cluster()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        app = application(share_out(settings, int(found["CPU"]), int(found.get("GPU", 0))))
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        with suppress(KeyboardInterrupt):
            serve.start(http_options={"host": settings.host, "port": port}, logging_config=quiet)
            try:
                serve.run(app, name=APPLICATION, logging_config=quiet)
            except RuntimeError as error:
                deployments = serve.status().applications[APPLICATION].deployments
                ours = re.findall(
                    r"MorticeError: (.+)", "\n".join(one.message for one in deployments.values())
                )
                raise MorticeError(ours[-1] if ours else f"The replicas did not start: {error}") from None
            logs.announce(settings, settings.host, port)
            while True:
                signal.pause()
        serve.delete(APPLICATION)  # waits for the running requests
    finally:
        ray.shutdown()

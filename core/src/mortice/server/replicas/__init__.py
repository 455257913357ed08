"""Replicas on Ray Serve. `build` is the import path for `serve run` and `serve deploy`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mortice.errors import MorticeError
from mortice.settings import Settings

if TYPE_CHECKING:
    from ray.serve import Application


def build(arguments: Mapping[str, Any]) -> "Application":
    """`arguments` are settings."""
    from mortice.server.replicas.deployment import application

    given = {name.lower().replace("-", "_"): value for name, value in arguments.items()}
    if "api_key" in given:
        raise MorticeError(
            "Ray shows an application's arguments, so api_key cannot be one: "
            "set MORTICE_API_KEY for `ray start` on each node."
        )
    if given.keys() & {"host", "port"}:
        raise MorticeError("Ray Serve's proxy does the listening: set host and port in its http_options.")
    return application(Settings.load(**given))

"""`mortice serve`."""

import gc
import os
import signal
import socket
from typing import Any

import click

from mortice.cli.options import load_settings, settings_options
from mortice.errors import MorticeError


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code).lower() if code > 0 else "there is no such host"
        raise MorticeError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None


@click.command()
@settings_options
def serve(**flags: Any) -> None:
    settings = load_settings(flags)
    # uvicorn drains, then raises the signal again. That should end the process even during a download.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    listener = _listen(settings.host, settings.port)
    if settings.replicas:
        from mortice.server.replicas.local import serve_locally

        with listener:  # Ray's proxy binds the port itself
            port = listener.getsockname()[1]
        serve_locally(settings, port)
        return

    gc.disable()  # until the server is warm: it would only search the imports again and again
    from mortice.server.process import EngineProcess

    process = EngineProcess(settings)

    import uvloop

    from mortice.server import app

    uvloop.run(app.serve(settings, listener, process))

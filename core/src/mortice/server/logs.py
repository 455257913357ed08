"""The log, as text or as one JSON object a line. It never holds a prompt or a reply."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

from mortice.settings import Settings

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
"""The HTTP request that the running code works for."""


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "exception": record.exc_info and self.formatException(record.exc_info),
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def announce(settings: Settings, host: str, port: int) -> None:
    host = f"[{host}]" if ":" in host else host
    logging.getLogger("mortice").info("Serving %s at http://%s:%d", settings.served_name, host, port)


def configure(settings: Settings) -> None:
    handler, as_json = logging.StreamHandler(), settings.log_format == "json"
    handler.setFormatter(
        JsonLines() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    )
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(as_json)
    logging.getLogger("mortice").setLevel(settings.log_level.upper())
    # A line for each request is for machines to read. In a terminal it would bury the rest.
    quiet = not as_json and settings.log_level != "debug"
    logging.getLogger("mortice.access").disabled = quiet

"""What the routes share: the frontend once it is warm, and the count of what requests hold."""

import asyncio
import time
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

from mortice.server.frontend import Frontend


@dataclass
class Service:
    model_name: str
    frontend: Frontend | None = None
    created: int = field(default_factory=lambda: int(time.time()))
    places: int = 0
    """Choices that wait or run."""
    held_bytes: int = 0
    """Of those requests' bodies and images."""
    probe: asyncio.Task[object] | None = None
    """The latest token that a health check has asked for."""

    def started(self) -> Frontend:
        if self.frontend is None:
            raise HTTPException(503, "The model is still loading.", {"Retry-After": "1"})
        return self.frontend

"""What the routes share: the settings, and the frontend once it is warm."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from fastapi import HTTPException

from mortice.server.frontend import Frontend

T = TypeVar("T")
INLINE_BYTES = 4096
"""A body up to this size is prepared faster than it is handed to a thread."""


@dataclass
class Service:
    model_name: str
    frontend: Frontend | None = None
    created: int = field(default_factory=lambda: int(time.time()))

    def started(self) -> Frontend:
        if self.frontend is None:
            raise HTTPException(503, "The model is still loading.", {"Retry-After": "1"})
        return self.frontend


async def off_the_loop(work: Callable[[], T], size: int) -> T:
    """Tokenising a large request must not stall the streams."""
    return work() if size <= INLINE_BYTES else await asyncio.to_thread(work)

"""Scheduler policies decide order. Pages are counted by core, so no policy can lose one."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar


class ScheduledRequest(Protocol):
    """What a policy may read of a request."""

    @property
    def arrival(self) -> int:
        """Counts up with each request."""

    @property
    def priority(self) -> int:
        """As the client sent it. Lower is more urgent."""

    @property
    def length(self) -> int:
        """Tokens of the prompt and the output so far."""

    @property
    def cached_length(self) -> int:
        """Leading tokens that the prefix cache holds now. Reading it costs a look-up for each page."""


R = TypeVar("R", bound=ScheduledRequest)


class SchedulerPolicy(Protocol):
    name: str

    def admission_order(self, waiting: Sequence[R]) -> Iterable[R]:
        """Order `waiting`, which is by arrival. Admission stops at the first that does not fit."""

    def victim(self, running: Sequence[R]) -> R:
        """The request that gives up its pages when they run out. It is recomputed later."""

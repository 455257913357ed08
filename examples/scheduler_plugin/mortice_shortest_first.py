"""A scheduler plugin: short requests go first, and the longest gives way when pages run out."""

from collections.abc import Sequence
from typing import TypeVar

from mortice.plugin import ScheduledRequest, SchedulerPolicy, hookimpl

R = TypeVar("R", bound=ScheduledRequest)


class ShortestFirst:
    name = "shortest-first"

    def admission_order(self, waiting: Sequence[R]) -> list[R]:
        return sorted(waiting, key=lambda request: request.length)

    def victim(self, running: Sequence[R]) -> R:
        return max(running, key=lambda request: request.length)


@hookimpl
def mortice_scheduler_policies() -> list[SchedulerPolicy]:
    return [ShortestFirst()]

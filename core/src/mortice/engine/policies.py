"""The built-in scheduler policies."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from mortice.plugin import SchedulerPolicy, hookimpl
from mortice.plugin.scheduling import R


class FirstComeFirstServed:
    name = "fcfs"

    def admission_order(self, waiting: Sequence[R]) -> Iterable[R]:
        return waiting

    def victim(self, running: Sequence[R]) -> R:
        return max(running, key=lambda request: request.arrival)


class Priority:
    name = "priority"

    def admission_order(self, waiting: Sequence[R]) -> Iterable[R]:
        return sorted(waiting, key=lambda request: request.priority)

    def victim(self, running: Sequence[R]) -> R:
        return max(running, key=lambda request: (request.priority, request.arrival))


class LongestCachedPrefix(FirstComeFirstServed):
    name = "longest-prefix"
    MAX_OVERTAKES = 128
    """Keeps a request with nothing cached from starving, and bounds the look-ups of a step."""

    def admission_order(self, waiting: Sequence[R]) -> Iterable[R]:
        horizon = waiting[0].arrival + self.MAX_OVERTAKES
        nearby = takewhile(lambda request: request.arrival <= horizon, waiting)
        return sorted(nearby, key=lambda request: -request.cached_length)


@hookimpl
def mortice_scheduler_policies() -> list[SchedulerPolicy]:
    return [FirstComeFirstServed(), Priority(), LongestCachedPrefix()]

import os
from types import SimpleNamespace

import psutil

from mortice import watchdog


def test_only_a_stage_that_lasts_costs_a_search_for_children(monkeypatch):
    clock, searches = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: searches.append(clock.now) or [])
    dog = watchdog.Watchdog(os.getpid(), timeout=20)

    def hung_after(seconds):
        clock.now += seconds
        return dog.hung()

    for _ in range(100):
        dog.begin()
        assert not hung_after(0.5)
    assert not searches
    assert [hung_after(seconds) for seconds in (19, 1)] == [False, True]
    assert len(searches) == 2

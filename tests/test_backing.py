"""A CPU's cache takes its memory a little ahead of its use."""

import psutil
import pytest

from mortice.engine import backing


@pytest.mark.parametrize(("used", "ahead"), [(0, 2**24), (2**25, 2**25), (2**28, 2**26)])
def test_it_takes_a_bounded_amount_ahead(monkeypatch, used, ahead):
    monkeypatch.setattr(backing, "READY_BYTES", 0)
    monkeypatch.setattr(backing, "LEAST_AHEAD_BYTES", 2**24)
    monkeypatch.setattr(backing, "MOST_AHEAD_BYTES", 2**26)
    memory = backing.Backing(4, 2**28)
    memory.use(used // 4)
    before = psutil.Process().memory_info().rss
    assert sum(iter(memory.take_ahead, False)) == ahead // backing.BYTES_AT_A_TIME
    assert 0.9 < (psutil.Process().memory_info().rss - before) / ahead < 1.5


def test_taking_ahead_changes_no_byte(monkeypatch):
    monkeypatch.setattr(backing, "READY_BYTES", 0)
    memory = backing.Backing(2, backing.HUGE_PAGE)
    memory.rows.fill_(7)
    assert sum(iter(memory.take_ahead, False)) > 0
    assert (memory.rows == 7).all()

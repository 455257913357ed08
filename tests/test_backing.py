"""A CPU's cache takes its memory a little ahead of its use."""

import psutil

from mortice.engine import backing


def test_it_takes_a_bounded_amount_ahead(monkeypatch):
    monkeypatch.setattr(backing, "READY_BYTES", 0)
    monkeypatch.setattr(backing, "AHEAD_BYTES", 2**25)
    memory, before = backing.Backing(4, 2**28), psutil.Process().memory_info().rss
    assert sum(iter(memory.take_ahead, False)) == 2**25 // backing.BYTES_AT_A_TIME
    assert 0.9 < (psutil.Process().memory_info().rss - before) / 2**25 < 1.5


def test_taking_ahead_changes_no_byte(monkeypatch):
    monkeypatch.setattr(backing, "READY_BYTES", 0)
    memory = backing.Backing(2, backing.HUGE_PAGE)
    memory.rows.fill_(7)
    assert sum(iter(memory.take_ahead, False)) > 0
    assert (memory.rows == 7).all()

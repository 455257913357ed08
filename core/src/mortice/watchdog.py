"""Tells a process that hangs from one that is only slow."""

import contextlib
import time

import psutil

COMPILE_SECONDS = 1800.0
"""How long a compiler may work. FlashInfer's largest modules take ten minutes on a small machine."""
_BUSY_SHARE = 0.05
_YOUNG_SHARE = 0.1
"""Of the timeout. A younger stage is left alone: finding children reads every process on the machine."""


def kill_descendants(pid: int) -> None:
    """An engine's children are compilers, which would otherwise go on without it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


class Watchdog:
    """A process hangs once it has gone `timeout` seconds without a sign of progress.

    Work by its child processes, which are compilers, is such a sign. Its own work is one only while
    the stage allows, since a deadlocked kernel spins just as a busy one does.
    """

    def __init__(self, pid: int, timeout: float) -> None:
        self._process = psutil.Process(pid)
        self._timeout = timeout
        self._seconds: dict[int, float] = {}
        self.begin()

    def begin(self, may_work: float = 0.0) -> None:
        """Start a stage in which the process may be busy by itself for `may_work` seconds."""
        self._began = self._progressed = self._sampled = time.monotonic()
        self._may_work = may_work

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def hung(self) -> bool:
        """Call this every second or so."""
        if self.elapsed < _YOUNG_SHARE * self._timeout:
            return False
        now, before, self._seconds = time.monotonic(), self._seconds, self._cpu_seconds()
        for pid, seconds in self._seconds.items():
            allowed = self._may_work if pid == self._process.pid else COMPILE_SECONDS
            if seconds - before.get(pid, 0) > _BUSY_SHARE * (now - self._sampled) and self.elapsed < allowed:
                self._progressed = now
        self._sampled = now
        return now - self._progressed > self._timeout

    def _cpu_seconds(self) -> dict[int, float]:
        seconds = {}
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self._process, *self._process.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    seconds[process.pid] = sum(process.cpu_times()[:2])
        return seconds

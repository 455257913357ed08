"""The memory behind a CPU's cache, which is taken from the system as the cache fills."""

import torch

from mortice.plugin.memory import prefer_huge_pages, reserve

HUGE_PAGE = 2**21
WARM_BYTES = 240 * 2**20
"""Taken at the start, at most, so that the first requests do not wait for it."""


class Backing:
    """Rows that all fill from their starts.

    They grow by small pages. A virtual machine can take milliseconds over a huge one, and every row would
    need its next in the same step. Huge pages are faster to read, so the system may merge what is full.
    """

    def __init__(self, rows: int, stride: int) -> None:
        """`stride` is in bytes, and a multiple of `HUGE_PAGE`."""
        self._stride, self._huge = stride, 0
        self._memory = reserve(rows * self._stride)
        self.rows = torch.frombuffer(self._memory, dtype=torch.uint8).view(rows, -1)
        self.filled(min(WARM_BYTES // rows, self._stride))
        self.rows[:, : self._huge : 256].zero_()

    def filled(self, used: int) -> None:
        """Each row is in use as far as this byte."""
        if used >= self._huge + HUGE_PAGE:
            self._huge = used - used % HUGE_PAGE
            for start in range(0, len(self._memory), self._stride):
                prefer_huge_pages(self._memory, start, self._huge)

"""The memory behind a CPU's cache, which is taken from the system as the cache fills."""

import torch

from mortice.plugin.memory import prefer_huge_pages, reserve

HUGE_PAGE, SMALL_PAGE = 2**21, 2**12
READY_BYTES = 240 * 2**20
"""Taken at the start, at most, so that the first requests do not wait for it."""
LEAST_AHEAD_BYTES, MOST_AHEAD_BYTES = 128 * 2**20, 2**30
"""An idle engine takes as much again as has been used, within these, so that the next burst finds room."""
BYTES_AT_A_TIME = 2**19
"""How much of that it takes before it looks for work again."""


class Backing:
    """Rows that all fill from their starts.

    They grow by small pages. A virtual machine can take milliseconds over a huge one, and every row would
    need its next in the same step. Huge pages are faster to read, so the system may merge what is full.
    """

    def __init__(self, rows: int, stride: int) -> None:
        """`stride` is in bytes, and a multiple of `HUGE_PAGE`."""
        self._memory, self._stride = reserve(rows * stride), stride
        self.rows = torch.frombuffer(self._memory, dtype=torch.uint8).view(rows, stride)
        self._huge = self._used = 0
        self._prefer_huge(min(READY_BYTES // rows, stride))
        self.rows[:, : self._huge : 256].zero_()  # often enough that torch takes all its threads
        self._taken = self._huge

    def _prefer_huge(self, end: int) -> None:
        if end >= self._huge + HUGE_PAGE:
            self._huge = end - end % HUGE_PAGE
            for start in range(0, len(self._memory), self._stride):
                prefer_huge_pages(self._memory, start, self._huge)

    def use(self, end: int) -> None:
        """The pages in use reach this far into each row."""
        if end > self._used:
            self._used, self._taken = end, max(end, self._taken)
            self._prefer_huge(end)

    def take_ahead(self) -> bool:
        """Take a little more, and say whether there was any to take."""
        rows, start = len(self.rows), self._taken
        ahead = min(max(LEAST_AHEAD_BYTES // rows, self._used), MOST_AHEAD_BYTES // rows)
        if start >= min(self._used + ahead, self._stride):
            return False
        self._taken += -(-BYTES_AT_A_TIME // (rows * SMALL_PAGE)) * SMALL_PAGE
        # A plugin whose pages are not its outermost axis has keys here already.
        self.rows[:, start : self._taken : SMALL_PAGE].bitwise_or_(0)
        return True

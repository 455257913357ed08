"""The pool of cache pages, the prefix cache over them, and the pages that one sequence holds."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile

from mortice.planning.groups import pages_held

NULL_PAGE = 0
"""Never lent. Padding reads and writes it, and it stands in a page table for what is behind the window."""

Tables = list[list[int]]
"""A page table for each cache group."""


def chain_hash(parent: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """Stands for a page's tokens and all before them. Cryptographic, as a collision leaks a prompt."""
    return hashlib.sha256(parent + array("i", tokens).tobytes() + images).digest()


class PagePool:
    """Every operation takes constant time for each page."""

    def __init__(self, pages: int, page_size: int, windows: Sequence[int | None]) -> None:
        """`windows` has each cache group's."""
        self.size, self.page_size, self.windows = pages, page_size, windows
        self._holders: dict[int, int] = {}
        self._free: list[int] = []
        self._never_used = NULL_PAGE + 1  # pages from here on have cost a CPU no memory
        self._page_of: list[dict[bytes, int]] = [{} for _ in windows]
        self._key_of: dict[int, tuple[int, bytes]] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def first_seen(self, group: int, position: int) -> int:
        """The first page of a group's table that a query at `position` reads."""
        window = self.windows[group]
        return 0 if window is None else max(0, position + 1 - window) // self.page_size

    def match(self, hashes: Sequence[bytes]) -> Tables:
        """The pages of the longest prefix for which every group has all that the next query reads."""
        count, tables = len(hashes), []
        for window, page_of in zip(self.windows, self._page_of, strict=True):
            found = (page_of.get(digest, NULL_PAGE) for digest in hashes[:count])
            tables.append(list(takewhile(bool, found) if window is None else found))
            count = len(tables[-1])
        while True:
            firsts = [self.first_seen(group, count * self.page_size) for group in range(len(tables))]
            gaps = (
                index
                for table, first, window in zip(tables, firsts, self.windows, strict=True)
                if window is not None
                for index in range(count - 1, first - 1, -1)
                if not table[index]
            )
            if (gap := next(gaps, None)) is None:
                return [[NULL_PAGE] * n + table[n:count] for table, n in zip(tables, firsts, strict=True)]
            count = gap

    def needed(self, cached: Tables, length: int, chunk: int) -> int:
        """The available pages that a sequence uses up, from a prefix hit until `length` is computed."""
        peak = sum(pages_held(length, window, self.page_size, chunk) for window in self.windows)
        behind = sum(self.first_seen(group, len(cached[0]) * self.page_size) for group in range(len(cached)))
        whole = len(cached) * -(-length // self.page_size) - behind
        # A shared page that the window leaves behind stays with its other holders.
        shared = sum(page in self._holders for page in chain.from_iterable(cached))
        return min(peak, whole - shared)

    def share(self, pages: Iterable[int]) -> None:
        for page in filter(None, pages):
            self._holders[page] = self._holders.get(page, 0) + 1
            self._evictable.pop(page, None)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._never_used <= self.size:
            page, self._never_used = self._never_used, self._never_used + 1
        else:
            page, _ = self._evictable.popitem(last=False)
            group, digest = self._key_of.pop(page)
            del self._page_of[group][digest]
        self._holders[page] = 1
        return page

    def publish(self, page: int, group: int, digest: bytes) -> None:
        """Offer a full page to later requests."""
        if digest not in self._page_of[group]:
            self._page_of[group][digest], self._key_of[page] = page, (group, digest)

    def release(self, pages: Iterable[int]) -> None:
        """The first of them will be evicted first."""
        for page in filter(None, pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_of:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def forget_prefixes(self) -> None:
        self._free += self._evictable
        self._evictable, self._key_of, self._page_of = OrderedDict(), {}, [{} for _ in self.windows]


class Holding:
    """The pages of a running sequence. Groups with a window take theirs a step at a time."""

    def __init__(self, pool: PagePool, cached: Tables, length: int) -> None:
        self.tables, self._pool = cached, pool
        self.published = len(cached[0])
        """Pages of each table that have been offered to the prefix cache."""
        self.room = self.published * pool.page_size
        """Tokens that every group has pages for."""
        self.dropped = [pool.first_seen(group, self.room) for group in range(len(cached))]
        """Leading entries of each table that are the null page."""
        self._windowed = [group for group, window in enumerate(pool.windows) if window is not None]
        pool.share(chain.from_iterable(cached))
        for table, window in zip(cached, pool.windows, strict=True):
            if window is None:
                self._extend(table, length)

    def _extend(self, table: list[int], length: int) -> None:
        table += [self._pool.take() for _ in range(len(table), -(-length // self._pool.page_size))]

    def lacking(self, length: int) -> int:
        return sum(max(0, -(-length // self._pool.page_size) - len(table)) for table in self.tables)

    def grow(self, length: int) -> None:
        for table in self.tables:
            self._extend(table, length)
        self.room = min(map(len, self.tables)) * self._pool.page_size

    def publish(self, hashes: Sequence[bytes], count: int) -> None:
        for group, table in enumerate(self.tables):
            for index in range(self.published, count):
                self._pool.publish(table[index], group, hashes[index])
        self.published = count

    def drop_behind(self, position: int) -> None:
        """Give back what no query from `position` on will read."""
        for group in self._windowed:
            start, end = self.dropped[group], self._pool.first_seen(group, position)
            if end > start:
                self._pool.release(self.tables[group][start:end])
                self.tables[group][start:end], self.dropped[group] = [NULL_PAGE] * (end - start), end

    def unpublished(self) -> list[int]:
        return [page for table in self.tables for page in table[self.published :] if page]

    def release(self) -> None:
        # From the end, so that a prefix outlives its continuations in every group.
        places = reversed(range(max(map(len, self.tables))))
        self._pool.release(table[index] for index in places for table in self.tables if index < len(table))

"""The pool of cache pages, and the prefix cache over them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

NULL_PAGE = 0
"""Never lent. Padding reads and writes it."""


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Stands for a page's tokens and all before them. Cryptographic, as a collision leaks a prompt."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class PagePool:
    """Every operation takes constant time for each page."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._holders: dict[int, int] = {}
        self._free: list[int] = []
        self._never_used = NULL_PAGE + 1  # pages from here on have cost a CPU no memory
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest prefix."""
        pages = []
        for digest in hashes:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def unheld(self, pages: Iterable[int]) -> int:
        return sum(page not in self._holders for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
            self._evictable.pop(page, None)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._never_used <= self.size:
            page, self._never_used = self._never_used, self._never_used + 1
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page to later requests."""
        if digest not in self._page_of:
            self._page_of[digest], self._hash_of[page] = page, digest

    def release(self, pages: Sequence[int]) -> None:
        # From the end, so that a prefix outlives its continuations.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._hash_of:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

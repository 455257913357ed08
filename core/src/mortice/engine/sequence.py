"""A request inside the engine: its computed tokens chase its known ones."""

from typing import NamedTuple

from mortice.engine.messages import Request
from mortice.engine.pages import PagePool, chain_hash


class Sequence:
    def __init__(self, request: Request, arrival: int, pool: PagePool, page_size: int) -> None:
        self.request = request
        self.arrival = arrival
        self.priority = request.priority
        self.tokens = request.prompt + request.output
        self.limit = len(request.prompt) + request.max_tokens
        self.scored = request.scored
        """Prompt tokens after the first that have been scored."""
        self.cached_tokens: int | None = None
        self.hashes: list[bytes] = []
        self.ended = False
        self.not_finite = False

        self.row = -1
        """Its place in the per-request tables while it runs."""
        self.pages: list[int] = []
        self.published = 0
        """Pages that have been offered to the prefix cache."""
        self.computed = 0
        """Tokens whose keys and values are in the cache, or will be once the steps in flight are done."""
        self.steps_in_flight = 0
        self.tokens_in_flight = 0
        self.sampled_at = 0
        """Its place in the step last launched, and so that of its newest token on the device."""
        self._pool, self._page_size = pool, page_size

    @property
    def length(self) -> int:
        return len(self.tokens) + self.tokens_in_flight

    @property
    def cached_length(self) -> int:
        return len(self.cached_pages()) * self._page_size

    @property
    def unscored(self) -> bool:
        return self.request.prompt_logprobs is not None and self.scored < len(self.request.prompt) - 1

    @property
    def reusable_pages(self) -> int:
        """Logits come only from tokens that are computed: the last, and those yet to be scored."""
        return (self.scored if self.unscored else len(self.tokens) - 1) // self._page_size

    def hash_full_pages(self) -> None:
        size = self._page_size
        for start in range(len(self.hashes) * size, len(self.tokens) - size + 1, size):
            self.hashes.append(
                chain_hash(self.hashes[-1] if self.hashes else b"", self.tokens[start : start + size])
            )

    def cached_pages(self) -> list[int]:
        return self._pool.match(self.hashes[: self.reusable_pages])


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    size: int
    samples: bool
    admitted: bool = False
    """The sequence has just been given its row."""

"""A request inside the engine: its computed tokens chase its known ones."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, NamedTuple

from mortice.engine.messages import Request
from mortice.engine.pages import Holding, PagePool, Tables, chain_hash

if TYPE_CHECKING:
    from torch import Tensor

    from mortice.engine.grammar import Grammar
    from mortice.engine.speculation import Guesser


class Sequence:
    holding: Holding
    """Only while it has a row."""

    def __init__(self, request: Request, arrival: int, pool: PagePool, long_after: int | None) -> None:
        """`long_after` is the length past which the model has other rotary frequencies, if it has."""
        self.request = request
        self.arrival = arrival
        self.priority = request.priority
        self.tokens = request.prompt + request.output
        self.limit = len(request.prompt) + request.max_tokens
        self.scored = request.scored
        """Prompt tokens after the first that have been scored."""
        self.adjusted = bool(
            request.logit_bias
            or request.presence_penalty
            or request.frequency_penalty
            or request.repetition_penalty != 1
        )
        self.grammar: Grammar | None = None
        self.guesser: Guesser | None = None
        self.encoded_images: dict[int, Tensor] = {}
        self.cached_tokens: int | None = None
        self.ended = False
        self.not_finite = False

        self.row = -1
        """Its place in the per-request tables while it runs."""
        self.computed = 0
        """Tokens whose keys and values are in the cache, or will be once the steps in flight are done."""
        self.chunks_in_flight = 0
        self.tokens_in_flight = 0
        self.sampled_at = 0
        """Its place in the step last launched, and so that of its newest token on the device."""
        self._pool, self._long_after = pool, long_after
        self.choose_frequencies()

    def choose_frequencies(self) -> None:
        """Keys that were computed with other frequencies are of no use, so this starts the hashes anew."""
        long_after = self._long_after or self.limit
        self.position_offset = long_after if len(self.tokens) > long_after else 0
        """Where the rotary table has its frequencies."""
        self.horizon = self.limit - 1 if self.position_offset else min(self.limit - 1, long_after)
        """The length past which it cannot go on as it is."""
        self.hashes: list[bytes] = []

    @property
    def length(self) -> int:
        return len(self.tokens) + self.tokens_in_flight

    @property
    def cached_length(self) -> int:
        return len(self.cached_pages()[0]) * self._pool.page_size

    @property
    def unscored(self) -> bool:
        return self.request.prompt_logprobs is not None and self.scored < len(self.request.prompt) - 1

    @property
    def reusable_pages(self) -> int:
        """Logits come only from tokens that are computed: the last, and those yet to be scored."""
        return (self.scored if self.unscored else len(self.tokens) - 1) // self._pool.page_size

    def hash_full_pages(self) -> None:
        size, request = self._pool.page_size, self.request
        for start in range(len(self.hashes) * size, len(self.tokens) - size + 1, size):
            images = (image.digest for image in request.images if 0 <= image.positions[0] - start < size)
            parent = self.hashes[-1] if start else self._root_hash()
            self.hashes.append(chain_hash(parent, self.tokens[start : start + size], b"".join(images)))

    def _root_hash(self) -> bytes:
        # Another function than the chain's, so that no salt can pose as a page.
        salted = b"%d:%b" % (self.position_offset, self.request.cache_salt)
        return hashlib.blake2s(salted).digest()

    def cached_pages(self) -> Tables:
        return self._pool.match(self.hashes[: self.reusable_pages])


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    size: int
    samples: bool
    admitted: bool = False
    """The sequence has just been given its row."""
    guess: int | None = None
    """The one token, if it is not known. The chunk counts only if the chunk before it draws this."""

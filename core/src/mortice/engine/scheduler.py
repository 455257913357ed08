"""Decides what each step computes, and accounts for rows and pages.

One rule gives chunked prefill, prefix reuse and preemption: every running sequence computes the
tokens that it knows and has not computed, as far as the step's budget goes.
"""

from bisect import insort
from collections.abc import Callable
from itertools import count

from mortice.engine.messages import Progress, Request
from mortice.engine.pages import PagePool
from mortice.engine.sequence import Chunk, Sequence
from mortice.plugin import SchedulerPolicy


class Scheduler:
    def __init__(
        self,
        policy: SchedulerPolicy,
        *,
        pages: int,
        page_size: int,
        max_sequences: int,
        max_tokens: int,
        prefix_cache: bool,
        wipe: Callable[[list[int]], None],
    ) -> None:
        """`wipe` zeroes pages that may hold values that are not finite."""
        self.pool = PagePool(pages)
        self.waiting: list[Sequence] = []  # by arrival
        self.running: list[Sequence] = []  # by admission
        self.preemptions = 0
        self._policy, self._page_size, self._max_tokens = policy, page_size, max_tokens
        self._prefix_cache, self._wipe = prefix_cache, wipe
        self._free_rows = list(reversed(range(max_sequences)))
        self._live: dict[int, Sequence] = {}
        self._arrivals = count()
        self._steps_in_flight = 0

    @property
    def idle(self) -> bool:
        return not self._live and not self._steps_in_flight

    def add(self, request: Request) -> None:
        sequence = Sequence(request, next(self._arrivals), self.pool, self._page_size)
        if self._prefix_cache:
            sequence.hash_full_pages()
        self._live[request.id] = sequence
        self.waiting.append(sequence)

    def abort(self, request_id: int) -> None:
        if (sequence := self._live.get(request_id)) is not None:
            self._end(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step, which is in flight until it is given to `retire`. It may be empty."""
        preemptions = self.preemptions
        while (step := self._continue_running()) is None:
            if self._steps_in_flight:
                return []  # a victim's pages are in use until its step retires, and that may free some
            self._preempt(self._policy.victim(self.running))
        if self.waiting and self._free_rows and self.preemptions == preemptions:
            step += self._admit(self._max_tokens - sum(chunk.size for chunk in step))
        for sequence, start, size, samples, _ in step:
            sequence.computed = start + size
            sequence.steps_in_flight += 1
            sequence.tokens_in_flight += samples
        self._steps_in_flight += bool(step)
        return step

    def _continue_running(self) -> list[Chunk] | None:
        """Chunks for the running sequences, or `None` if there are too few pages for them."""
        step, growing, budget = [], [], self._max_tokens
        for sequence in self.running:
            length, start = sequence.length, sequence.computed
            size = min(length - start, budget)
            if size and not (sequence.tokens_in_flight and length == sequence.limit):
                budget -= size
                step.append(Chunk(sequence, start, size, start + size == length < sequence.limit))
                if length > len(sequence.pages) * self._page_size:
                    growing.append(sequence)
        if len(growing) > self.pool.available:
            return None
        for sequence in growing:
            sequence.pages.append(self.pool.take())
        return step

    def _admit(self, budget: int) -> list[Chunk]:
        if not budget:
            return []
        step, pool = [], self.pool
        coming = {digest for other in self.running for digest in other.hashes[other.published :]}
        for sequence in self._policy.admission_order(self.waiting):
            cached = sequence.cached_pages()
            hashes = sequence.hashes[len(cached) : sequence.reusable_pages]
            if hashes and hashes[0] in coming:
                continue  # another sequence is computing this prefix, and will share it
            needed = -(-sequence.length // self._page_size) - len(cached)
            # Some pages stay spare, or the next page that any sequence needs would undo this admission.
            if needed + pool.unheld(cached) + len(self.running) // 2 > pool.available:
                break
            pool.share(cached)
            sequence.pages = cached + [pool.take() for _ in range(needed)]
            sequence.published, sequence.row = len(cached), self._free_rows.pop()
            start = len(cached) * self._page_size
            if sequence.cached_tokens is None:
                sequence.cached_tokens = start
            size = min(sequence.length - start, budget)
            step.append(Chunk(sequence, start, size, start + size == sequence.length < sequence.limit, True))
            self.running.append(sequence)
            coming.update(sequence.hashes[len(cached) :])
            budget -= size
            if not budget or not self._free_rows:
                break
        for chunk in step:
            self.waiting.remove(chunk.sequence)
        return step

    def retire(self, step: list[Chunk], tokens: list[int]) -> list[Progress | None]:
        """Take in a step's tokens, one for each chunk. A negative one means logits that are not finite."""
        self._steps_in_flight -= 1
        return [self._retire(chunk, token) for chunk, token in zip(step, tokens, strict=True)]

    def _retire(self, chunk: Chunk, token: int) -> Progress | None:
        sequence, start, size, samples, _ = chunk
        sequence.steps_in_flight -= 1
        sequence.tokens_in_flight -= samples
        sequence.not_finite |= token < 0
        if sequence.ended:
            self._release_when_retired(sequence)
            return None

        request = sequence.request
        progress = Progress(request.id, cached_tokens=sequence.cached_tokens or 0)
        if token < 0:
            progress.finish = "not finite"
        else:
            if self._prefix_cache and start + size >= (sequence.published + 1) * self._page_size:
                self._publish(sequence, (start + size) // self._page_size)
            if samples:
                progress.first = len(sequence.tokens) == len(request.prompt) + len(request.output)
                sequence.tokens.append(token)
                progress.token = token
            if samples and token in request.stop_token_ids:
                progress.finish = "stop"
            elif (len(sequence.tokens) if samples else start + size) == sequence.limit:
                progress.finish = "length"
        if progress.finish:
            self._end(sequence)
        return progress

    def _publish(self, sequence: Sequence, full_pages: int) -> None:
        sequence.hash_full_pages()
        for index in range(sequence.published, full_pages):
            self.pool.publish(sequence.pages[index], sequence.hashes[index])
        sequence.published = full_pages

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.running.remove(sequence)
        self._release_when_retired(sequence)
        insort(self.waiting, sequence, key=lambda other: other.arrival)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self._live[sequence.request.id]
        if sequence.row < 0:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._release_when_retired(sequence)

    def _release_when_retired(self, sequence: Sequence) -> None:
        if sequence.steps_in_flight:
            return
        if sequence.not_finite:
            self._wipe(sequence.pages[sequence.published :])
        self.pool.release(sequence.pages)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.pages, sequence.published, sequence.computed = -1, [], 0, 0

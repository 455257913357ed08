"""Decides what each step computes, and accounts for rows and pages.

One rule gives chunked prefill, prefix reuse and preemption: every running sequence computes the
tokens that it knows and has not computed, as far as the step's budget goes.
"""

from bisect import insort
from collections.abc import Callable, Mapping
from itertools import count

from mortice.engine.messages import Progress, Request
from mortice.engine.pages import Holding, PagePool
from mortice.engine.sequence import Chunk, Sequence
from mortice.plugin import SchedulerPolicy


class Scheduler:
    def __init__(
        self,
        policy: SchedulerPolicy,
        pool: PagePool,
        *,
        max_sequences: int,
        max_tokens: int,
        prefix_cache: bool,
        wipe: Callable[[list[int]], None],
        long_after: int | None = None,
    ) -> None:
        """`wipe` zeroes pages that may hold values that are not finite."""
        self.pool = pool
        self.waiting: list[Sequence] = []  # by arrival
        self.running: list[Sequence] = []  # by admission
        self.preemptions = 0
        self._policy, self._max_sequences, self._max_tokens = policy, max_sequences, max_tokens
        self._prefix_cache, self._wipe, self._long_after = prefix_cache, wipe, long_after
        self._free_rows = list(reversed(range(max_sequences)))
        self._live: dict[int, Sequence] = {}
        self._arrivals = count()
        self._steps_in_flight = 0
        self._too_few_pages = -1
        """How many were available when admission stopped for want of them, until a request comes or goes."""

    @property
    def idle(self) -> bool:
        return not self._live and not self._steps_in_flight

    def add(self, request: Request) -> Sequence:
        sequence = Sequence(request, next(self._arrivals), self.pool, self._long_after)
        if self._prefix_cache:
            sequence.hash_full_pages()
        self._live[request.id] = sequence
        self.waiting.append(sequence)
        self._too_few_pages = -1
        return sequence

    def abort(self, request_id: int) -> None:
        if (sequence := self._live.get(request_id)) is not None:
            self._end(sequence)

    def schedule(self, guesses: Mapping[Sequence, list[int]] = {}) -> list[Chunk]:
        """The next step, which is in flight until it is given to `retire`. It may be empty.

        `guesses` are tokens that may follow. A step that has any must be the only one in flight.
        """
        preemptions = self.preemptions
        while (step := self._continue_running()) is None:
            if self._steps_in_flight:
                return []  # a victim's pages are in use until its step retires, and that may free some
            self.preemptions += 1
            self._send_back(self._policy.victim(self.running))
        if self.waiting and self._free_rows and self.preemptions == preemptions:
            step += self._admit(self._max_tokens - sum(chunk.size for chunk in step))
        if guesses and all(chunk.size == 1 for chunk in step):
            step = self._with_guesses(step, guesses)
        for sequence, start, size, samples, _, _ in step:
            sequence.computed = start + size
            sequence.chunks_in_flight += 1
            sequence.tokens_in_flight += samples
        self._steps_in_flight += bool(step)
        return step

    def _continue_running(self) -> list[Chunk] | None:
        """Chunks for the running sequences, or `None` if there are too few pages for them."""
        step, growing, budget = [], [], self._max_tokens
        for sequence in self.running:
            length, start = sequence.length, sequence.computed
            size = min(length - start, budget)
            if size and not (sequence.tokens_in_flight and length > sequence.horizon):
                budget -= size
                step.append(Chunk(sequence, start, size, start + size == length < sequence.limit))
                if start + size > sequence.holding.room:
                    growing.append((sequence.holding, start + size))
        if sum(holding.lacking(end) for holding, end in growing) > self.pool.available:
            return None
        for holding, end in growing:
            holding.grow(end)
        return step

    def _admit(self, budget: int) -> list[Chunk]:
        step, pool, passed_over = [], self.pool, False
        if not budget or pool.available <= self._too_few_pages:  # looking prompts up takes time
            return []
        coming = {digest for other in self.running for digest in other.hashes[other.holding.published :]}
        for sequence in self._policy.admission_order(self.waiting):
            cached = sequence.cached_pages()
            hits, length = len(cached[0]), sequence.length
            if hits < min(len(sequence.hashes), sequence.reusable_pages) and sequence.hashes[hits] in coming:
                passed_over = True  # another sequence is computing this prefix, and will share it
                continue
            # Some pages stay spare, or the next page that any sequence needs would undo this admission.
            spare = len(self.running) * len(cached) // 2
            if pool.needed(cached, length, self._max_tokens) + spare > pool.available:
                self._too_few_pages = -1 if passed_over else pool.available
                break
            start = hits * pool.page_size
            size = min(length - start, budget)
            sequence.holding, sequence.row = Holding(pool, cached, length), self._free_rows.pop()
            sequence.holding.grow(start + size)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = start
            step.append(Chunk(sequence, start, size, start + size == length < sequence.limit, True))
            self.running.append(sequence)
            coming.update(sequence.hashes[hits:])
            budget -= size
            if not budget or not self._free_rows:
                break
        for chunk in step:
            self.waiting.remove(chunk.sequence)
        return step

    def _with_guesses(self, step: list[Chunk], guesses: Mapping[Sequence, list[int]]) -> list[Chunk]:
        """Each guess is a chunk of its own, so the step is still one of single tokens, and has a graph."""
        longer, room = [], min(self._max_sequences, self._max_tokens) - len(step)
        for chunk in step:
            sequence, end = chunk.sequence, chunk.start + 1
            longer.append(chunk)
            guessed = guesses.get(sequence, [])[: min(room, sequence.horizon - end)] if chunk.samples else []
            if guessed and sequence.holding.lacking(end + len(guessed)) <= self.pool.available:
                sequence.holding.grow(end + len(guessed))
                longer += [Chunk(sequence, end + i, 1, True, guess=token) for i, token in enumerate(guessed)]
                room -= len(guessed)
        return longer

    def retire(self, step: list[Chunk], tokens: list[int]) -> list[Progress | None]:
        """Take in a step's tokens, one for each chunk. A negative one means logits that are not finite."""
        self._steps_in_flight -= 1
        return [self._retire(chunk, token) for chunk, token in zip(step, tokens, strict=True)]

    def _retire(self, chunk: Chunk, token: int) -> Progress | None:
        sequence, start, size, samples, _, guess = chunk
        sequence.chunks_in_flight -= 1
        sequence.tokens_in_flight -= samples
        sequence.not_finite |= token < 0
        if sequence.ended:
            self._release_when_retired(sequence)
            return None
        if guess is not None and sequence.tokens[start:] != [guess]:
            sequence.computed = len(sequence.tokens) - 1
            return None

        request, holding, end = sequence.request, sequence.holding, start + size
        progress = Progress(request.id, cached_tokens=sequence.cached_tokens or 0)
        if token < 0:
            progress.finish = "not finite"
        elif sequence.grammar is not None and sequence.grammar.error:
            progress.finish, progress.error = "grammar failed", sequence.grammar.error
        else:
            if self._prefix_cache and (full := end // self.pool.page_size) > holding.published:
                sequence.hash_full_pages()
                holding.publish(sequence.hashes, full)
            holding.drop_behind(end)
            if samples:
                progress.first = len(sequence.tokens) == len(request.prompt) + len(request.output)
                sequence.tokens.append(token)
                progress.token = token
            if samples and token in request.stop_token_ids:
                progress.finish = "stop"
            elif end + samples == sequence.limit:
                progress.finish = "length"
        if progress.finish:
            self._end(sequence)
        elif samples and end >= sequence.horizon:
            self._send_back(sequence)
            sequence.choose_frequencies()
        return progress

    def _send_back(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._release_when_retired(sequence)
        insort(self.waiting, sequence, key=lambda other: other.arrival)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended, self._too_few_pages = True, -1
        del self._live[sequence.request.id]
        if sequence.row < 0:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._release_when_retired(sequence)

    def _release_when_retired(self, sequence: Sequence) -> None:
        if sequence.chunks_in_flight:
            return
        if sequence.not_finite:
            self._wipe(sequence.holding.unpublished())
        sequence.holding.release()
        self._too_few_pages = -1
        self._free_rows.append(sequence.row)
        del sequence.holding
        sequence.row, sequence.computed = -1, 0

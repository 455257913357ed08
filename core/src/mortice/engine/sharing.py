"""Finds the requests of a step that have a long prefix in common, which attention then reads once."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from mortice.engine.sequence import Chunk
from mortice.planning.plan import Plan

LEAST_SHARED_TOKENS = 128
LEAST_SAVED_SHARE = 0.25
LEAST_SAVED_TOKENS_ON_A_CPU = 1024
LEAST_SAVED_BYTES_ON_A_GPU = 8 * 2**30
"""Such a step has no CUDA graph, and its launches take as long as reading this much."""


class Run(NamedTuple):
    """Neighbouring one-token chunks of a step, and the leading pages that they have in common."""

    chunks: int
    pages: int


@dataclass(frozen=True)
class PrefixFinder:
    page_size: int
    least_saved_tokens: int

    @classmethod
    def for_plan(cls, plan: Plan) -> "PrefixFinder":
        on_a_gpu = LEAST_SAVED_BYTES_ON_A_GPU // plan.memory.bytes_per_token
        return cls(
            plan.context.page_size, LEAST_SAVED_TOKENS_ON_A_CPU if plan.device.type == "cpu" else on_a_gpu
        )

    def arrange(self, step: list[Chunk]) -> tuple[list[Chunk], list[Run]]:
        """The step with its runs first, if they save enough. A sequence's chunks keep their order."""
        # Sequences hold the same page only if all before it is the same too.
        telling = -(-LEAST_SHARED_TOKENS // self.page_size) - 1
        by_page: defaultdict[int, list[Chunk]] = defaultdict(list)
        for chunk in step:
            if chunk.size == 1 and chunk.start > (telling + 1) * self.page_size:
                by_page[chunk.sequence.holding.tables[0][telling]].append(chunk)
        together = [chunks for chunks in by_page.values() if len(chunks) > 1]
        if not together:
            return step, []
        runs = [Run(len(chunks), self._common_pages(chunks, telling)) for chunks in together]
        saved = sum((run.chunks - 1) * run.pages for run in runs) * self.page_size
        if saved < max(self.least_saved_tokens, LEAST_SAVED_SHARE * sum(chunk.start for chunk in step)):
            return step, []
        first = [chunk for chunks in together for chunk in chunks]
        placed = {id(chunk) for chunk in first}
        # A guess may lie past the bar when the token before it does not, and must not overtake that.
        rest = [chunk for chunk in step if id(chunk) not in placed]
        if {chunk.sequence for chunk in rest} & {chunk.sequence for chunk in first}:
            return step, []
        return first + rest, runs

    def _common_pages(self, chunks: list[Chunk], known: int) -> int:
        first, *others = [chunk.sequence.holding.tables[0] for chunk in chunks]
        full = min(chunk.start for chunk in chunks) // self.page_size
        return bisect_left(range(full), True, known + 1, key=lambda i: any(t[i] != first[i] for t in others))

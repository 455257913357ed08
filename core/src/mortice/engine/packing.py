"""Packs a step into NumPy arrays, on rank 0. They are all that any rank needs to know of it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mortice.engine.pages import NULL_PAGE
from mortice.engine.sequence import Chunk
from mortice.engine.sharing import Run
from mortice.ops.reference import CONTROLS, TEMPERATURE, UNIFORM
from mortice.planning.groups import CacheGroup
from mortice.plugin import KernelLimits
from mortice.plugin.noise import uniform

Words = NDArray[np.int32]


class Packed(NamedTuple):
    """For a graph, a step may be padded with one-token sequences on the null page."""

    sequences: int
    """Before the padding."""
    graphed: bool
    tokens: Words
    """A negative one, `~place`, is what the last step sampled at that place, and is still on the device."""
    positions: Words
    slots: Words
    """[groups, tokens]."""
    offsets: Words
    lengths: Words
    tables: Words
    """[groups, sequences, pages]."""
    runs: tuple[Run, ...] = ()
    controls: NDArray[np.float32] | None = None
    adjusted: Words | None = None
    """[sequences that have penalties or biases, 2]: their places in the step, and their rows."""
    all_greedy: bool = True
    fed_back: bool = False
    """Some of the tokens are negative."""


def padding_only(size: int, groups: int) -> Packed:
    zeros, offsets = np.zeros((groups, size), np.int32), np.arange(size + 1, dtype=np.int32)
    return Packed(0, True, zeros[0], zeros[0], zeros, offsets, zeros[0] + 1, zeros[:, :, None])


class Packer:
    """Keeps a row for each running request, and brings it up to date as the request comes by."""

    def __init__(self, limits: KernelLimits, page_size: int, groups: list[CacheGroup]) -> None:
        rows, self._page_size = limits.max_sequences, page_size
        self._padding_row = rows
        self._tables = np.zeros((len(groups), rows + 1, limits.max_pages), np.int32)
        self._tabled = [0] * rows
        self._controls = np.zeros((rows, CONTROLS), np.float32)
        self._seeds = np.zeros(rows, np.uint64)

    def pack(self, step: list[Chunk], runs: list[Run], graph_size: int | None) -> Packed:
        count, padding = len(step), (graph_size or len(step)) - len(step)
        tokens, adjusted = self._read_sequences(step)
        columns = [(c.sequence.row, c.start, c.size, c.sequence.position_offset) for c in step]
        rows, starts, sizes, shifts = np.array(columns + [(self._padding_row, 0, 1, 0)] * padding, np.int32).T
        lengths, offsets = starts + sizes, np.zeros(len(rows) + 1, np.int32)
        np.cumsum(sizes, out=offsets[1:])
        owner, positions = np.arange(len(rows)), starts
        if len(tokens) > count:
            owner = owner.repeat(sizes)
            positions = np.arange(len(owner), dtype=np.int32) + (starts - offsets[:-1])[owner]
        pages, places = np.divmod(positions, self._page_size)
        tables = self._tables[:, rows, : -(-int(lengths.max()) // self._page_size)]

        controls = self._controls[rows[:count]]
        all_greedy = not controls[:, TEMPERATURE].any()
        if not all_greedy:
            controls[:, UNIFORM] = uniform(self._seeds[rows[:count]], lengths[:count].astype(np.uint64))
        return Packed(
            count,
            bool(graph_size),
            np.array(tokens + [0] * padding, np.int32),
            positions + shifts[owner],
            tables[:, owner, pages] * self._page_size + places,
            offsets,
            lengths,
            tables,
            tuple(runs),
            controls,
            np.array(adjusted, np.int32) if adjusted else None,
            all_greedy,
            min(tokens) < 0,
        )

    def _read_sequences(self, step: list[Chunk]) -> tuple[list[int], list[tuple[int, int]]]:
        tokens: list[int] = []
        adjusted = []
        for index, (sequence, start, size, samples, admitted, guess) in enumerate(step):
            row, holding = sequence.row, sequence.holding
            if admitted:
                request = sequence.request
                self._controls[row] = request.temperature, request.top_k, request.top_p, request.min_p, 0
                self._seeds[row], self._tabled[row] = request.seed, 0
            if self._tabled[row] < holding.room:
                self._copy_tables(row, holding.tables, holding.dropped, holding.room)
            if guess is not None:
                tokens.append(guess)
            elif start < len(sequence.tokens):
                tokens += sequence.tokens[start : start + size]
            else:
                tokens.append(~sequence.sampled_at)
            sequence.sampled_at = index
            if sequence.adjusted and samples:
                adjusted.append((index, row))
        return tokens, adjusted

    def _copy_tables(self, row: int, tables: list[list[int]], dropped: list[int], room: int) -> None:
        start, end = self._tabled[row] // self._page_size, room // self._page_size
        for copy, table, behind in zip(self._tables[:, row], tables, dropped, strict=True):
            copy[:behind], copy[start:end] = NULL_PAGE, table[start:end]
        self._tabled[row] = room

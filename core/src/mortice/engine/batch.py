"""Packs a step into one buffer on the host, and uploads it in one copy to fixed addresses."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, cycle

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mortice.engine.pages import NULL_PAGE
from mortice.engine.sequence import Chunk
from mortice.ops.reference import UNIFORM
from mortice.plugin import AttentionBatch, KernelLimits
from mortice.plugin.noise import uniform

CONTROLS = UNIFORM + 1
ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class Batch:
    """A step on the device. For a graph it may be padded with one-token sequences on the null page."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    last_rows: Tensor | None
    """Each sequence's last token, or `None` if that is every token."""
    attention: AttentionBatch
    controls: Tensor
    all_greedy: bool
    adjusted: Tensor | None
    """[sequences that have penalties or biases, 2]: their places in the step, and their rows."""


def has_adjustments(chunk: Chunk) -> bool:
    request = chunk.sequence.request
    return bool(
        request.logit_bias
        or request.presence_penalty
        or request.frequency_penalty
        or request.repetition_penalty != 1
    )


class BatchBuilder:
    def __init__(self, limits: KernelLimits, page_size: int) -> None:
        sequences, tokens, device = limits.max_sequences, limits.max_tokens, limits.device.torch_name
        self._page_size = page_size
        # By row, and kept between steps.
        self._tables = np.zeros((sequences, limits.max_pages), np.int32)
        self._tabled = [0] * sequences
        self._controls = np.zeros((sequences, CONTROLS), np.float32)
        self._seeds = np.zeros(sequences, np.uint64)
        self._adjusted_rows = np.zeros(sequences, bool)

        sizes = {
            "sampled": sequences,  # written on the device, and so not uploaded
            "tokens": tokens,
            "sources": tokens,  # where in the buffer each token is: just above, or among the sampled
            "positions": tokens,
            "slots": tokens,
            "offsets": sequences + 1,
            "lengths": sequences,
            "last_rows": sequences,
            "controls": sequences * CONTROLS,
            "adjusted": sequences * 2,
            "table": sequences * limits.max_pages,  # last, since only its start is in use
        }
        *starts, total = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts, strict=True))
        self.token_store = torch.zeros(total, dtype=torch.int32, device=device)
        """Begins with the last step's sampled tokens, which feed the next without visiting the host."""
        self._on_cpu = device == "cpu"
        # The device may not yet have read the last step's copy when the next is packed.
        staging = (
            [self.token_store]
            if self._on_cpu
            else [torch.zeros(total, dtype=torch.int32).pin_memory() for _ in "ab"]
        )
        self._staging = cycle([(tensor, tensor.numpy()) for tensor in staging])
        self._inputs = torch.zeros(tokens, dtype=torch.int32, device=device)
        self._on_device = lru_cache(256)(self._slice)  # making views costs more than filling them
        self._graph_table = torch.zeros(self._tables.shape, dtype=torch.int32, device=device)

    def _slice(self, name: str, *shape: int) -> Tensor:
        start = self._starts[name]
        words = self.token_store[start : start + math.prod(shape)].view(shape)
        return words.view(torch.float32) if name == "controls" else words

    def build(self, step: list[Chunk], graph_size: int | None = None) -> Batch:
        staged, host = next(self._staging)
        count, padding = len(step), (graph_size or len(step)) - len(step)
        tokens, feedback = self._read_sequences(step)
        rows, starts, sizes = (
            np.array([(c.sequence.row, c.start, c.size) for c in step], np.intp).reshape(-1, 3).T
        )

        def field(name: str, size: int, padded_with: int | None = None) -> NDArray[np.int32]:
            start = self._starts[name]
            if padding and padded_with is not None:
                host[start + size : start + size + padding] = padded_with
            return host[start : start + size]

        total, sequences, ends = len(tokens), count + padding, starts + sizes
        offsets = field("offsets", sequences + 1)
        offsets[1 : count + 1] = sizes.cumsum()
        offsets[count + 1 :] = np.arange(total + 1, total + padding + 1)
        owner = np.arange(count) if total == count else np.arange(count).repeat(sizes)
        positions = np.arange(total) + (starts - offsets[:count])[owner]
        pages, slots = np.divmod(positions, self._page_size)
        width = -(-int(ends.max(initial=1)) // self._page_size)
        table = field("table", sequences * width).reshape(sequences, width)
        table[:count], table[count:] = self._tables[rows, :width], NULL_PAGE

        field("tokens", total + padding)[:] = tokens + [0] * padding
        sources = field("sources", total + padding)
        sources[:] = np.arange(self._starts["tokens"], self._starts["tokens"] + total + padding)
        if feedback:
            sources[list(feedback)] = list(feedback.values())
        field("positions", total, 0)[:] = positions
        field("slots", total, NULL_PAGE)[:] = table[owner, pages] * self._page_size + slots
        field("lengths", count, 1)[:] = ends
        field("last_rows", count)[:] = offsets[1 : count + 1] - 1

        controls = field("controls", count * CONTROLS).view(np.float32).reshape(count, CONTROLS)
        controls[:] = self._controls[rows]
        all_greedy = not controls[:, 0].any()
        if not all_greedy:
            controls[:, UNIFORM] = uniform(self._seeds[rows], ends.astype(np.uint64))
        adjusted = [(i, rows[i]) for i in self._adjusted_rows[rows].nonzero()[0] if step[i].samples]
        if adjusted:
            field("adjusted", 2 * len(adjusted))[:] = np.ravel(adjusted)

        if not self._on_cpu:
            used = slice(self._starts["tokens"], self._starts["table"] + table.size)
            self.token_store[used].copy_(staged[used], non_blocking=True)
        device_table = self._on_device("table", *table.shape)
        if graph_size:
            self._graph_table[:sequences, :width] = device_table
            device_table = self._graph_table[:sequences]
        inputs = self._inputs[: total + padding]
        torch.index_select(self.token_store, 0, self._on_device("sources", total + padding), out=inputs)
        return Batch(
            tokens=inputs,
            positions=self._on_device("positions", total + padding),
            slots=self._on_device("slots", total + padding),
            last_rows=None if total == count else self._on_device("last_rows", count),
            attention=AttentionBatch(
                query_offsets=self._on_device("offsets", sequences + 1),
                kv_lengths=self._on_device("lengths", sequences),
                page_table=device_table,
                host_query_offsets=offsets,
                host_kv_lengths=field("lengths", sequences),
                host_page_table=table,
                graphed=bool(graph_size),
            ),
            controls=self._on_device("controls", *controls.shape),
            all_greedy=all_greedy,
            adjusted=self._on_device("adjusted", len(adjusted), 2) if adjusted else None,
        )

    def _read_sequences(self, step: list[Chunk]) -> tuple[list[int], dict[int, int]]:
        """Bring the rows up to date. Gives the step's tokens, and where to find those still on the device."""
        tokens: list[int] = []
        feedback = {}
        for index, chunk in enumerate(step):
            sequence, start, size, _, admitted = chunk
            row, pages = sequence.row, sequence.pages
            if admitted:
                request = sequence.request
                self._controls[row] = request.temperature, request.top_k, request.top_p, request.min_p, 0
                self._seeds[row], self._adjusted_rows[row], self._tabled[row] = (
                    request.seed,
                    has_adjustments(chunk),
                    0,
                )
            if (tabled := self._tabled[row]) < len(pages):
                self._tables[row, tabled : len(pages)] = pages[tabled:]
                self._tabled[row] = len(pages)
            if start < len(sequence.tokens):
                tokens += sequence.tokens[start : start + size]
            else:
                feedback[len(tokens)] = sequence.sampled_at
                tokens.append(0)
            sequence.sampled_at = index
        return tokens, feedback

"""Cuts a step into tasks, once for all its layers, and gives each thread an equal run of them.

A task is one KV head of one sequence, for a block of queries and a share of the keys. Its rows are
every query head of every query, so that the keys are read once for the whole group.
"""

from typing import NamedTuple

from mortice.plugin.simd import I32, I64, PANEL, Pointer, inlined, pointer, threaded

NO_WINDOW = 2**40
ROWS_PER_READ = 8
"""Reading a key from memory takes as long as multiplying it by this many rows."""
KEYS_PER_ROW = 48
"""What a row costs before it has any keys."""


class Task(NamedTuple):
    sequence: int
    kv_head: int
    query: int
    """The first query's row in q."""
    queries: int
    position: int
    """The first query's."""
    length: int
    start: int
    """Its keys, in whole panels."""
    stop: int
    number: int
    """Counts the shares of one task as one."""
    share: int


TASK_WORDS = len(Task._fields)
SHARES, FINISHED = 0, 16
"""Places among the counters. The second is the first of many: the finished shares of each task."""


@inlined
def task_at(tasks: int, index: int) -> Task:
    at = pointer(tasks, I64) + index * TASK_WORDS
    return Task(at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9])


@inlined
def _cost(task: Task, group: int) -> int:
    rows = task.queries * group
    return (task.stop - task.start) * max(rows, ROWS_PER_READ) + rows * KEYS_PER_ROW


@inlined
def _deal(tasks: int, count: int, group: int, threads: int, ends: Pointer) -> None:
    """A task goes to the thread whose part of the whole cost has its middle."""
    whole = so_far = index = 0
    for other in range(count):
        whole += _cost(task_at(tasks, other), group)
    for thread in range(1, threads + 1):
        while index < count:
            cost = _cost(task_at(tasks, index), group)
            if (2 * so_far + cost) * threads > 2 * whole * thread:
                break
            so_far, index = so_far + cost, index + 1
        ends[thread] = index


@threaded
def divide(
    _: int, __: int, threads: int, kv_heads: int, group: int, window: int, causal: bool, block_queries: int,
    sequences: int, query_offsets: int, kv_lengths: int, shares: int, tasks: int, ends: int, counters: int,
) -> None:  # fmt: skip
    offsets, count = pointer(query_offsets, I32), 0
    for sequence in range(sequences):
        queries, length = (
            I64 + offsets[sequence + 1] - offsets[sequence],
            I64 + pointer(kv_lengths, I32)[sequence],
        )
        # The last queries see the most keys, and go first.
        for first in range((queries - 1) // block_queries * block_queries, -1, -block_queries):
            size, position = min(block_queries, queries - first), length - queries + first
            low = max(0, position + 1 - window) // PANEL
            panels = -(-(position + size if causal else length) // PANEL) - low
            for part in range(kv_heads * shares):
                kv_head, share = divmod(part, shares)
                start, stop = low + panels * share // shares, low + panels * (share + 1) // shares
                place = I64 + sequence, kv_head, offsets[sequence] + first, size, position, length
                for word, value in enumerate((*place, start * PANEL, stop * PANEL, count // shares, share)):
                    pointer(tasks, I64)[count * TASK_WORDS + word] = value
                count += 1
    _deal(tasks, count, group, threads, pointer(ends, I64))
    pointer(counters, I64)[SHARES] = shares

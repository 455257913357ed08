"""Turns a step's lengths into a list of jobs, on the host. A job is run by one program for each KV head.

Query heads that share a KV head are folded into the query axis, so row `r` of the step is head
`r % group` of query `r // group`. A sequence's rows are cut into tiles, and a tile that has more
than its share of the step's keys is split along them into parts. Each part is a job.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mortice.plugin import AttentionSpec
from mortice_attention_triton.tiles import Tile

Integers = NDArray[np.int32]

FEWEST_BLOCKS_TO_SPLIT = 5
"""Merging costs a few trips to L2, which a tile with fewer blocks does not win back."""


class Jobs(NamedTuple):
    """The columns of the job list, in the order in which the kernel reads them."""

    sequence: Integers
    first_row: Integers
    end_row: Integers
    shift: Integers
    """A query's position in its sequence, less its index in the step."""
    first_key: Integers
    end_key: Integers
    """The keys that any of the tile's rows sees. The kernel deals their blocks evenly to the parts."""
    first_part: Integers
    """The index of the tile's first job. Its others follow."""
    parts: Integers
    """Zero in a job that only pads the list."""


def most_jobs(tiles: int, slots: int) -> int:
    """A bound that holds for any lengths: every tile has one job, or at most its share of the slots."""
    return tiles + slots - 1


def schedule(
    spec: AttentionSpec, tile: Tile, slots: int, sequences: Integers, offsets: Integers, lengths: Integers
) -> Integers:
    """[jobs, columns] for the chosen `sequences` of a step, on a card that runs `slots` jobs at once.

    The longest tiles come first, so that the step ends on short jobs. It also puts the parts of
    all split tiles among the first `slots` jobs, which bounds the memory for their results.
    """
    group, end_query = spec.group_size, offsets[sequences + 1]
    first_row, end_row, end_key = offsets[sequences] * group, end_query * group, lengths[sequences]
    shift = end_key - end_query

    counts = (end_row - first_row + (tile.rows - 1)) // tile.rows
    if counts.max() > 1:
        sequences, first_row, end_row, end_key, shift, first_tile = np.repeat(
            [sequences, first_row, end_row, end_key, shift, counts.cumsum() - counts], counts, axis=1
        )
        first_row = first_row + (np.arange(len(first_row)) - first_tile) * tile.rows
        end_row = np.minimum(end_row, first_row + tile.rows)
        if spec.causal:
            end_key = (end_row - 1) // group + shift + 1
    if spec.window is None:
        first_key = np.zeros_like(end_key)
    else:
        first_key = np.maximum(first_row // group + shift + (1 - min(spec.window, 2**30)), 0)

    blocks = (end_key + (tile.keys - 1)) // tile.keys - first_key // tile.keys
    share = blocks * np.int64(slots) // blocks.sum()
    # One program merges all parts, so time goes as keys / parts + rows × parts, which is least here.
    worthwhile = np.sqrt(blocks * (tile.keys / tile.rows)).astype(np.int32)
    parts = np.minimum(np.minimum(share, worthwhile), blocks)
    parts[(parts == 0) | (blocks < FEWEST_BLOCKS_TO_SPLIT)] = 1

    order = np.argsort(-blocks)
    first_part = np.empty_like(parts)
    first_part[order] = parts[order].cumsum() - parts[order]
    jobs = Jobs(sequences, first_row, end_row, shift, first_key, end_key, first_part, parts)
    return np.array(jobs, np.int32).T[order.repeat(parts[order])]

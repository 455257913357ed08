"""Rotary positions in the one form that the ops have: over a whole head, pairing `i` with `i + head dim / 2`.

Where a model turns only part of a head, its queries and keys are reordered alike, which changes no score,
and the other pairs turn by nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mortice.plugin import Rope


def head_order(rope: Rope, head_dim: int) -> Tensor:
    """The checkpoint's element at each place of a query or key head."""
    elements, turned = torch.arange(head_dim), 2 * len(rope.frequencies)
    return torch.cat(
        [elements[:turned].view(2, -1), elements[turned:].view(2, (head_dim - turned) // 2)], 1
    ).flatten()


def rope_table(rope: Rope, head_dim: int, positions: int, device: str) -> Tensor:
    """[positions, head dim]: the cosines, then the sines. A long sequence's rows start at `long_after`."""

    def rows(frequencies: tuple[float, ...], count: int) -> Tensor:
        angles = torch.arange(count, device=device).float().outer(torch.tensor(frequencies, device=device))
        still = 0, head_dim // 2 - len(frequencies)
        cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        return torch.cat([F.pad(cos, still, value=1), F.pad(sin, still)], dim=1)

    if rope.long_after is None or positions <= rope.long_after:
        return rows(rope.frequencies, positions)
    return torch.cat([rows(rope.frequencies, rope.long_after), rows(rope.long_frequencies, positions)])

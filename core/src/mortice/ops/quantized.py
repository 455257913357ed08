"""Quantised matrices: the form that every checkpoint format is read into, and the one that kernels read."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mortice.planning.quantization import GROUP_SIZES

PANEL = 32
"""Outputs that lie side by side in the packed form, as many as the CPU's tile has columns."""
ZERO_MASK = 0xFF


@dataclass(frozen=True)
class Quantized:
    """`weight[o, i] = scales[o, g] * (codes[o, i] - zeros[o, g])` for `g = groups[i]`, on the CPU.

    With a `table`, it is `scales[o, g] * table[codes[o, i]]`, and the zeros are 0.
    """

    bits: int
    """4 or 8."""
    codes: Tensor
    """uint8 [outputs, inputs]."""
    scales: Tensor
    """float32 [outputs, groups]."""
    zeros: Tensor
    """uint8 [outputs, groups]."""
    groups: Tensor
    """int64 [inputs], in any order and with groups of any size."""
    table: Tensor | None = None
    """float32 [16]."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def dense(self) -> Tensor:
        values = self.codes.float() if self.table is None else self.table[self.codes.int()]
        return (values - self.zeros[:, self.groups]) * self.scales[:, self.groups]


@dataclass(frozen=True, slots=True)
class Packing:
    """How to read a packed weight, which is int32 [panels, groups, 1 + group × bits / 32, PANEL].

    In each group, an output's first word is its float32 scale, whose low byte is replaced by the zero point.
    The other words hold its codes, from the lowest bits up. A gated panel is half gate and half up.
    """

    bits: int
    group: int
    """One of `GROUP_SIZES`."""
    table: Tensor | None
    order: Tensor | None
    """int32 [groups × group]: the input that each place multiplies, or -1 for none.

    `None` means that they are in order, and that places past the last input multiply nothing.
    """


def to_panels(rows: Tensor, gated: bool) -> Tensor:
    """[outputs, ...] as [panels, PANEL, ...], padded with zeros."""
    width = PANEL // (1 + gated)
    parts = rows.unflatten(0, (1 + gated, -1))
    if short := -parts.shape[1] % width:
        parts = torch.cat([parts, parts.new_zeros(len(parts), short, *parts.shape[2:])], dim=1)
    return torch.unflatten(parts, 1, (-1, width)).transpose(0, 1).flatten(1, 2)


def _arrange(groups: Tensor, bits: int) -> tuple[int, Tensor, Tensor]:
    """Sort inputs by group, and pad each group to whole ones of the size that takes the least memory.

    Gives that size, the input at each place, and the source of each new group.
    """
    counts = torch.bincount(groups)
    size = min(GROUP_SIZES, key=lambda size: int((-(-counts // size)).sum()) * (size * bits + 32))
    pieces = -(-counts // size)
    sorted_groups, inputs = groups.sort(stable=True)
    shift = (pieces.cumsum(0) - pieces) * size - (counts.cumsum(0) - counts)
    order = torch.full((int(pieces.sum()) * size,), -1)
    order[torch.arange(len(groups)) + shift[sorted_groups]] = inputs
    return size, order, torch.repeat_interleave(pieces)


def pack(weight: Quantized, gated: bool, device: str) -> tuple[Tensor, Packing]:
    """The words, on the CPU, and how to read them, on `device`."""
    (outputs, inputs), bits = weight.shape, weight.bits
    size, order, sources = _arrange(weight.groups, bits)
    in_order = torch.equal(order[:inputs], torch.arange(inputs))
    codes = weight.codes if in_order and len(order) == inputs else weight.codes[:, order]
    if bits == 4:
        codes = codes[:, ::2] | (codes[:, 1::2] << 4)
    # Sixteen significant bits are left, which hold a float16 or bfloat16 scale exactly.
    rounded = (weight.scales[:, sources].view(torch.int32) + ZERO_MASK // 2) & ~ZERO_MASK
    heads = rounded | weight.zeros[:, sources]
    words = torch.cat(
        [heads[..., None], codes.contiguous().view(torch.int32).view(outputs, len(sources), -1)], 2
    )
    table = None if weight.table is None else weight.table.to(device, torch.float32, copy=True)
    packing = Packing(bits, size, table, None if in_order else order.to(device, torch.int32))
    return to_panels(words, gated).permute(0, 2, 3, 1), packing


def unpack(words: Tensor, packing: Packing, inputs: int, outputs: int, gated: bool) -> Tensor:
    """float32 [rows, inputs], with a gate's rows first."""
    parts = words.permute(0, 3, 1, 2).unflatten(1, (1 + gated, -1)).transpose(0, 1).flatten(1, 2)
    rows = parts[:, :outputs].flatten(0, 1)
    heads, shifts = rows[..., :1], torch.arange(0, 32, packing.bits, device=words.device, dtype=torch.int32)
    codes = ((rows[..., 1:, None] >> shifts) & (2**packing.bits - 1)).flatten(2)
    values = codes - (heads & ZERO_MASK) if packing.table is None else packing.table[codes]
    placed: Tensor = (values * (heads & ~ZERO_MASK).view(torch.float32)).flatten(1)
    if packing.order is None:
        return placed[:, :inputs]
    return placed.new_zeros(len(placed), inputs + 1).index_add_(1, packing.order + 1, placed)[:, 1:]

"""Packs weights into panels, and lays them end to end on huge pages."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mortice.ops.cpu import compact
from mortice.ops.cpu.linear import Place
from mortice.ops.cpu.twelve_bits import STEPS
from mortice.ops.quantized import Packing, Quantized, pack, to_panels
from mortice.plugin.memory import lazy_zeros
from mortice.plugin.simd import PANEL, operand_dtype, thread_count

ARENA_BYTES = 2**28
PANELS_AT_A_TIME = 64


class Shelf:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._arena, self._last = dtype, torch.empty(0), 0
        self.places: dict[int, Place] = {}
        """By address. Layers most likely run in the order in which they were packed."""

    def put(self, weight: Tensor | Quantized, gated: bool) -> tuple[Tensor, Packing | None]:
        packing, head = None, 0
        if isinstance(weight, Quantized):
            words, packing = pack(weight, gated, "cpu")
            packed = self._allocate(words.shape, torch.int32).copy_(words)
            depth = words.shape[1] * packing.group
        else:
            depth = -(-weight.shape[1] // STEPS) * STEPS
            if (smaller := self._compact(weight, gated, depth)) is None:
                packed = self._plain(weight, gated, depth)
            else:
                packed, head = smaller, compact.head_words(depth)
        address, size = packed.data_ptr(), packed[0].nbytes
        coming = address, len(packed), size
        if before := self.places.get(self._last):
            self.places[self._last] = Place(*before[:4], *coming)
        self.places[address], self._last = Place(depth, head, address, size, *coming), address
        return packed, packing

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._arena):
            self._arena = lazy_zeros((max(size, ARENA_BYTES),), torch.uint8, "cpu")
        taken, self._arena = self._arena[:size], self._arena[size:]
        return taken.view(dtype).view(shape)

    def _pieces(
        self, weight: Tensor, gated: bool, depth: int, packed: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """A few panels at a time, to spare memory: as [panels, PANEL, depth], and their part of `packed`."""
        parts, short = torch.unflatten(weight, 0, (1 + gated, -1)), depth - weight.shape[1]
        pieces = parts.split(PANELS_AT_A_TIME * PANEL // (1 + gated), dim=1)
        for piece, target in zip(pieces, packed.split(PANELS_AT_A_TIME), strict=True):
            panels = to_panels(piece.flatten(0, 1), gated).to(self._dtype)
            yield (F.pad(panels, (0, short)) if short else panels).contiguous(), target

    def _plain(self, weight: Tensor, gated: bool, depth: int) -> Tensor:
        """[panels, depth / together, PANEL, together]."""
        # The bfloat16 dot product takes two neighbouring inputs in one 32-bit word.
        word = torch.int32 if operand_dtype(self._dtype) == torch.bfloat16 else self._dtype
        together = word.itemsize // self._dtype.itemsize
        packed = self._allocate((-(-len(weight) // PANEL), depth // together, PANEL, together), self._dtype)
        for panels, target in self._pieces(weight, gated, depth, packed):
            target.view(word)[..., 0] = panels.view(word).mT
        return packed

    def _compact(self, weight: Tensor, gated: bool, depth: int) -> Tensor | None:
        """int32 [panels, words], if the weights are all bfloat16 numbers and few of them need a patch."""
        arena = self._arena
        packed = self._allocate((-(-len(weight) // PANEL), compact.panel_words(depth)), torch.int32)
        for panels, target in self._pieces(weight, gated, depth, packed):
            narrow = panels.bfloat16()
            if narrow is panels or torch.equal(narrow.to(self._dtype), panels):
                pairs = narrow.view(torch.int32).mT.contiguous()
                sizes = len(pairs), weight.shape[1], depth, compact.head_words(depth), packed.shape[1]
                compact.pack(thread_count(), pairs.data_ptr(), *sizes, target.data_ptr())
                if target[:, compact.COUNT].max() <= compact.most_patches(depth):
                    continue
            self._arena = arena
            return None
        return packed

"""Tile sizes, chosen from the spec and the card with no autotuning."""

from dataclasses import dataclass, replace

from mortice.plugin import DTYPE_BYTES, AttentionSpec

FMA_ELEMENTS = 4096
"""Without tensor cores, the float32 elements of one operand. Three such fit the smallest card."""


@dataclass(frozen=True)
class Card:
    capability: int
    shared_bytes: int
    """The most shared memory that one program may have."""
    multiprocessors: int

    @property
    def multiplies_asynchronously(self) -> bool:
        """Hopper and data-centre Blackwell do, for 64 rows or more, straight from shared memory."""
        return 90 <= self.capability < 120


@dataclass(frozen=True, kw_only=True)
class Tile:
    """What one program holds. A row is one query head of one query; all of a tile's share a KV head."""

    rows: int
    keys: int
    dims: int
    warps: int = 4
    stages: int = 1
    """The depth of the software pipeline."""
    resident: int = 2
    """Programs that a multiprocessor should be given at once."""
    merged: int = 1
    """Parts of a split tile that are read at once when they are merged."""
    masks_every_block: bool = True
    """A branch around the mask saves arithmetic. But it hides from Triton that one product feeds the
    other, and synchronous tensor cores then get the weights by way of shared memory."""


def decode_tile(spec: AttentionSpec, card: Card) -> Tile:
    """For sequences with one query, whose speed is that of reading the cache."""
    dims = _padded_dims(spec)
    rows = min(_power_of_two(spec.group_size), 16, FMA_ELEMENTS // dims)
    if 2 * _keys(FMA_ELEMENTS // dims) * dims * DTYPE_BYTES[spec.dtype] >= card.shared_bytes:
        # With fewer rows, Triton keeps the keys and the values in shared memory at the same time.
        rows = max(rows, 4)
    merged = min(32, 8192 // (rows * dims))
    if not _on_tensor_cores(spec, card):
        return Tile(rows=rows, keys=_keys(FMA_ELEMENTS // dims), dims=dims, merged=merged)
    return _fitted(Tile(rows=rows, keys=_keys(8192 // dims), dims=dims, stages=3, merged=merged), card)


def prefill_tile(spec: AttentionSpec, card: Card) -> Tile:
    """For all other sequences, whose speed is that of the matrix products."""
    dims = _padded_dims(spec)
    if not _on_tensor_cores(spec, card):
        rows = min(32, FMA_ELEMENTS // dims)
        return Tile(rows=rows, keys=_keys(rows), dims=dims)
    # The result stays in registers, so wider heads get fewer rows.
    asynchronous = card.multiplies_asynchronously and dims <= 256
    rows = 128 if asynchronous else min(128, 16384 // dims)
    warps = 4 if dims <= 64 else 8
    best = Tile(
        rows=rows,
        keys=rows // 2,
        dims=dims,
        warps=warps,
        stages=3,
        resident=8 // warps,
        masks_every_block=not asynchronous,
    )
    return _fitted(best, card)


def _fitted(tile: Tile, card: Card) -> Tile:
    """`tile`, with a shorter pipeline and then fewer keys until it fits the card's shared memory."""
    # An asynchronous product keeps the block that it reads in shared memory too.
    buffers = tile.stages if card.multiplies_asynchronously and tile.rows >= 64 else tile.stages - 1
    # Warps divide a flat tile by columns, and so exchange its weights.
    weights = tile.rows * tile.keys if tile.rows < min(128, tile.dims) else 0
    elements = (2 * buffers * tile.keys + tile.rows) * tile.dims + weights
    if 2 * elements + 2048 <= card.shared_bytes:
        return tile
    smaller = replace(tile, stages=tile.stages - 1) if tile.stages > 2 else replace(tile, keys=tile.keys // 2)
    return _fitted(smaller, card)


def _on_tensor_cores(spec: AttentionSpec, card: Card) -> bool:
    return card.capability >= 80 and spec.dtype != "float32"


def _padded_dims(spec: AttentionSpec) -> int:
    return max(16, _power_of_two(spec.head_dim))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _keys(wanted: int) -> int:
    """A product sums over at least 16."""
    return max(16, min(wanted, 64))

"""The one matrix kernel: up to `TILE_ROWS` × `PANEL` sums, kept in registers along the shared axis."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from numba import types
from numba.core import cgutils

from mortice.plugin.simd import emit
from mortice.plugin.simd.emit import BFLOAT16, FLOATS, HALF_WORDS, I16, I32, I64, WORDS
from mortice.plugin.simd.host import LANES, PANEL, TILE_ROWS, WIDE_ROWS
from mortice.plugin.simd.pointers import intrinsic
from mortice.plugin.simd.vectors import VECTOR

_WHOLE_ROW = type(HALF_WORDS)(I16, PANEL)


@dataclass
class Tile:
    """Emits a tile whose `b` is `[depth, PANEL]`. A subclass reads another layout."""

    builder: Any
    b_type: Any
    in_pairs: bool  # two steps of the shared axis to an instruction
    streams: list[Any]
    ahead_step: Any
    c: Any
    c_stride: Any
    a: Any
    a_stride: Any
    b: Any
    b_stride: Any
    depth: Any
    accumulate: Any

    cache_level: ClassVar[int] = 1
    most_rows: ClassVar[int] = TILE_ROWS

    def at(self, base: Any, row: Any, stride: Any, column: Any) -> Any:
        return self.builder.gep(base, [self.builder.add(self.builder.mul(row, stride), column)])

    def emit(self, rows: int) -> None:
        streams = self.streams
        for part in [slice(0, 2)] if rows <= WIDE_ROWS else [slice(0, 1), slice(1, 2)]:
            self._part, self.streams = part, streams[part]
            self._emit_columns(rows, range(0, PANEL, LANES)[part])
        self.streams = streams

    def _emit_columns(self, rows: int, columns: range) -> None:
        builder = self.builder
        places = [self.at(self.c, I64(row), self.c_stride, I64(i)) for row in range(rows) for i in columns]
        sums = [cgutils.alloca_once(builder, FLOATS) for _ in places]
        for total in sums:
            builder.store(emit.constant(FLOATS, 0.0), total)
        with builder.if_then(self.accumulate):
            for total, place in zip(sums, places, strict=True):
                builder.store(emit.read(builder, place, FLOATS), total)
        # Otherwise LLVM derives the rows from each other, and may give each a counter of its own.
        starts = (self.at(self.a, I64(row), self.a_stride, I64(0)) for row in range(rows))
        self._rows = [emit.opaque(builder, start) for start in starts]
        self.add_products(sums)
        for total, place in zip(sums, places, strict=True):
            emit.write(builder, place, builder.load(total))

    def add_products(self, sums: list[Any]) -> None:
        with self.turns(1 + self.in_pairs) as k:
            self.step(sums, k, self.b_halves(k))
        if self.in_pairs:
            with self.builder.if_then(self.builder.trunc(self.depth, cgutils.bool_t)):
                k = self.builder.sub(self.depth, I64(1))
                halves = _weave(self.builder, self.read_b(k, 0, _WHOLE_ROW), _WHOLE_ROW(None))
                self.step(sums, k, halves, alone=True)

    @contextmanager
    def turns(self, steps: int) -> Iterator[Any]:
        """The loop along the shared axis. A turn takes this many steps, and a line of each stream."""
        with cgutils.for_range(self.builder, self.builder.udiv(self.depth, I64(steps))) as loop:
            # Registers go to the loops that LLVM takes for the hottest.
            loop.index.parent.terminator.set_weights([1000, 1])
            k = self.builder.mul(loop.index, I64(steps))
            for stream in self.streams:
                emit.prefetch(self.builder, self.at(stream, k, self.ahead_step, I64(0)), self.cache_level)
            yield k

    def step(self, sums: list[Any], k: Any, halves: list[Any], alone: bool = False) -> None:
        """Add the products of step `k` and, in pairs, of `k + 1`. A step that is `alone` pairs with zero."""
        builder, totals = self.builder, iter(sums)
        for start in self._rows:
            place = builder.gep(start, [k])
            if alone:
                scalar = builder.zext(emit.read(builder, place, I16), I32)
            else:
                scalar = emit.read(builder, place, I32 if self.in_pairs else FLOATS.element)
            a = emit.splat(builder, scalar)
            for b, total in zip(halves[self._part], totals, strict=False):
                so_far = builder.load(total)
                added = (
                    emit.dot_pairs(builder, so_far, b, a)
                    if self.in_pairs
                    else emit.multiply_add(builder, a, b, so_far)
                )
                builder.store(added, total)

    def read_b(self, row: Any, column: int, kind: Any) -> Any:
        return emit.read(self.builder, self.at(self.b, row, self.b_stride, I64(column)), kind)

    def b_halves(self, k: Any) -> list[Any]:
        if self.in_pairs:
            rows = (self.read_b(row, 0, _WHOLE_ROW) for row in (k, self.builder.add(k, I64(1))))
            return _weave(self.builder, *rows)
        element = self.b_type.dtype
        stored = (self.read_b(k, column, emit.stored_type(element)) for column in (0, LANES))
        return [emit.widen(self.builder, half, element) for half in stored]


class PackedTile(Tile):
    cache_level = 2  # a panel is too large for L1

    def add_products(self, sums: list[Any]) -> None:
        with self.turns(1 + self.in_pairs) as k:
            woven = [self.read_b(k, i, WORDS) for i in (0, PANEL)] if self.in_pairs else None
            self.step(sums, k, woven or self.b_halves(k))


def _weave(builder: Any, first: Any, second: Any) -> list[Any]:
    """Two rows of bfloat16 as pairs, `LANES` pairs to a vector."""
    count = first.type.count
    woven = [column + row * count for column in range(count) for row in (0, 1)]
    return [emit.shuffle(builder, first, second, woven[i : i + PANEL]) for i in range(0, 2 * count, PANEL)]


def multiplier(kind: type[Tile]) -> Any:
    @intrinsic
    def multiply(
        _: Any, rows: Any, c: Any, c_stride: Any, a: Any, a_stride: Any, b: Any, b_stride: Any,
        depth: Any, accumulate: Any, ahead: Any, further: Any, ahead_step: Any,
    ) -> Any:  # fmt: skip
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            *operands, near, far, step = arguments[1:]
            streams = [value for value, given in ((near, ahead), (far, further)) if given != types.none]
            tile = kind(builder, b, a.dtype == BFLOAT16, streams, step, *operands)
            done = builder.append_basic_block("tile.done")
            switch = builder.switch(arguments[0], done)
            for count in range(1, kind.most_rows + 1):
                block = builder.append_basic_block(f"tile.{count}")
                switch.add_case(I64(count), block)
                builder.position_at_end(block)
                tile.emit(count)
                builder.branch(done)
            switch.set_weights([1] * kind.most_rows + [kind.most_rows])
            builder.position_at_end(done)

        size = types.int64
        return types.void(size, c, size, a, size, b, size, size, types.boolean, ahead, further, size), lower

    return multiply


multiply = multiplier(Tile)
"""`multiply(rows, c, c_stride, a, a_stride, b, b_stride, depth, accumulate, ahead, further, ahead_step)`.

Sets or adds to float32 `c[rows, PANEL]` the product of `a[rows, depth]` and `b[depth, PANEL]`, where
`a` is of `operand_dtype`. Meanwhile it prefetches `depth * ahead_step` elements from each of `ahead` and
`further`, unless they are `None`. Short runs of memory arrive much faster two at a time.
"""
multiply_packed = multiplier(PackedTile)
"""The same, except that when `a` is bfloat16, `b` is `[depth / 2, PANEL, 2]` and needs no shuffling."""


@intrinsic
def store_steps(_: Any, panel: Any, column: Any, first: Any, second: Any) -> Any:
    """`store_steps(b, column, first, second)` writes two steps of a packed `b` of `operand_dtype`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, column, *vectors = arguments
        rows = [emit.narrow(builder, vector, panel.dtype) for vector in vectors]
        if panel.dtype == BFLOAT16:
            emit.write(builder, builder.gep(address, [builder.add(column, column)]), *_weave(builder, *rows))
        else:
            for step, row in enumerate(rows):
                emit.write(builder, builder.gep(address, [builder.add(column, I64(step * PANEL))]), row)

    return types.void(panel, types.int64, VECTOR, VECTOR), lower


@intrinsic
def copy_steps(_: Any, panel: Any, first: Any, second: Any) -> Any:
    """`copy_steps(b, first, second)` does so for all columns, from two rows in memory."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, *sources = arguments
        if panel.dtype == BFLOAT16:
            vectors = _weave(builder, *(emit.read(builder, source, _WHOLE_ROW) for source in sources))
        else:
            kind, halves = emit.stored_type(first.dtype), [(s, I64(i)) for s in sources for i in (0, LANES)]
            stored = [emit.read(builder, builder.gep(source, [i]), kind) for source, i in halves]
            vectors = [emit.widen(builder, half, first.dtype) for half in stored]
        for number, vector in enumerate(vectors):
            emit.write(builder, builder.gep(address, [I64(number * vector.type.count)]), vector)

    return types.void(panel, first, second), lower

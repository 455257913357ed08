"""The one matrix kernel: up to `TILE_ROWS` × `PANEL` sums, kept in registers along the shared axis."""

from dataclasses import dataclass
from typing import Any

from numba import types
from numba.core import cgutils

from mortice.plugin.simd import emit
from mortice.plugin.simd.emit import BFLOAT16, FLOATS, HALF_WORDS, I16, I32, I64, WORDS
from mortice.plugin.simd.host import LANES, PANEL, TILE_ROWS
from mortice.plugin.simd.pointers import intrinsic
from mortice.plugin.simd.vectors import VECTOR

_WHOLE_ROW = type(HALF_WORDS)(I16, PANEL)


@dataclass(frozen=True)
class _Tile:
    builder: Any
    element: Any  # of b
    in_pairs: bool  # two steps of the shared axis to an instruction
    packed: bool
    prefetches: bool
    c: Any
    c_stride: Any
    a: Any
    a_stride: Any
    b: Any
    b_stride: Any
    depth: Any
    accumulate: Any
    ahead: Any
    further: Any
    ahead_step: Any

    def at(self, base: Any, row: Any, stride: Any, column: Any) -> Any:
        return self.builder.gep(base, [self.builder.add(self.builder.mul(row, stride), column)])

    def emit(self, rows: int) -> None:
        builder = self.builder
        places = [self.at(self.c, I64(r), self.c_stride, I64(h * LANES)) for r in range(rows) for h in (0, 1)]
        sums = [cgutils.alloca_once(builder, FLOATS) for _ in places]
        for total in sums:
            builder.store(emit.constant(FLOATS, 0.0), total)
        with builder.if_then(self.accumulate):
            for total, place in zip(sums, places, strict=True):
                builder.store(emit.read(builder, place, FLOATS), total)

        per_step = 2 if self.in_pairs else 1
        with cgutils.for_range(builder, builder.udiv(self.depth, I64(per_step))) as loop:
            k = builder.mul(loop.index, I64(per_step))
            for stream in (self.ahead, self.further) if self.prefetches else ():
                # A packed panel is too large for L1.
                emit.prefetch(builder, self.at(stream, k, self.ahead_step, I64(0)), 2 if self.packed else 1)
            self.step(sums, k, alone=False)
        if self.in_pairs and not self.packed:
            with builder.if_then(builder.trunc(self.depth, cgutils.bool_t)):
                self.step(sums, builder.sub(self.depth, I64(1)), alone=True)

        for total, place in zip(sums, places, strict=True):
            emit.write(builder, place, builder.load(total))

    def step(self, sums: list[Any], k: Any, alone: bool) -> None:
        """Add the products of step `k` and, in pairs, of `k + 1`. A step that is `alone` pairs with zero."""
        builder, halves = self.builder, self.b_halves(k, alone)
        for row in range(len(sums) // 2):
            place = self.at(self.a, I64(row), self.a_stride, k)
            if alone:
                scalar = builder.zext(emit.read(builder, place, I16), I32)
            else:
                scalar = emit.read(builder, place, I32 if self.in_pairs else FLOATS.element)
            a = emit.splat(builder, scalar)
            for total, b in zip(sums[2 * row : 2 * row + 2], halves, strict=True):
                so_far = builder.load(total)
                added = (
                    emit.dot_pairs(builder, so_far, b, a)
                    if self.in_pairs
                    else emit.multiply_add(builder, a, b, so_far)
                )
                builder.store(added, total)

    def b_halves(self, k: Any, alone: bool) -> list[Any]:
        builder = self.builder

        def read(row: Any, column: int, kind: Any) -> Any:
            return emit.read(builder, self.at(self.b, row, self.b_stride, I64(column)), kind)

        if not self.in_pairs:
            kind = emit.stored_type(self.element)
            return [emit.widen(builder, read(k, column, kind), self.element) for column in (0, LANES)]
        if self.packed:
            return [read(k, column, WORDS) for column in (0, PANEL)]
        first = read(k, 0, _WHOLE_ROW)
        second = _WHOLE_ROW(None) if alone else read(builder.add(k, I64(1)), 0, _WHOLE_ROW)
        return _weave(builder, first, second)


def _weave(builder: Any, first: Any, second: Any) -> list[Any]:
    """Two rows of bfloat16 as pairs, `LANES` pairs to a vector."""
    count = first.type.count
    woven = [column + row * count for column in range(count) for row in (0, 1)]
    return [emit.shuffle(builder, first, second, woven[i : i + PANEL]) for i in range(0, 2 * count, PANEL)]


def _multiplier(packed: bool) -> Any:
    @intrinsic
    def multiply(
        _: Any, rows: Any, c: Any, c_stride: Any, a: Any, a_stride: Any, b: Any, b_stride: Any,
        depth: Any, accumulate: Any, ahead: Any, further: Any, ahead_step: Any,
    ) -> Any:  # fmt: skip
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            tile = _Tile(builder, b.dtype, a.dtype == BFLOAT16, packed, ahead != types.none, *arguments[1:])
            done = builder.append_basic_block("tile.done")
            switch = builder.switch(arguments[0], done)
            for count in range(1, TILE_ROWS + 1):
                block = builder.append_basic_block(f"tile.{count}")
                switch.add_case(I64(count), block)
                builder.position_at_end(block)
                tile.emit(count)
                builder.branch(done)
            builder.position_at_end(done)

        size = types.int64
        return types.void(size, c, size, a, size, b, size, size, types.boolean, ahead, further, size), lower

    return multiply


multiply = _multiplier(packed=False)
"""`multiply(rows, c, c_stride, a, a_stride, b, b_stride, depth, accumulate, ahead, further, ahead_step)`.

Sets or adds to float32 `c[rows, PANEL]` the product of `a[rows, depth]` and `b[depth, PANEL]`, where
`a` is of `operand_dtype`. Meanwhile it prefetches `depth * ahead_step` elements from each of `ahead` and
`further`, unless they are `None`. Short runs of memory arrive much faster two at a time.
"""
multiply_packed = _multiplier(packed=True)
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

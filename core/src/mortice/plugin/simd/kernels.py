"""Turns a Python function into a kernel whose work is shared among threads."""

import inspect
import struct
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec

import numba
import numpy as np
from numba import types

from mortice.plugin.simd import emit
from mortice.plugin.simd.compiling import cached, compiled
from mortice.plugin.simd.pointers import intrinsic
from mortice.plugin.simd.threads import CALL_HEADER, run

P = ParamSpec("P")
_worker: Any = None
_arguments: Any = None


class Rows(int):
    """A tensor's number of rows, as a launch's argument. A replay may put a smaller one in its place."""


class Launch(NamedTuple):
    call: bytes
    rows: list[int]
    """Which of its words are `Rows`."""


RECORDING: ContextVar[list[Launch | Callable[..., None]] | None] = ContextVar("recording", default=None)


def _entry(share: int, shares: int, address: int) -> None:
    _worker(share, shares, *_arguments(address))


def _reader(kinds: list[Any]) -> Any:
    """Make what loads arguments of these numba types from their 8-byte words."""

    @intrinsic
    def read(_: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            words, loaded = builder.inttoptr(values[0], emit.I64.as_pointer()), []
            for index, kind in enumerate(kinds):
                wide = types.float64 if isinstance(kind, types.Float) else types.int64
                word = emit.read(builder, builder.gep(words, [emit.I64(index)]), context.get_value_type(wide))
                loaded.append(context.cast(builder, word, wide, kind))
            return context.make_tuple(builder, signature.return_type, loaded)

        return types.BaseTuple.from_types(kinds)(types.int64), lower

    return read


def threaded(worker: Callable[Concatenate[int, int, P], None]) -> Callable[Concatenate[int, P], None]:
    """Compile `worker(thread, threads, ...)` into `launch(threads, ...)`, which runs it on each thread.

    Its arguments are numbers, and it is compiled once for each combination of their types.
    """
    dispatcher, file = compiled(worker), Path(inspect.getfile(worker))

    @cache
    def variant(*classes: type) -> tuple[Any, struct.Struct]:
        dtypes = [np.dtype(int if one is Rows else one) for one in classes]
        kinds = [numba.from_dtype(one) for one in dtypes]
        letters = "".join(one.char for one in dtypes).replace("?", "_")
        name = f"{file.stem}_{worker.__name__}_{letters}"
        compiler = partial(numba.cfunc, types.void(*[types.int64] * 3))
        entry = cached(compiler, _entry, name, file.parent, _worker=dispatcher, _arguments=_reader(kinds))
        return entry, struct.Struct(
            "qqq" + "".join("d" if isinstance(kind, types.Float) else "q" for kind in kinds)
        )

    def launch(threads: int, /, *arguments: Any, **_: Any) -> None:
        entry, layout = variant(*map(type, arguments))
        call = layout.pack(entry.address, threads, len(arguments), *arguments)
        if (calls := RECORDING.get()) is None:
            run(threads, bytearray(call))
        else:
            calls.append(Launch(call, [i for i, x in enumerate(arguments, CALL_HEADER) if type(x) is Rows]))

    return launch

"""A CPU's counterpart of a CUDA graph: launches recorded once, and repeated with no Python between."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mortice.plugin.simd import kernels
from mortice.plugin.simd.kernels import Launch
from mortice.plugin.simd.threads import run, thread_count

T = TypeVar("T")
Sizes = Mapping[int, int]
"""For each number of rows that was recorded, the number to use. One that is not listed stays."""
Replay = Callable[[Sizes], None]
_NO_ARITHMETIC = {"__get__", "__len__", "data_ptr", "size", "stride", "view", "as_strided"}
_ALIGNMENT = 64


def in_python(work: Callable[..., object], *tensors: Tensor) -> None:
    """Call `work` on contiguous tensors of rows, or have a recording call it at this point."""
    if (calls := kernels.RECORDING.get()) is None:
        work(*tensors)
    else:
        token = kernels.RECORDING.set(None)
        calls.append(partial(_on_rows, work, [*map(_alias, tensors)]))
        kernels.RECORDING.reset(token)


def _on_rows(work: Callable[..., object], tensors: list[Tensor], sizes: Sizes) -> None:
    work(*(tensor[: sizes.get(len(tensor))] for tensor in tensors))


def _alias(tensor: Tensor) -> Tensor:
    """Holding the tensor itself would keep its memory from being lent to the next."""
    memory = (ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


class _Program:
    """Neighbouring launches, which share one parallel region."""

    def __init__(self, launches: list[Launch]) -> None:
        self._bytes = bytearray()
        places: defaultdict[int, list[int]] = defaultdict(list)
        for call, rows in launches:
            for word in rows:
                places[memoryview(call).cast("q")[word]].append(len(self._bytes) // 8 + word)
            self._bytes += call
        self._places = {recorded: np.array(words) for recorded, words in places.items()}
        self._sizes: Sizes = {}

    def __call__(self, sizes: Sizes) -> None:
        if sizes != self._sizes:
            self._sizes = dict(sizes)
            for recorded, words in self._places.items():
                np.frombuffer(self._bytes, np.int64)[words] = sizes.get(recorded, recorded)
        run(thread_count(), self._bytes)


class Recorder(TorchFunctionMode):
    """Its recordings share their temporary memory, so what one gives is good until another is replayed."""

    def __init__(self) -> None:
        super().__init__()
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        self._lent: set[int] = set()
        self._given: list[Tensor] = []
        """Launches hold only addresses, and a tensor's owner may let go of it."""

    def record(self, work: Callable[[], T]) -> tuple[T, Replay]:
        """Collect `work`'s launches. Gives its result, which is yet to be computed, and what runs them."""
        calls: list[Any] = []
        token = kernels.RECORDING.set(calls)
        try:
            with self:
                result = work()
        finally:
            kernels.RECORDING.reset(token)
        parts: list[Replay] = []
        for is_python, group in groupby(calls, callable):
            neighbours = list(group)
            parts += neighbours if is_python else [_Program(neighbours)]

        def replay(sizes: Sizes, _memory: object = self) -> None:
            for part in parts:
                part(sizes)

        return result, replay

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name == "data_ptr" and args[0].untyped_storage().data_ptr() not in self._lent:
            self._given.append(args[0])
        if kernels.RECORDING.get() is None:  # inside `in_python`
            return function(*args, **kwargs)
        if name in _NO_ARITHMETIC or (name == "__getitem__" and isinstance(args[1], slice)):
            return function(*args, **kwargs)
        if name == "empty":
            return self._empty(args, kwargs.get("dtype", torch.float32))
        if name == "new_empty":
            return self._empty(args[1:], kwargs.get("dtype", args[0].dtype))
        raise RuntimeError(f"torch's {name} cannot be recorded")

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory that stays in place after the tensor is gone, and is then lent to the next."""
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size.bit_length()]
        block = free.pop() if free else np.empty(2 ** size.bit_length() + _ALIGNMENT, np.uint8)
        lent = block[-block.ctypes.data % _ALIGNMENT :][:size]
        self._lent.add(lent.ctypes.data)
        weakref.finalize(lent, free.append, block)
        return torch.from_numpy(lent).view(dtype).view(shape)

"""A CPU's counterpart of a CUDA graph: launches recorded once, and repeated with no Python between."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mortice.plugin.simd import kernels
from mortice.plugin.simd.threads import run, thread_count

T = TypeVar("T")
_NO_ARITHMETIC = {"__get__", "__len__", "data_ptr", "size", "stride", "view", "as_strided"}
_ALIGNMENT = 64


def in_python(work: Callable[..., object], *tensors: Tensor) -> None:
    """Call `work` on contiguous tensors, or have a recording call it at this point."""
    if (calls := kernels.RECORDING.get()) is None:
        work(*tensors)
    else:
        token = kernels.RECORDING.set(None)
        calls.append(partial(work, *map(_alias, tensors)))
        kernels.RECORDING.reset(token)


def _alias(tensor: Tensor) -> Tensor:
    """Holding the tensor itself would keep its memory from being lent to the next."""
    memory = (ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


class Recorder(TorchFunctionMode):
    """Its recordings share their temporary memory, so what one gives is good until another is replayed."""

    def __init__(self) -> None:
        super().__init__()
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Collect `work`'s launches and run them. Gives its result, and what repeats them."""
        calls: list[Any] = []
        token = kernels.RECORDING.set(calls)
        try:
            with self:
                result = work()
        finally:
            kernels.RECORDING.reset(token)
        parts: list[Callable[[], object]] = []
        for is_python, group in groupby(calls, callable):
            neighbours = list(group)
            parts += neighbours if is_python else [partial(run, thread_count(), b"".join(neighbours))]

        def replay(_memory: object = self._free) -> None:
            for part in parts:
                part()

        replay()
        return result, replay

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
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
        weakref.finalize(lent, free.append, block)
        return torch.from_numpy(lent).view(dtype).view(shape)

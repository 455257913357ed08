"""A CPU's counterpart of a CUDA graph: launches recorded once, and repeated with no Python between."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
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


class Recorder(TorchFunctionMode):
    """Its recordings share their temporary memory, so what one gives is good until another is replayed."""

    def __init__(self) -> None:
        super().__init__()
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Run `work`, and give its result and what repeats its launches."""
        calls: list[bytes] = []
        token = kernels.RECORDING.set(calls)
        try:
            with self:
                result = work()
        finally:
            kernels.RECORDING.reset(token)
        program, threads = b"".join(calls), thread_count()

        def replay(_memory: object = self._free) -> None:
            run(threads, program)

        return result, replay

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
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

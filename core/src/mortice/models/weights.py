"""Sources of weights: a checkpoint's safetensors or `.bin` files, or random numbers."""

import ctypes
import math
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from mortice.errors import MorticeError, one_line
from mortice.plugin import WeightNames

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: 0)
"""glibc alone has it. Without it, freed temporaries stay resident between the weights: a third more."""
TRIM_BYTES = 2**24


class _Heap:
    """Gives memory back only now and then, since the next temporaries have to fault it in again."""

    def __init__(self) -> None:
        self._read = TRIM_BYTES

    def before_reading(self, size: int) -> None:
        if self._read + size > TRIM_BYTES:
            self._read = 0
            _malloc_trim(0)
        self._read += size


def missing_weight(name: str) -> MorticeError:
    return MorticeError(f"The checkpoint lacks the weight {name}.")


def extra_weight(name: str) -> MorticeError:
    return MorticeError(f"The checkpoint has the weight {name}, for which its config has no place.")


def misshapen_weight(name: str, stored: Sequence[int], wanted: Sequence[int]) -> MorticeError:
    return MorticeError(f"The weight {name} is {list(stored)}, but the config implies {list(wanted)}.")


def wrong_dtype(name: str, tensor: Tensor) -> MorticeError:
    return MorticeError(f"The weight {name} is stored as {tensor.dtype}, which this version cannot load.")


class _Safetensors:
    def names(self, file: str) -> list[str]:
        with safe_open(file, "pt") as tensors:
            return list(tensors.keys())

    def tensor(self, file: str, name: str) -> Tensor:
        # Opened for each tensor, so that the file's pages leave this process once they are copied.
        with safe_open(file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor


class _Pickles:
    """`.bin` files. Opening one is slow, so it stays open until a little of it has been read."""

    def __init__(self) -> None:
        self._file, self._allowance = "", 0.0
        self._tensors: dict[str, Tensor] = {}

    def _open(self, file: str) -> dict[str, Tensor]:
        if file != self._file or self._allowance < 0:
            self._tensors = {}
            mapped = zipfile.is_zipfile(file)  # torch cannot map the format that it wrote before 1.6
            try:
                loaded = torch.load(file, "cpu", weights_only=True, mmap=mapped)
            except pickle.UnpicklingError:
                raise MorticeError(
                    f"{Path(file).name} is damaged or holds more than tensors, and is not loaded."
                ) from None
            if not isinstance(loaded, dict) or not all(isinstance(one, Tensor) for one in loaded.values()):
                raise MorticeError(f"{Path(file).name} is not a table of named tensors.")
            self._file, self._tensors = file, loaded
            self._allowance = Path(file).stat().st_size / 16 if mapped else math.inf
        return self._tensors

    def names(self, file: str) -> list[str]:
        return list(self._open(file))

    def tensor(self, file: str, name: str) -> Tensor:
        tensor = self._open(file)[name].detach()
        self._allowance -= tensor.nbytes
        return tensor


class StoredWeights:
    def __init__(self, files: Sequence[str], names: WeightNames, on_read: Callable[[int], object]) -> None:
        """`on_read` is told each tensor's size in bytes."""
        self.folder: Path | None = Path(files[0]).parent
        self._prefix, self._on_read, self._heap = names.optional_prefix, on_read, _Heap()
        self._format = _Safetensors() if files[0].endswith(".safetensors") else _Pickles()
        self._places: dict[str, tuple[str, str]] = {}
        """Each tensor's file, and its name there."""
        for file in files:
            try:
                self._places |= {names.renamed(name): (file, name) for name in self._format.names(file)}
            except MorticeError:
                raise
            except Exception as error:
                reason = one_line(error).split(". ")[0]
                raise MorticeError(f"{Path(file).name} is damaged or incomplete ({reason}).") from None
        self._unread = {name for name in self._places if not any(fnmatch(name, one) for one in names.unused)}

    def _stored_name(self, name: str) -> str:
        return name if name in self._places else name.removeprefix(self._prefix)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def raw(self, name: str) -> Tensor:
        """A tensor as it is stored. It is mapped, so only the parts that are used are read."""
        if name not in self:
            raise missing_weight(name)
        name = self._stored_name(name)
        tensor = self._format.tensor(*self._places[name])
        self._heap.before_reading(tensor.nbytes)
        self._unread.discard(name)
        self._on_read(tensor.nbytes)
        return tensor

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self.raw(name)
        if tensor.shape != shape:
            raise misshapen_weight(name, tensor.shape, shape)
        if tensor.dtype not in _FLOATS:
            raise wrong_dtype(name, tensor)
        return tensor

    def check_all_read(self) -> None:
        if self._unread:
            raise extra_weight(self._places[min(self._unread)][1])


class RandomWeights:
    folder: Path | None = None

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self._dtype, self._device, self._heap = dtype, device, _Heap()

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        self._heap.before_reading(math.prod(shape) * self._dtype.itemsize)
        # Seeded by name, so that a restarted engine has the same model.
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        low, high = (0.5, 1.5) if len(shape) == 1 and name.endswith("weight") else (-0.03, 0.03)
        return torch.empty(shape, dtype=self._dtype, device=self._device).uniform_(
            low, high, generator=generator
        )

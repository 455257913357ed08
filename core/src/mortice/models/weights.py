"""Sources of weights: a checkpoint's safetensors files, or random numbers."""

import zlib
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mortice.errors import MorticeError
from mortice.plugin import WeightNames

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class StoredWeights:
    def __init__(self, files: Sequence[str], names: WeightNames, on_read: Callable[[int], object]) -> None:
        """`on_read` is told each tensor's size in bytes."""
        self.folder: Path | None = Path(files[0]).parent
        self._prefix, self._on_read = names.optional_prefix, on_read
        self._files: dict[str, str] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except (SafetensorError, OSError) as error:
                raise MorticeError(f"{Path(file).name} is damaged or incomplete ({error}).") from None
        self._unread = {name for name in self._files if not any(fnmatch(name, one) for one in names.unused)}

    def _stored_name(self, name: str) -> str:
        return name if name in self._files else name.removeprefix(self._prefix)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._files

    def raw(self, name: str) -> Tensor:
        """A tensor as it is stored. It is mapped, so only the parts that are used are read."""
        if name not in self:
            raise MorticeError(f"The checkpoint lacks the weight {name}.")
        name = self._stored_name(name)
        # Opened for each tensor, so that the file's pages leave this process once they are copied.
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        self._unread.discard(name)
        self._on_read(tensor.nbytes)
        return tensor

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self.raw(name)
        if tensor.shape != shape:
            raise MorticeError(
                f"The weight {name} is {list(tensor.shape)}, but the config implies {list(shape)}."
            )
        if tensor.dtype not in _FLOATS:
            raise MorticeError(
                f"The weight {name} is stored as {tensor.dtype}, which this version cannot load."
            )
        return tensor

    def check_all_read(self) -> None:
        if self._unread:
            raise MorticeError(
                f"The checkpoint has the weight {min(self._unread)}, for which its config has no place."
            )


class RandomWeights:
    folder: Path | None = None

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self._dtype, self._device = dtype, device

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        # Seeded by name, so that a restarted engine has the same model.
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        low, high = (0.5, 1.5) if len(shape) == 1 and name.endswith("weight") else (-0.03, 0.03)
        return torch.empty(shape, dtype=self._dtype, device=self._device).uniform_(
            low, high, generator=generator
        )

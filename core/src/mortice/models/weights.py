"""Sources of weights: a checkpoint's safetensors files, or random numbers."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mortice.errors import MorticeError

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class SafetensorsWeights:
    def __init__(self, files: Sequence[str], optional_prefix: str, on_read: Callable[[int], object]) -> None:
        """`on_read` is told each tensor's size in bytes."""
        self._prefix, self._on_read = optional_prefix, on_read
        self._files: dict[str, str] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except (SafetensorError, OSError) as error:
                raise MorticeError(f"{Path(file).name} is damaged or incomplete ({error}).") from None
        # Older checkpoints store the rotary frequencies, which follow from the config.
        self._unread = {name for name in self._files if not name.endswith("rotary_emb.inv_freq")}

    def _stored_name(self, name: str) -> str:
        return name if name in self._files else name.removeprefix(self._prefix)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise MorticeError(f"The checkpoint lacks the weight {name}.")
        name = self._stored_name(name)
        # Opened for each tensor, so that the file's pages leave this process once they are copied.
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise MorticeError(
                f"The weight {name} is {list(tensor.shape)}, but the config implies {list(shape)}."
            )
        if tensor.dtype not in _FLOATS:
            raise MorticeError(
                f"The weight {name} is stored as {tensor.dtype}, which this version cannot load."
            )
        self._unread.discard(name)
        self._on_read(tensor.nbytes)
        return tensor

    def check_all_read(self) -> None:
        if self._unread:
            raise MorticeError(
                f"The checkpoint has the weight {min(self._unread)}, for which its config has no place."
            )


class RandomWeights:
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

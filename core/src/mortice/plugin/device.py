"""A device as plain data, so that a plan can be made for one that is not here."""

from dataclasses import dataclass
from typing import Literal

DeviceType = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Device:
    type: DeviceType
    name: str
    memory: int
    """Bytes that are free to use."""
    compute_capability: int = 0
    """75 for sm75; 0 on a CPU."""
    index: int = 0
    present: bool = True
    """False for a card that the user only named."""

    @property
    def torch_name(self) -> str:
        return "cpu" if self.type == "cpu" else f"cuda:{self.index}"

    def __str__(self) -> str:
        architecture = f"sm{self.compute_capability}, " if self.compute_capability else ""
        return f"{self.name} ({architecture}{self.memory / 2**30:.1f} GiB free)"

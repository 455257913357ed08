"""The arithmetic of a step, other than attention: a torch reference, and tuned ops for each device."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from mortice.plugin import DType

if TYPE_CHECKING:
    from mortice.ops.reference import TorchOps

IMPLEMENTATIONS = {
    "torch": "mortice.ops.reference:TorchOps",
    "cpu": "mortice.ops.cpu:CpuOps",
    "gpu": "mortice.ops.gpu:GpuOps",
}


def create_ops(name: str, dtype: DType, device: str) -> TorchOps:
    from mortice.plugin.memory import torch_dtype

    ops: TorchOps = resolve_name(IMPLEMENTATIONS[name])(torch_dtype(dtype), device)
    return ops

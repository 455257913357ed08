"""transformers' own modules, built without weights and then filled one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from mortice.plugin import Weights


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules made in here have their parameters on the meta device, and their buffers as usual."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def fill(module: nn.Module, weights: Weights, device: str, stored_name: Callable[[str], str] = str) -> None:
    """Give a module that was made `without_weights` its parameters, and move it to the device."""
    for name, empty in list(module.named_parameters()):
        stored = weights.read(stored_name(name), *empty.shape).to(device, empty.dtype, copy=True)
        torch.utils.swap_tensors(empty, nn.Parameter(stored, requires_grad=False))  # tied ones stay tied
    module.to(device).eval()


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

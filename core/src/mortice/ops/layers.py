"""The weights that ops take."""

from dataclasses import dataclass

from torch import Tensor

from mortice.ops.quantized import Packing
from mortice.plugin import Activation


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS norm, or layer norm if it has a bias. Tensors are float32."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Linear:
    """A matrix product and what follows it. Made by `pack`, and read only by the ops that packed it."""

    weight: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    activation: Activation | None = None
    gated: bool = False
    """The weight has twice `outputs` rows, and the result is `activation(gate) * up`."""
    packing: Packing | None = None
    """Set if the weight is quantised."""

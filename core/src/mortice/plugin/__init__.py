"""All that a plugin may import. Importing this loads neither torch nor NumPy.

The submodules `reference`, `trial`, `memory` and `simd` are public too, and do load them.
"""

from mortice.errors import MorticeError
from mortice.plugin.attention import (
    CONTRACT_VERSION,
    DTYPE_BYTES,
    AttentionBatch,
    AttentionKernel,
    AttentionLayer,
    AttentionSpec,
    DType,
    Feature,
    KernelLimits,
    KVDType,
)
from mortice.plugin.capabilities import ANY, AttentionBackend, Capabilities, Library, Support, Tool, at_least
from mortice.plugin.device import Device, DeviceType
from mortice.plugin.family import (
    Activation,
    ImageEncoder,
    ImageProcessor,
    Model,
    ModelDescription,
    ModelFamily,
    PagedAttention,
    Rope,
    WeightNames,
    Weights,
)
from mortice.plugin.hooks import hookimpl
from mortice.plugin.scheduling import ScheduledRequest, SchedulerPolicy

__all__ = [
    "ANY",
    "CONTRACT_VERSION",
    "DTYPE_BYTES",
    "Activation",
    "AttentionBackend",
    "AttentionBatch",
    "AttentionKernel",
    "AttentionLayer",
    "AttentionSpec",
    "Capabilities",
    "DType",
    "Device",
    "DeviceType",
    "Feature",
    "ImageEncoder",
    "ImageProcessor",
    "KVDType",
    "KernelLimits",
    "Library",
    "Model",
    "ModelDescription",
    "ModelFamily",
    "MorticeError",
    "PagedAttention",
    "Rope",
    "ScheduledRequest",
    "SchedulerPolicy",
    "Support",
    "Tool",
    "WeightNames",
    "Weights",
    "at_least",
    "hookimpl",
]

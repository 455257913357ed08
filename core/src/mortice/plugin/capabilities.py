"""What a backend declares, and the one function that holds a spec against it."""

import shutil
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from importlib import metadata

from packaging.specifiers import SpecifierSet

from mortice.errors import MorticeError
from mortice.plugin.attention import AttentionKernel, AttentionSpec, DType, Feature, KernelLimits
from mortice.plugin.device import Device, DeviceType

StrideOrder = tuple[int, int, int, int]
"""The cache's axes (0 pages, 1 slots, 2 KV heads, 3 head dim), from the outermost in memory."""

UNBOUNDED = 2**31
ANY = range(1, UNBOUNDED)


def at_least(smallest: int, step: int = 1) -> range:
    return range(smallest, UNBOUNDED, step)


def describe_values(values: Collection[int], prefix: str = "") -> str:
    if not isinstance(values, range):
        return ", ".join(f"{prefix}{value}" for value in sorted(values))
    if values == ANY:
        return "any"
    end = "and up" if values.stop == UNBOUNDED else f"to {prefix}{values[-1]}"
    return f"{prefix}{values.start} {end}" + (f" in steps of {values.step}" if values.step > 1 else "")


@dataclass(frozen=True, kw_only=True)
class Support:
    """One combination that works: any choice of these values, with any subset of these features."""

    device_type: DeviceType
    compute_capabilities: Collection[int] = ANY
    """Ignored on a CPU."""
    dtypes: Collection[DType]
    head_dims: Collection[int]
    group_sizes: Collection[int]
    page_sizes: Collection[int]
    features: Collection[Feature] = ()

    def covers(self, device: Device) -> bool:
        return device.type == self.device_type and (
            device.type == "cpu" or device.compute_capability in self.compute_capabilities
        )

    def describe_devices(self) -> str:
        if self.device_type == "cpu" or self.compute_capabilities == ANY:
            return self.device_type
        return f"cuda {describe_values(self.compute_capabilities, 'sm')}"


@dataclass(frozen=True)
class Library:
    """A Python distribution that the kernel imports."""

    name: str
    versions: str = ""
    """A version specifier, such as ">=3.6,<4"."""

    def __str__(self) -> str:
        return self.name + self.versions

    def lack(self) -> str | None:
        try:
            installed = metadata.version(self.name)
        except metadata.PackageNotFoundError:
            return f"needs {self}, which is not installed"
        if SpecifierSet(self.versions).contains(installed, prereleases=True):
            return None
        return f"needs {self}, but {installed} is installed"


@dataclass(frozen=True)
class Tool:
    """A program that the kernel runs, such as a compiler."""

    name: str
    also_in: tuple[str, ...] = ()
    """Folders besides PATH in which the kernel's library looks for it."""

    def __str__(self) -> str:
        return self.name

    def lack(self) -> str | None:
        found = any(shutil.which(self.name, path=folder) for folder in (None, *self.also_in))
        return None if found else f"needs the program {self.name}, which is not on PATH"


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """Plain data, importable without the kernel's library. What is not declared is unsupported."""

    supports: tuple[Support, ...]
    requires: tuple[Library | Tool, ...] = ()
    cuda_graphs: bool = False
    cpu_graphs: bool = False
    """`run` only launches `mortice.plugin.simd` kernels, and those read the step's sizes from memory."""
    workspace_bytes: int = 0
    """Device memory that one kernel takes for itself, at most."""
    needs_finite_cache: bool = False
    """The kernel multiplies masked slots by zero, so they may hold anything but NaN and infinity."""
    key_order: StrideOrder = (0, 1, 2, 3)
    value_order: StrideOrder = (0, 1, 2, 3)

    def has_graphs_on(self, device: Device) -> bool:
        return self.cpu_graphs if device.type == "cpu" else self.cuda_graphs

    def lacks(self) -> list[str]:
        """What this machine is missing of `requires`."""
        return [lack for needed in self.requires if (lack := needed.lack())]

    def refusals(self, spec: AttentionSpec, device: Device) -> list[str]:
        """Every reason why the nearest declared combination does not cover `spec`; none if one does."""
        on_device = [support for support in self.supports if support.covers(device)]
        nearest = min(
            (_gaps(one, spec, on_device) for one in on_device or self.supports), key=len, default=[]
        )
        if on_device:
            return nearest
        needed = "cpu" if device.type == "cpu" else f"cuda sm{device.compute_capability}"
        kinds = (
            s.describe_devices() if s.device_type == device.type else s.device_type for s in self.supports
        )
        offered = ", ".join(dict.fromkeys(kinds))
        return [f"device {needed} (offers {offered or 'none'})", *nearest]


def _gaps(support: Support, spec: AttentionSpec, siblings: Iterable[Support]) -> list[str]:
    gaps = []
    if spec.dtype not in support.dtypes:
        gaps.append(f"dtype {spec.dtype} (offers {', '.join(support.dtypes)})")
    for label, needed, offered in (
        ("head dim", spec.head_dim, support.head_dims),
        ("GQA group", spec.group_size, support.group_sizes),
        ("page size", spec.page_size, support.page_sizes),
    ):
        if needed not in offered:
            gaps.append(f"{label} {needed} (offers {describe_values(offered)})")
    for feature in sorted(spec.features.difference(support.features)):
        elsewhere = any(feature in sibling.features for sibling in siblings)
        gaps.append(f"{feature} ({'offered only in another combination' if elsewhere else 'not offered'})")
    return gaps


@dataclass(frozen=True, kw_only=True)
class AttentionBackend:
    name: str
    contract_version: int
    """The version that the plugin was written for, as a literal."""
    capabilities: Capabilities
    priority: Callable[[Device], int | None]
    """`auto` tries the highest first, and never one whose priority is `None`."""
    factory: Callable[[AttentionSpec, KernelLimits], AttentionKernel]
    """Imports the kernel's library. Slow compiling belongs here, where it is not taken for a hang."""

    def create(self, spec: AttentionSpec, limits: KernelLimits) -> AttentionKernel:
        """A kernel for `spec`. The factory is never asked for what was not declared."""
        if reasons := self.capabilities.refusals(spec, limits.device):
            raise MorticeError(f"{self.name} does not support {'; '.join(reasons)}")
        return self.factory(spec, limits)

"""Chooses an attention plugin for each kind of layer, and keeps every reason against the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mortice.planning.devices import weakest
from mortice.plugin import AttentionBackend, AttentionSpec, Capabilities, Device
from mortice.registry import Catalogue

PAGE_SIZES = {"cpu": (32, 16, 64, 128, 256, 8, 4, 2, 1), "cuda": (16, 32, 64, 128, 256, 8, 4, 2, 1)}
"""In order of preference."""


@dataclass(frozen=True)
class AttentionChoice:
    spec: AttentionSpec
    plugin: str | None
    fallbacks: list[str]
    """Those that would be tried next, in order."""
    rejected: dict[str, list[str]]
    needs: dict[str, list[str]]
    """For a device that is not here, what must be installed beside it."""


def _refusals(capabilities: Capabilities, spec: AttentionSpec, device: Device) -> list[str]:
    """The page size is ours to choose, so it is a reason only where there is no other."""
    at_any_size = (
        capabilities.refusals(replace(spec, page_size=size), device) for size in PAGE_SIZES[device.type]
    )
    return min(at_any_size, key=len) or capabilities.refusals(spec, device)


def choose_attention(
    specs: Sequence[AttentionSpec],
    devices: Sequence[Device],
    backends: Catalogue[AttentionBackend],
    preference: Sequence[str],
    failures: Mapping[str, str],
) -> list[AttentionChoice]:
    """A choice for each spec, at the one page size that lets the most preferred plugins serve.

    A plugin must suit every device. `failures` holds what plugins did wrong when they were run.
    """
    device, kinds = weakest(devices), {one.compute_capability: one for one in devices}.values()
    priorities = {name: backend.priority(device) for name, backend in backends.items()}
    ranked = sorted(backends, key=lambda name: -(priorities[name] or 0))
    automatic = [name for name in ranked if priorities[name] is not None]
    named = (automatic if name == "auto" else [backends.choose(name).name] for name in preference)
    order = list(dict.fromkeys(name for names in named for name in names))
    lacks = {name: backend.capabilities.lacks() for name, backend in backends.items()}

    def choose(spec: AttentionSpec) -> AttentionChoice:
        rejected = {}
        for name in ranked:
            declared = backends[name].capabilities
            reasons = list(dict.fromkeys(why for one in kinds for why in _refusals(declared, spec, one)))
            reasons += lacks[name] if device.present else []
            reasons += [failures[name]] if name in failures else []
            if not reasons and name not in order:
                reasons = [
                    "serves only when named" if "auto" in preference else "not named by --attention-plugin"
                ]
            if reasons:
                rejected[name] = reasons
        usable = [name for name in order if name not in rejected]
        needs = {name: lacks[name] for name in usable if lacks[name]}
        return AttentionChoice(spec, usable[0] if usable else None, usable[1:], rejected, needs)

    def badness(choices: list[AttentionChoice]) -> tuple[int, int, int]:
        unserved = [choice for choice in choices if choice.plugin is None]
        reasons = sum(len(choice.rejected[name]) for choice in unserved for name in order)
        return len(unserved), sum(order.index(choice.plugin) for choice in choices if choice.plugin), reasons

    by_page_size = (
        [choose(replace(spec, page_size=size)) for spec in specs] for size in PAGE_SIZES[device.type]
    )
    return min(by_page_size, key=badness)

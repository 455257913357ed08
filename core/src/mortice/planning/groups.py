"""Cache groups: layers that share a page table, and give back the same pages behind their window.

All groups draw on one pool, so a page must be the same size in each. It holds `depth` layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_GROUPS = 8
"""Each has a page table to upload and a kernel to plan in every step."""


@dataclass(frozen=True)
class CacheGroup:
    window: int | None
    """`None` if it keeps every page."""
    layers: tuple[int, ...]
    shares_prefixes: bool = False
    """Its kernel can read a prefix once for all the requests that have it."""


def cache_groups(windows: Sequence[int | None]) -> list[CacheGroup]:
    """Groups of the depth that wastes least, those with no window first. `windows` has each layer's."""
    kinds = {
        kind: tuple(layer for layer, window in enumerate(windows) if window == kind)
        for kind in sorted(set(windows), key=lambda window: window or 0)
    }

    def cut(depth: int) -> list[CacheGroup]:
        return [
            CacheGroup(window, layers[start : start + depth])
            for window, layers in kinds.items()
            for start in range(0, len(layers), depth)
        ]

    cuts = (cut(depth) for depth in range(len(windows), 0, -1))
    allowed = (groups for groups in cuts if len(groups) <= max(MAX_GROUPS, len(kinds)))
    return min(allowed, key=lambda groups: len(groups) * depth_of(groups))


def depth_of(groups: Sequence[CacheGroup]) -> int:
    return max(len(group.layers) for group in groups)


def pages_held(length: int, window: int | None, page_size: int, chunk: int) -> int:
    """The most pages of one group that a sequence holds while it computes `chunk` tokens a step."""
    whole = -(-length // page_size)
    return whole if window is None else min(whole, -(-(window + chunk - 2) // page_size) + 1)

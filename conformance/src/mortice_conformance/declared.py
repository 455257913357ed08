"""Fits cases to a plugin's declaration, and adds some for the claims that no common case tests."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from mortice.plugin import Capabilities, Device, DType, Feature, Support
from mortice_conformance.case import GPU_TWISTS, NEED_POSITIONS, Case, Scenario, Twist, geometry
from mortice_conformance.catalogue import DECODE, MIXED, common_cases, slug

# Where an open range is cut off: at the largest values in use, DeepSeek's head dim and Falcon-7B's
# group. Below a head dim of 16 an output can be too short for its relative error to mean much.
HEAD_DIMS = range(16, 577)
GROUP_SIZES = range(1, 72)
PAGE_SIZES = range(1, 257)


def nearest(values: Collection[int], wanted: int) -> int:
    """The smallest of `values` from `wanted` up, or else the largest."""
    ordered = values if isinstance(values, range) else sorted(values)
    return next((value for value in ordered if value >= wanted), ordered[-1])


def some_device(support: Support) -> Device:
    """A device that `support` covers, whether or not it is here."""
    capability = nearest(support.compute_capabilities, 1) if support.device_type == "cuda" else 0
    return Device(support.device_type, support.describe_devices(), 0, capability, present=False)


def fit(case: Case, capabilities: Capabilities, device: Device) -> tuple[Case, list[str]]:
    """The case at a page size that suits the plugin, and why the plugin refuses it, if it does."""
    offered = [nearest(support.page_sizes, 16) for support in capabilities.supports if support.page_sizes]
    sizes = [case.page_size] if case.page_size else sorted(set(offered)) or [16]
    candidates = [replace(case, page_size=size) for size in sizes]
    fitted, reasons = min(
        ((one, capabilities.refusals(one.spec, device)) for one in candidates), key=lambda pair: len(pair[1])
    )
    if case.twist is Twist.GRAPHS and not capabilities.has_graphs_on(device):
        reasons.append("graphs (not offered)")
    if case.twist in GPU_TWISTS and device.type != "cuda":
        reasons.append("a case for GPUs only")
    return fitted, reasons


def cases_for(capabilities: Capabilities) -> list[Case]:
    """The common cases, and then those of this declaration's own edges."""
    edges = {case.name: case for support in capabilities.supports for case in _edge_cases(support)}
    return [*common_cases(), *edges.values()]


def _edges(values: Collection[int], bounds: range) -> list[int]:
    """All of a list; of a range, its ends, its second value, and its first that is no power of two."""
    if not isinstance(values, range):
        return sorted(values)
    inside = [value for value in bounds if value in values] or list(values[:1])
    uneven = [value for value in inside if value.bit_count() > 1]
    return sorted({*inside[:2], *uneven[:1], *inside[-1:]})


def _edge_cases(support: Support) -> Iterator[Case]:
    if not (support.head_dims and support.group_sizes and support.page_sizes):
        return
    alone, device = Capabilities(supports=(support,)), some_device(support)
    fits = (fit(case, alone, device) for case in common_cases())
    tested = [case.spec for case, reasons in fits if not reasons]
    usual = nearest(support.head_dims, 64), nearest(support.group_sizes, 2), nearest(support.page_sizes, 16)
    declared = frozenset(support.features)
    fullest = [declared - {Feature.NON_CAUSAL}, declared - NEED_POSITIONS]

    for dtype in support.dtypes:
        specs = [spec for spec in tested if spec.dtype == dtype]
        head_dim, group, page_size = usual
        for edge in _edges(support.head_dims, HEAD_DIMS):
            if all(spec.head_dim != edge for spec in specs):
                yield _edge_case(dtype, edge, group, page_size)
        for edge in _edges(support.group_sizes, GROUP_SIZES):
            if all(spec.group_size != edge for spec in specs):
                yield _edge_case(dtype, head_dim, edge, page_size)
        for edge in _edges(support.page_sizes, PAGE_SIZES):
            if all(spec.page_size != edge for spec in specs):
                yield _edge_case(dtype, head_dim, group, edge)
        for features in (*(frozenset({feature}) for feature in sorted(declared)), *fullest):
            if all(spec.features != features for spec in specs):
                yield _edge_case(dtype, head_dim, group, page_size, *sorted(features))


def _edge_case(dtype: DType, head_dim: int, group: int, page_size: int, *features: Feature) -> Case:
    title = f"declared/dim-{head_dim}-group-{group}-page-{page_size}-{slug(*features)}"
    steps = (*MIXED, (2, page_size + 1)), (*DECODE, (1, 2 * page_size + 1))
    spec = geometry(*features, head_dim=head_dim, group=group)
    return Case(title, Scenario(title, spec, steps, has_golden=False), dtype, page_size)

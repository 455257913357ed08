"""Decides, from a plugin's declaration alone, which cases it must run."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from mortice.errors import MorticeError, one_line
from mortice.planning.devices import local_device
from mortice.plugin import AttentionBackend, AttentionKernel, AttentionSpec, Device, KernelLimits
from mortice_conformance.case import Case
from mortice_conformance.declared import cases_for, fit, some_device
from mortice_conformance.results import Result, Status, Subject


def device_for(backend: AttentionBackend, name: str) -> Device:
    """`auto` is the GPU, unless there is none or the plugin covers only the CPU."""
    device = local_device(name)
    choices = [device, local_device("cpu")] if name == "auto" else [device]
    supports = backend.capabilities.supports
    return next((one for one in choices if any(support.covers(one) for support in supports)), device)


def choose_cases(backend: AttentionBackend, patterns: Sequence[str] = ()) -> list[Case]:
    cases = cases_for(backend.capabilities)
    return [case for case in cases if not patterns or any(matches(case, pattern) for pattern in patterns)]


def matches(case: Case, pattern: str) -> bool:
    """A glob for the whole name, or for its leading parts: `window` takes all of `window/…`."""
    return fnmatchcase(case.name, pattern) or fnmatchcase(case.name, pattern.rstrip("/") + "/*")


def triage(subject: Subject, case: Case, lacks: Sequence[str]) -> Case | Result:
    """The case as the plugin must run it, or else its result. `lacks` is `Capabilities.lacks()`."""
    capabilities = subject.backend.capabilities
    fitted, reasons = fit(case, capabilities, subject.device)
    if not reasons:
        return Result(case, Status.NOT_RUN, "; ".join(lacks)) if lacks else fitted
    if capabilities.refusals(fitted.spec, subject.device) and (wrong := _not_refused(subject, fitted.spec)):
        return Result(case, Status.FAILED, f"{'; '.join(reasons)} must be refused, but {wrong}")
    elsewhere = {
        support.describe_devices(): fit(case, capabilities, some_device(support))[1]
        for support in capabilities.supports
    }
    if devices := [device for device, against in elsewhere.items() if not against]:
        return Result(case, Status.NOT_RUN, f"needs the device {' or '.join(devices)}")
    fewest = min([*elsewhere.values(), reasons], key=len)
    return Result(case, Status.UNSUPPORTED, "; ".join(fewest))


def _not_refused(subject: Subject, spec: AttentionSpec) -> str | None:
    def tripwire(spec: AttentionSpec, limits: KernelLimits) -> AttentionKernel:
        raise AssertionError("the factory was called")

    limits = KernelLimits(device=subject.device, max_sequences=1, max_tokens=1, max_pages=1)
    try:
        replace(subject.backend, factory=tripwire).create(spec, limits)
    except MorticeError:
        return None
    except Exception as error:
        return f"create raised {one_line(error)}"
    return "create returned a kernel"

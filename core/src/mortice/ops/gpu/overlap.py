# mypy: allow-untyped-decorators
"""Programmatic dependent launch: from sm90 on, a kernel starts while those before it still run.

It fetches its weights meanwhile, so the memory bus stays busy across the kernel boundaries of a step.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Before this, a kernel must write nothing, and read nothing that a step writes."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()

"""Conformance in Triton's interpreter, which runs the kernel's own source on the CPU."""

from importlib.metadata import version

import pytest
from packaging.version import Version

from mortice_conformance.testing import conformance_tests

pytestmark = pytest.mark.skipif(
    Version(version("triton")) < Version("3.8") and Version(version("numpy")) >= Version("2.4"),
    reason="this Triton's interpreter needs an older NumPy",
)


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    """Only the suite's worker process imports Triton under this."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")


with pytest.MonkeyPatch.context() as patch:
    patch.setenv("TRITON_INTERPRET", "1")
    # The interpreter multiplies in float32 whatever the dtype, so the others get a sample.
    test_conformance = conformance_tests("triton", "*/float32", "model", "precision", device="cpu")

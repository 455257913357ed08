import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ops_checks
from mortice.ops import create_ops
from mortice.ops.check import first_fault
from mortice.ops.reference import TorchOps
from mortice.plugin.trial import TOLERANCE, relative_error

TESTS = Path(__file__).parent
DTYPES = ["float32", "bfloat16", "float16"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="not run: needs a GPU")


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", DTYPES)
def test_cpu_ops(dtype):
    ops_checks.check_geometries("cpu", dtype)


def test_kernels_of_one_name_in_two_files_do_not_share_their_cached_code(tmp_path):
    for value in 1, 2:
        (tmp_path / f"kernel{value}.py").write_text(
            "from mortice.plugin.simd import I64, pointer, threaded\n"
            f"@threaded\ndef write(thread, threads, out):\n    pointer(out, I64)[0] = {value}\n"
        )
    calls = "kernel1.write(1, x.data_ptr()); kernel2.write(1, x.data_ptr() + 8)"
    program = (
        f"import torch, kernel1, kernel2; x = torch.zeros(2).long(); {calls}; assert x.tolist() == [1, 2]"
    )
    run("-c", program, PYTHONPATH=str(tmp_path))


def test_cpu_conversions():
    ops_checks.check_conversions()


@pytest.mark.parametrize("name", ["torch", "cpu"])
def test_sampling(name):
    ops_checks.check_sampling(name, rows=300)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(DTYPES), st.integers(1, 700), st.integers(8, 4000), st.integers(8, 100))
def test_cpu_linear_of_any_shape(dtype, rows, inputs, outputs):
    ops, generator = create_ops("cpu", dtype, "cpu"), torch.Generator().manual_seed(0)
    x, weight = (torch.randn(n, inputs, generator=generator).to(ops.dtype) for n in (rows, outputs))
    assert relative_error(ops.linear(x, ops.pack(weight)), x.double() @ weight.double().T) < TOLERANCE[dtype]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="not run: needs x86-64")
@pytest.mark.parametrize(
    ("processor", "features"),
    [
        pytest.param("x86-64", "", marks=pytest.mark.slow),
        ("haswell", "+avx,+avx2,+fma,+f16c"),
        pytest.param("skylake-avx512", "+avx,+f16c,+avx512f,+avx512bw", marks=pytest.mark.slow),
    ],
)
def test_older_processors(processor, features):
    from numba.core.codegen import get_host_cpu_features

    if not set(filter(None, features.split(","))) <= set(get_host_cpu_features().split(",")):
        pytest.skip(f"not run: this processor cannot run code for {processor}")
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    run(ops_checks.__file__, "cpu", "bfloat16", "float16", **target)
    dtype = "float16" if processor == "x86-64" else "bfloat16"
    run("-m", "mortice", "conformance", "--plugin", "numba", "--case", f"*/{dtype}", **target)


@pytest.mark.parametrize("broken", ["linear", "logits", "embed", "norm", "sample"])
def test_the_check_catches_a_wrong_op(broken):
    ops = TorchOps(torch.float32, "cpu")
    right = getattr(ops, broken)
    setattr(
        ops,
        broken,
        lambda *arguments: right(*arguments) + 1 if broken == "sample" else right(*arguments) * 1.001,
    )
    caches = torch.zeros(2, 4, 32, 3, 64)
    assert (
        first_fault(ops, replace(ops_checks.LLAMA, names=ops_checks.MODELS[2].names), "float32", caches)
        is not None
    )


def test_gpu_ops_in_the_interpreter():
    pytest.importorskip("triton")
    run(TESTS / "interpreted.py", ops_checks.__file__, "gpu", *DTYPES)


def test_quantized_gpu_ops_in_the_interpreter():
    pytest.importorskip("triton")
    run(TESTS / "interpreted.py", TESTS / "quantized_gpu_checks.py")


@needs_gpu
@pytest.mark.parametrize("name", ["gpu", "torch"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_ops_on_a_gpu(name, dtype):
    if dtype == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("not run: this card has no bfloat16")
    ops_checks.check_wide_layers(name, dtype, "cuda:0")
    ops_checks.check_geometries(name, dtype, "cuda:0")
    # Only here: Triton's interpreter loses the carry when it rounds to fp8.
    ops_checks.check_geometries(name, dtype, "cuda:0", kv_dtype="float8_e4m3fn")


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("share", range(4))
def test_quantized_ops_on_a_gpu(dtype, share):
    import quantized_gpu_checks as checks

    if dtype == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("not run: this card has no bfloat16")
    # The last has more panels than fill a card, so it is not split.
    checks.check(
        dtype, "cuda:0", checks.FORMS[6 * share :][:6], [*checks.SHAPES, (1024, 4096), (70_000, 256)]
    )
    checks.check_replays(dtype)


@needs_gpu
@pytest.mark.parametrize("name", ["gpu", "torch"])
def test_sampling_on_a_gpu(name):
    ops_checks.check_sampling(name, "cuda:0", rows=100, size=50257)


def test_a_thread_that_never_runs_has_its_share_taken_over():
    run(ops_checks.__file__, "cpu", "float32", OMP_THREAD_LIMIT="1")

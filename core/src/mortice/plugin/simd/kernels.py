"""Decorators that compile kernels, cache them on disk and spread them over threads."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, Concatenate, ParamSpec, TypeVar

import numba
import torch
from numba import prange

P = ParamSpec("P")
R = TypeVar("R")
RECORDING: ContextVar[list[tuple[Any, int, tuple[Any, ...]]] | None] = ContextVar("recording", default=None)


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that kernels call."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher: Callable[P, R] = numba.njit(**options)(function)
    return dispatcher


def threaded(worker: Callable[Concatenate[int, int, P], None]) -> Callable[Concatenate[int, P], None]:
    """Compile `worker(thread, threads, ...)` into `launch(threads, ...)`, which runs it on each thread."""
    launcher = FunctionType(_launch.__code__, {**globals(), "_worker": compiled(worker)})
    # numba checks only the launcher's own file for changes, so the cache's name has to cover the rest.
    digest = _digest(Path(__file__).parent, Path(inspect.getfile(worker)).parent)
    launcher.__qualname__ = f"{worker.__name__}_{digest}"
    dispatcher = numba.njit(parallel=True, nogil=True, no_cfunc_wrapper=True)(launcher)
    with contextlib.suppress(RuntimeError):  # no folder is writable, so each start compiles
        dispatcher.enable_caching()

    def launch(threads: int, /, *arguments: Any, **_: Any) -> None:
        if (launches := RECORDING.get()) is not None:
            launches.append((dispatcher, threads, arguments))
        dispatcher(threads, *arguments)

    return launch


_worker: Any = None


def _launch(threads: int, *arguments: Any) -> None:
    if threads == 1:
        _worker(0, 1, *arguments)
    else:
        for thread in prange(threads):
            _worker(numba.int64(thread), threads, *arguments)


@cache
def _digest(*folders: Path) -> str:
    sources = (file.read_bytes() for folder in folders for file in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


@cache
def thread_count() -> int:
    """As many threads as torch uses. With OpenMP they are torch's own, and so cheap to hand over."""
    threads: int = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)  # starting numba's pool resets it
    return threads

"""Compiles functions with numba, and keeps the machine code on disk."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numba

P = ParamSpec("P")
R = TypeVar("R")


def compiled(function: Callable[P, R], **options: bool | str) -> Callable[P, R]:
    """Compile a function that kernels call."""
    compiler = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)
    dispatcher: Callable[P, R] = compiler(function)
    return dispatcher


def inlined(function: Callable[P, R]) -> Callable[P, R]:
    """The same, with no call. A call passes a named tuple field by field, which can be slow."""
    return compiled(function, forceinline=True)


def pasted(function: Callable[P, R]) -> Callable[P, R]:
    """The same, for a function with tiles in it, which numba would compile again at each level of calls."""
    return compiled(function, inline="always")


def cached(compiler: Callable[..., Any], function: Any, name: str, *folders: Path, **bindings: Any) -> Any:
    """`compiler(cache=True)` on a copy of `function` that has more globals, and is kept under `name`."""
    copy = FunctionType(function.__code__, function.__globals__ | bindings)
    # numba checks only the function's own file for changes, so the name has to cover the rest.
    copy.__qualname__ = f"{name}_{_digest(Path(__file__).parent, *folders)}"
    with contextlib.suppress(RuntimeError):  # no folder is writable, so each start compiles
        return compiler(cache=True)(copy)
    return compiler(cache=False)(copy)


@cache
def _digest(*folders: Path) -> str:
    sources = (file.read_bytes() for folder in folders for file in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]

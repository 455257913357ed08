"""Runs a program in Triton's interpreter, which is made to round to bfloat16 as a card does.

Left alone it cuts the bits off, and errors that all lean one way add up past any fair tolerance.
"""

import os
import runpy
import sys

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

cast = InterpreterBuilder.cast_impl


def rounding_cast(builder, source, target):
    if (source.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
        return cast(builder, source, target)
    return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


InterpreterBuilder.cast_impl = rounding_cast
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")

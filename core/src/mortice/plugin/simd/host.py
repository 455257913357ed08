"""The instructions that numba compiles for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` narrow them."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

_listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_features = {feature[1:] for feature in _listed.split(",") if feature.startswith("+")}
_x86 = platform.machine().lower() in ("x86_64", "amd64")

BF16_DOT = {"avx512bf16", "avx512bw", "avx512dq"} <= _features
HALF_CONVERSIONS = "f16c" in _features or not _x86
SPARES_L3 = "sse4a" in _features
"""On AMD's processors, a non-temporal prefetch fills L2 and stays out of L3. Intel's would skip L2."""

PERMUTE_LANES = 16 if "avx512f" in _features else 8 if "avx2" in _features else 0
"""How many float32 numbers one instruction can pick from."""
PICKS_BYTES_FASTER = PERMUTE_LANES == 8
"""One instruction picks 32 bytes from 16, where 8 float32 numbers take three slow ones."""
FLOPS_PER_BYTE = 6 if "avx512f" in _features else 3
"""About how much float32 arithmetic takes as long as one byte from memory."""

LANES = 16
"""float32 numbers in a vector. LLVM splits a vector over several registers where they are narrower."""
PANEL = 2 * LANES
"""Columns of a tile."""
WIDE_ROWS = 8 if "avx512f" in _features else 3 if not _x86 else 2 if "avx" in _features else 1
"""As many rows of sums as the registers hold beside the operands."""
TILE_ROWS = 6 if "avx" in _features and "avx512f" not in _features else WIDE_ROWS
"""A tile of more than `WIDE_ROWS` takes half a panel at a time, and so uses each operand more often."""

"""The GPU ops compile for every card, and each tile that they can choose fits its shared memory."""

import re
from itertools import product

import pytest
import torch

from mortice.ops import gpu
from mortice.ops.layers import Linear, Norm
from mortice.ops.quantized import PANEL, Packing
from mortice.ops.reference import CONTROLS
from mortice.planning.quantization import GROUP_SIZES
from triton_targets import FAMILIES, SHARED_BYTES, Launch, cases

PACKED_ROWS = (1, *(rows for rows, _, _ in gpu.PACKED_TILES), gpu.PACKED_TILES[-1][0] + 1)


class Recording(gpu.GpuOps):
    """Lists launches and runs none. Tensors are on torch's meta device, so their sizes cost nothing."""

    def __init__(self, capability):
        super().__init__(torch.bfloat16 if capability >= 80 else torch.float16, "cpu", capability)
        self.launches = {}

    def _run(self, kernel, grid, *arguments, **options):
        launch = Launch(self._capability, kernel, *arguments, **options)
        self.launches[launch.source.hash(), launch.options.hash()] = launch

    def dense(self, rows, inputs, outputs, gated, normed=True):
        weight = empty(outputs * (1 + gated), inputs, dtype=self.dtype)
        layer = Linear(weight, weight[:, 0], inputs, outputs, "silu", gated)
        if normed:
            self.linear(empty(rows, inputs), layer, Norm(empty(inputs), 1e-5))
        else:
            self.linear_add(empty(rows, inputs, dtype=self.dtype), layer, empty(rows, outputs))

    def packed(self, rows, bits, group, unusual):
        """An unusual layer has its inputs out of order and, at 4 bits, a table."""
        table, order = empty(16) if bits == 4 else None, empty(1024, dtype=torch.int32)
        packing = Packing(bits, group, *((table, order) if unusual else (None, None)))
        words = empty(8, 1024 // group, 1 + group * bits // 32, PANEL, dtype=torch.int32)
        layer = Linear(words, empty(256, dtype=self.dtype), 1024, 128, "silu", True, packing)
        self.linear(empty(rows, 1024, dtype=self.dtype), layer)

    def rotate(self, head_dim, cache_dtype):
        cache, qkv = empty(4, 16, 8, head_dim, dtype=cache_dtype), empty(3, 32 * head_dim, dtype=self.dtype)
        norm, index = Norm(empty(head_dim), 1e-5), empty(3, dtype=torch.int32)
        self.rope_and_cache(qkv, index, empty(4, head_dim), (norm, norm), index, cache, cache)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def powers_of_two(first, last):
    return [2**n for n in range(first.bit_length() - 1, last.bit_length())]


@pytest.mark.parametrize("capability", cases(SHARED_BYTES))
def test_every_kernel_compiles_to_machine_code(capability):
    ops = Recording(capability)
    for rows in 1, 2, 70:
        ops.dense(rows, 1024, 1024, gated=True)
    for rows in 1, 2, 70:
        ops.packed(rows, 4, 64, unusual=rows != 2)
    ops.rotate(128, torch.float8_e4m3fn if capability >= 89 else ops.dtype)
    ops.merge(*(empty(3, 8, 128, dtype=ops.dtype), empty(3, 8)) * 2)
    ops.forbid(empty(2, 151936), empty(2, dtype=torch.int32), empty(2, 4748, dtype=torch.int32))
    ops.sample(empty(2, 151936), empty(2, CONTROLS), False)

    compiled = [launch.compile() for launch in ops.launches.values()]
    products = {"one_row", "activate", "packed_row", "unpack"}
    always = products | {"normalise", "rope_and_cache", "merge", "forbid", "summarise", "draw"}
    on_tensor_cores = {"few_rows", "packed_rows"} if capability >= 80 else set()
    assert {kernel.name for kernel in compiled} == always | on_tensor_cores
    for kernel in compiled:
        ptx = kernel.asm["ptx"]
        assert bool(re.search(r"mma(\.|_async)", ptx)) == (kernel.name in on_tensor_cores)
        before, waits, _ = ptx.partition("griddepcontrol.wait")
        assert bool(waits) == (capability >= 90)
        assert not waits or ("st.global" not in before and "atom.global" not in before)


@pytest.mark.parametrize("capability", cases(FAMILIES))
def test_every_tile_fits(capability):
    ops = Recording(capability)
    for inputs in powers_of_two(8, gpu.MAX_HELD_INPUTS):
        ops.dense(1, inputs, 64, gated=True)
        if inputs >= gpu.TILE_ELEMENTS:  # only then does a gate widen the tile
            ops.dense(1, inputs, 64, gated=False, normed=False)
    for outputs in 1024, 2048, 4096:  # one for each width
        ops.dense(2, 1024, outputs, gated=True)
    for size in powers_of_two(8, gpu.MAX_HELD_INPUTS):
        ops.norm(empty(1, size), Norm(empty(size), 1e-5, empty(size)))
    for head_dim in powers_of_two(2, 512):
        ops.rotate(head_dim, ops.dtype)
    for vocabulary in powers_of_two(gpu.SAMPLE_BLOCK, 2**18):
        ops.sample(empty(2, vocabulary), empty(2, CONTROLS), False)
    for rows, bits, group in product(PACKED_ROWS, (4, 8), GROUP_SIZES):
        if rows > 1 or group <= 32:  # one row takes larger groups in pieces of that size
            ops.packed(rows, bits, group, unusual=False)
    for launch in ops.launches.values():
        launch.allocate()

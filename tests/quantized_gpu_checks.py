"""Triton's kernels for packed weights against torch's ops. Also a program, for Triton's interpreter."""

from itertools import cycle, product

import torch

from mortice.ops.gpu import GpuOps
from mortice.ops.layers import Norm
from mortice.ops.quantized import Quantized
from mortice.ops.reference import TorchOps
from mortice.planning.quantization import GROUP_SIZES
from mortice.plugin.memory import torch_dtype
from mortice.plugin.trial import TOLERANCE, relative_error

CODES = ((4, False), (4, True), (8, False))
"""Bits, and whether there is a table."""
FORMS = list(product(CODES, GROUP_SIZES, (False, True)))
"""With the group size, and whether the inputs are out of order."""
SHAPES = (40, 1022), (24, 253), (150, 128)
"""Outputs that do not fill their panels, and inputs that end within a group, in one part and in several."""


def draw_weight(form, rows, inputs, generator):
    (bits, has_table), group, shuffled = form
    groups = torch.arange(inputs) // group
    shape = rows, int(groups[-1]) + 1
    return Quantized(
        bits,
        torch.randint(2**bits, (rows, inputs), generator=generator, dtype=torch.uint8),
        (torch.rand(shape, generator=generator) + 0.5)
        * inputs**-0.5
        * (1 if has_table else 2.0 ** (2 - bits)),
        torch.randint(1 if has_table else 2**bits, shape, generator=generator, dtype=torch.uint8),
        groups[torch.randperm(inputs, generator=generator)] if shuffled else groups,
        torch.randn(16, generator=generator) if has_table else None,
    )


def check(dtype, device, forms, shapes, row_counts=(1, 3, 17, 70)):
    """Each form at each count of rows. Shapes and uses take turns."""
    ops, exact = GpuOps(torch_dtype(dtype), device), TorchOps(torch.float32, "cpu")
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(ops.dtype).float()

    uses = cycle(["gated", "add", "logits", "active", "plain"])
    for form, (outputs, inputs) in zip(forms, cycle(shapes), strict=False):
        for count in row_counts:
            use = next(uses)
            weight = draw_weight(form, outputs * (1 + (use == "gated")), inputs, generator)
            bias = None if use in ("logits", "plain") else draw(weight.shape[0])
            parts = weight, bias, {"gated": "silu", "active": "gelu_tanh"}.get(use), use == "gated"
            layer, reference = ops.pack(*parts), exact.pack(*parts)
            assert layer.packing.group == form[1]
            x, total, norm = draw(count, inputs), draw(count, outputs), Norm(1 + draw(inputs) / 4, 1e-5)
            there = Norm(norm.weight.to(device), norm.eps)
            if use == "add":
                ops.linear_add(x.to(device, ops.dtype), layer, got := total.to(device, copy=True))
                expected = total + exact.linear(x, reference)
            elif use == "logits":
                got, expected = ops.logits(x.to(device), layer, there), exact.logits(x, reference, norm)
            elif use == "plain":
                got, expected = ops.linear(x.to(device, ops.dtype), layer), exact.linear(x, reference)
            else:
                got, expected = ops.linear(x.to(device), layer, there), exact.linear(x, reference, norm)
            assert got.dtype == (torch.float32 if use in ("add", "logits") else ops.dtype)
            error = relative_error(got, expected)
            assert error < TOLERANCE[dtype], (form, outputs, inputs, count, use, error)


def check_replays(dtype):
    """In a CUDA graph, a split product never adds up the parts of an earlier launch."""
    ops, generator = GpuOps(torch_dtype(dtype), "cuda:0"), torch.Generator().manual_seed(0)
    layer = ops.pack(draw_weight(FORMS[0], 1024, 1024, generator))
    for count in 1, 3, 70:
        inputs = torch.randn(2, count, 1024, generator=generator).to(ops.device, ops.dtype)
        expected = [ops.linear(ops.linear(one, layer), layer) for one in inputs]
        x, graph = inputs[0].clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = ops.linear(ops.linear(x, layer), layer)
        for turn in range(200):
            x.copy_(inputs[turn % 2])
            graph.replay()
            assert torch.equal(out, expected[turn % 2])


if __name__ == "__main__":
    check("float16", "cpu", FORMS, SHAPES)
    check("float32", "cpu", FORMS[::5], SHAPES, (1, 3, 17))
    check("bfloat16", "cpu", FORMS[2::5], SHAPES)

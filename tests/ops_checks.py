"""Tuned ops against the reference. Also a program, as Triton and numba fix their target for a process."""

import sys
from dataclasses import replace

import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mortice.ops import create_ops
from mortice.ops.check import first_fault
from mortice.plugin import ModelDescription, Rope, WeightNames
from mortice.plugin.memory import torch_dtype
from mortice.plugin.trial import TOLERANCE, relative_error

LLAMA = ModelDescription(
    vocab_size=9000,
    hidden_size=576,
    mlp_size=1536,
    max_positions=64,
    num_heads=9,
    num_kv_heads=3,
    head_dim=64,
    scale=0.125,
    windows=(None,),
    rope=Rope((1.0,)),
)
ODD = replace(
    LLAMA,
    vocab_size=1001,
    hidden_size=77,
    mlp_size=33,
    head_dim=20,
    activation="gelu_tanh",
    biases=("qkv", "attention_out", "mlp"),
    names=WeightNames(query_norm="q", key_norm="k", mlp_out_norm="out"),
)
MODELS = [
    LLAMA,
    ODD,
    replace(ODD, norm="layer", rope=None, names=WeightNames(gate=None, embedding_norm="in")),
]


def check_geometries(name, dtype, device="cpu", kv_dtype=None):
    for model in MODELS:
        keys = (
            torch.zeros(4, 3, model.head_dim, 32, device=device)
            .to(torch_dtype(kv_dtype or dtype))
            .permute(0, 3, 1, 2)
        )
        assert (
            first_fault(create_ops(name, dtype, device), model, dtype, (keys, keys.contiguous()), True)
            is None
        )


def check_wide_layers(name, dtype, device="cpu"):
    """The probe's layers are narrow, and so never reach the wider tiles."""
    ops, generator = create_ops(name, dtype, device), torch.Generator().manual_seed(0)
    for outputs in 4100, 8200:
        x, weight = (torch.randn(n, 144, generator=generator).to(ops.dtype) for n in (5, outputs))
        assert (
            relative_error(ops.linear(x.to(device), ops.pack(weight)), x.double() @ weight.double().T)
            < TOLERANCE[dtype]
        )


def awkward_weights(outputs, inputs, seed=0):
    """bfloat16 weights whose rows differ in size, with a few that no 12-bit code holds."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(outputs, inputs, generator=generator)
    places = torch.randperm(weight.numel(), generator=generator)[: weight.numel() // 4000 + 4]
    weight.view(-1)[places] *= torch.tensor([0.0, -0.0, 2e-6, -1e-11]).repeat(len(places))[: len(places)]
    return (weight * 2.0 ** torch.randint(-3, 9, (outputs, 1), generator=generator)).bfloat16()


def check_compact_weights(dtype, rows=21, outputs=45, inputs=2301):
    """Every weight comes back whole from a lookup, and from a product that picks it out."""
    ops = create_ops("cpu", dtype, "cpu")
    weight = awkward_weights(outputs, inputs).to(ops.dtype)
    layer = ops.pack(weight)
    assert layer.weight.dtype == torch.int32
    found = ops.embed(torch.arange(outputs).int(), layer)
    assert torch.equal(found.view(torch.int32), weight.float().view(torch.int32))
    for picks in torch.eye(inputs, dtype=ops.dtype).split(rows):
        ops.linear_add(picks, layer, picked := torch.zeros(len(picks), outputs))
        assert torch.equal(picked, weight.float().T[picks.argmax(dim=1)])


def check_sampling(name, device="cpu", rows=40, size=9001):
    """Each draw is where the running sum of transformers' filtered distribution passes the uniform number."""
    generator = torch.Generator().manual_seed(0)

    def among(*values):
        return torch.tensor(values)[torch.randint(len(values), (rows,), generator=generator)]

    logits = torch.randn(rows, size, generator=generator) * among(1.0, 4.0)[:, None] - 5
    columns = (
        among(0.01, 0.6, 1.0, 2.0),
        among(0.0, 0, 1, 50, size),
        among(1.0, 1, 0.95, 0.3),
        among(0.0, 0, 0.05),
    )
    controls = torch.stack(
        [*columns, among(0.0, 1 - 2**-24, *torch.rand(20, generator=generator).tolist())], dim=1
    )
    ops = create_ops(name, "float32", device)
    tokens = ops.sample(logits.to(device, copy=True), controls.to(device), False).tolist()
    for row, (temperature, top_k, top_p, min_p, uniform), token in zip(
        logits, controls.tolist(), tokens, strict=True
    ):
        scores = TopKLogitsWarper(int(top_k) or size)(
            None, TemperatureLogitsWarper(temperature)(None, row[None].double())
        )
        shares = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores))[0].softmax(0)
        assert shares[token] > 0
        assert shares[:token].sum() - 1e-4 <= uniform <= shares[: token + 1].sum() + 1e-4

    logits[0, 7], logits[1, size - 1], logits[2, 0] = torch.inf, torch.nan, -torch.inf
    logits[3, [300, 5000]], logits[4, size - 1], controls[3:, 0] = 99.0, 99.0, 0
    assert ops.sample(logits[:5].to(device), controls[:5].to(device), False).tolist() == [
        -1,
        -1,
        -1,
        300,
        size - 1,
    ]


def check_conversions():
    """Every 16-bit number widens exactly, and float32 numbers round as torch rounds them."""
    from mortice.ops.layers import Norm

    for dtype in "float16", "bfloat16":
        ops, narrow = create_ops("cpu", dtype, "cpu"), torch_dtype(dtype)
        every = torch.arange(2**16).to(torch.int16).view(narrow).view(64, 1024)
        widened = ops.embed(torch.arange(64).int(), ops.pack(every))
        torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)

        # A zero weight leaves the float32 bias, which the layer rounds.
        finite = every.flatten().float().sort().values
        finite = finite[finite.isfinite() & (finite.abs() > 1e-30) & (finite.abs() < 1e30)]
        ties = (finite[1:] + finite[:-1]) / 2
        extremes = torch.tensor([65519.9, 65520, 1e9, -1e9, 2e-8, 4e-8, torch.inf, torch.nan])
        numbers = torch.cat([ties, ties.nextafter(finite[1:]), ties.nextafter(finite[:-1]), extremes])
        rounded = ops.linear(
            torch.ones(1, 2), ops.pack(torch.zeros(len(numbers), 2), numbers), Norm(torch.ones(2), 1e-6)
        )
        torch.testing.assert_close(rounded[0], numbers.to(narrow), rtol=0, atol=0, equal_nan=True)


if __name__ == "__main__":
    name, *dtypes = sys.argv[1:]
    for dtype in dtypes:
        check_geometries(name, dtype)
    check_wide_layers(name, "float16")
    if name == "cpu":
        check_conversions()
        check_compact_weights(dtypes[0])
    check_sampling(name)

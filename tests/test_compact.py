import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mortice.ops import create_ops
from mortice.ops.cpu.shelf import PANELS_AT_A_TIME
from ops_checks import awkward_weights, check_compact_weights

DTYPES = ["float32", "bfloat16", "float16"]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(DTYPES), st.integers(1, 130), st.integers(1, 100), st.integers(16, 2500))
def test_no_bit_is_lost(dtype, rows, outputs, inputs):
    check_compact_weights(dtype, rows, outputs, inputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_takes_about_twelve_bits(dtype):
    weight = awkward_weights(64, 576)
    assert create_ops("cpu", dtype, "cpu").pack(weight).weight.nbytes * 8 / weight.numel() < 12.25


@pytest.mark.parametrize(
    ("dtype", "last_row"),
    [
        ("bfloat16", [1.0, 0.0] * 64),
        ("bfloat16", [1e30] + [1.0] * 127),
        ("bfloat16", [torch.inf] + [1.0] * 127),
        ("float32", [1 + 2**-20] * 128),
        ("float16", [1 + 2**-10] * 128),
    ],
)
def test_weights_that_do_not_suit_stay_plain_and_spoil_no_neighbour(dtype, last_row):
    ops, outputs = create_ops("cpu", dtype, "cpu"), 32 * PANELS_AT_A_TIME + 1
    weights = [awkward_weights(outputs, 128, seed).to(ops.dtype) for seed in range(3)]
    weights[1][-1] = torch.tensor(last_row)
    layers = [ops.pack(weight) for weight in weights]
    assert [layer.weight.dtype for layer in layers] == [torch.int32, ops.dtype, torch.int32]
    for weight, layer in zip(weights, layers, strict=True):
        assert torch.equal(ops.embed(torch.arange(outputs).int(), layer), weight.float())


@pytest.mark.parametrize("rows", [1, 20])
def test_a_weight_that_is_not_a_number_shows_in_its_output_alone(rows):
    ops, weight = create_ops("cpu", "bfloat16", "cpu"), awkward_weights(40, 64)
    weight[17, 5] = torch.nan
    out = ops.linear(torch.ones(rows, 64).bfloat16(), ops.pack(weight))
    assert out.isnan().tolist() == [[output == 17 for output in range(40)]] * rows

"""Quantising as weights load, and the random weights that stand for a quantised checkpoint."""

import random

import pytest
import torch
from safetensors.torch import save_file

from mortice.errors import MorticeError
from mortice.models import rounding
from mortice.models.matrices import merge, read_matrix
from mortice.models.weights import RandomWeights, StoredWeights
from mortice.ops.quantized import Quantized, pack
from mortice.planning.quantization import ON_LOAD, read_quantization
from mortice.plugin import WeightNames

WHOLE = (slice(None), slice(None))


@pytest.fixture
def load(tmp_path):
    def load(weight, method, block=WHOLE, transposed=False):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save_file({"m.weight": weight.T.contiguous() if transposed else weight}, file)
        weights = StoredWeights([str(file)], WeightNames(), lambda size: None)
        return read_matrix(weights, ON_LOAD[method], "m", weight.shape, block, transposed)

    torch.manual_seed(0)
    return load


def packed_bits(matrix):
    return 32 * pack(matrix, False, "cpu")[0].numel() / matrix.codes.numel()


@pytest.mark.parametrize(("method", "bits", "error"), [("int8", 8.5, 2.75e-5), ("int4", 4.5, 6.8e-3)])
def test_the_cost_and_the_error_on_normal_weights(load, method, bits, error):
    """Rounding to each group's range, with no search, fails this."""
    weight = torch.randn(256, 576) * 0.02
    matrix = load(weight, method)
    assert packed_bits(matrix) == ON_LOAD[method].bits == bits
    assert (matrix.dense() - weight).square().sum() / weight.square().sum() < error


@pytest.mark.parametrize("method", ON_LOAD)
def test_a_shard_has_the_values_of_the_whole(load, method, monkeypatch):
    rng, weight = random.Random(0), torch.randn(50, 200).bfloat16()
    whole = load(weight, method).dense()
    monkeypatch.setattr(rounding, "CHUNK", 500)
    for _ in range(20):
        block = tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in weight.shape)
        assert torch.equal(load(weight, method, block, rng.random() < 0.5).dense(), whole[block])


@pytest.mark.parametrize("method", ON_LOAD)
def test_odd_groups_keep_their_values(load, method):
    noise = torch.randn(64)
    spike = torch.eye(64)[3]
    rows = [noise * 0, noise * 0 + 3, noise.abs(), -noise.abs(), spike, -spike, noise * 1e-12, noise * 1e12]
    weight = torch.stack(rows)
    matrix = load(weight, method)
    assert max(matrix.codes.max(), matrix.zeros.max()) <= 2**matrix.bits - 1
    assert (
        (matrix.dense() - weight).abs() <= weight.abs().amax(1, keepdim=True) * 2.2 / 2**matrix.bits
    ).all()
    assert not matrix.dense()[weight == 0].any()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_is_named(load, value):
    weight = torch.randn(4, 64)
    weight[2, 7] = value
    with pytest.raises(MorticeError, match=r"m\.weight holds a value that is not finite"):
        load(weight, "int4")


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, 4.25),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8.25),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 5),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 4.5),
        ({"load_in_8bit": True}, 8.25),
    ],
)
def test_random_weights_have_the_formats_size_and_order(config, bits):
    weights, quantization = RandomWeights(torch.float32, "cpu"), read_quantization(config)
    gate, up, head = (
        read_matrix(weights, quantization, name, (64, 256), WHOLE) for name in ("g", "u", "lm_head")
    )
    assert not isinstance(head, Quantized)
    assert packed_bits(merge([gate, up])) == quantization.bits == bits
    assert (pack(gate, False, "cpu")[1].order is not None) == config.get("desc_act", False)
    assert (gate.table is not None) == config.get("load_in_4bit", False)
    assert 0.8 < gate.dense().std() / head.std() < 1.25
    assert not torch.equal(gate.codes, up.codes)
    block = slice(5, 40), slice(100, 231)
    assert torch.equal(read_matrix(weights, quantization, "g", (64, 256), block).dense(), gate.dense()[block])

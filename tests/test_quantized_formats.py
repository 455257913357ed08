"""Readers of quantised checkpoints, against files that each format's own tool wrote."""

import json
import random

import msgspec
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_quantized
from mortice.errors import MorticeError
from mortice.models.matrices import check_no_bias, merge, read_matrix
from mortice.models.weights import RandomWeights, StoredWeights
from mortice.ops.quantized import Quantized, pack, unpack
from mortice.planning.facts import ModelFacts
from mortice.planning.quantization import ON_LOAD, Quantization, layer_bits, read_quantization, resolve
from mortice.plugin import WeightNames
from mortice.registry import Registry
from tiny_quantized import CHECKPOINTS, NAMES, TOKENS, TOLERANCES

DOWN, DOWN_SHAPE = "model.layers.0.mlp.down_proj", (64, 96)
WHOLE = (slice(None), slice(None))
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq"}


def opened(folder):
    return StoredWeights([str(folder / "model.safetensors")], WeightNames(), lambda size: None)


def saved(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    return opened(folder)


def config_of(name):
    return json.loads((CHECKPOINTS / name / "config.json").read_text())


def quantization_of(name):
    return read_quantization(config_of(name)["quantization_config"])


def dense(matrix):
    return matrix.dense() if isinstance(matrix, Quantized) else matrix.float()


def through_packing(matrix):
    return unpack(*pack(matrix, False, "cpu"), matrix.shape[1], matrix.shape[0], False)


def random_block(rng, shape):
    return tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in shape)


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_give_the_tools_own_logits(name):
    weights, quantization, config = opened(CHECKPOINTS / name), quantization_of(name), config_of(name)
    del config["quantization_config"]
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).float()
    for key, parameter in model.named_parameters():
        layer = key.removesuffix(".weight")
        if isinstance(model.get_submodule(layer), torch.nn.Linear):
            matrix, told = (
                read_matrix(weights, quantization, layer, parameter.shape, WHOLE),
                quantization.of(layer),
            )
            assert getattr(matrix, "bits", None) == getattr(told, "code_bits", None)
            check_no_bias(weights, quantization, layer)
            parameter.data = dense(matrix)
        else:
            parameter.data = weights.read(key, *parameter.shape).float()
    weights.check_all_read()
    logits = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert np.abs(logits - np.load(CHECKPOINTS / name / "logits.npy")).max() < TOLERANCES[name]


@pytest.mark.parametrize("name", NAMES)
def test_any_block_is_that_part_of_the_whole_and_survives_packing(name):
    weights, quantization, rng = opened(CHECKPOINTS / name), quantization_of(name), random.Random(0)
    whole = read_matrix(weights, quantization, DOWN, DOWN_SHAPE, WHOLE).dense()
    for _ in range(25):
        block = random_block(rng, DOWN_SHAPE)
        matrix = read_matrix(weights, quantization, DOWN, DOWN_SHAPE, block)
        assert torch.equal(matrix.dense(), whole[block])
        torch.testing.assert_close(through_packing(matrix), whole[block], rtol=2**-15, atol=0)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("gptqmodel", "autoawq"))])
def test_the_tests_writers_give_the_tools_bytes(name):
    weights, stored = opened(CHECKPOINTS / name), load_file(CHECKPOINTS / name / "model.safetensors")
    config = config_of(name)["quantization_config"]
    for layer, shape in {DOWN: DOWN_SHAPE, "model.layers.0.self_attn.k_proj": (32, 64)}.items():
        read = read_matrix(weights, quantization_of(name), layer, shape, WHOLE)
        parts = read.codes, read.scales, read.zeros
        if name == "autoawq":
            written = tiny_quantized.awq_tensors(*parts)
        else:
            written = tiny_quantized.gptq_tensors(*parts, read.groups, read.bits, config["checkpoint_format"])
        for part, tensor in written.items():
            torch.testing.assert_close(tensor, stored[f"{layer}.{part}"], rtol=0, atol=0)
        assert config.get("sym") or (read.zeros == 0).any()


@pytest.mark.parametrize("seed", range(40))
def test_random_matrices_are_read_as_they_were_written(seed, tmp_path):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    layout, size = rng.choice(["gptq", "gptq_v2", "gemm"]), rng.choice([-1, 8, 24, 32, 128])
    bits, act_order = (4, False) if layout == "gemm" else (rng.choice([4, 8]), rng.random() < 0.5)
    shape = rng.randint(1, 70), max(size, 2) * rng.randint(1, 4) if layout == "gemm" else rng.randint(1, 300)
    groups = torch.arange(shape[1]) // (size if size > 0 else shape[1])
    groups = groups[torch.randperm(shape[1], generator=generator)] if act_order else groups
    codes, zeros = (
        torch.randint(2**bits, (shape[0], count), generator=generator)
        for count in (shape[1], groups.max() + 1)
    )
    zeros[rng.randrange(shape[0]) :][:3] = 0  # these borrow from their neighbours
    scales = torch.randn(zeros.shape, generator=generator).half().float()
    config = {"bits": bits, "group_size": size, "desc_act": act_order, "meta": {"quantizer": "gptqmodel:1.0"}}
    if layout == "gemm":
        config, tensors = AWQ | config, tiny_quantized.awq_tensors(codes, scales, zeros)
    else:
        config = GPTQ | config | {"checkpoint_format": layout}
        tensors = tiny_quantized.gptq_tensors(codes, scales, zeros, groups, bits, layout)
        if not act_order and rng.random() < 0.5:
            del tensors["g_idx"]
    weights, block = (
        saved(tmp_path, {f"m.{part}": one for part, one in tensors.items()}),
        random_block(rng, shape),
    )
    matrix = read_matrix(weights, read_quantization(config), "m", shape, block)
    assert torch.equal(matrix.dense(), ((codes - zeros[:, groups]) * scales[:, groups])[block])


def damages(key, tensor, rng):
    yield None
    yield tensor.to(torch.float64 if key.endswith(("qweight", "qzeros")) else torch.int16)
    if tensor.dim():
        yield from (tensor[:0], tensor[: len(tensor) // 2], tensor[None], tensor.flatten()[0])
        yield torch.cat([tensor, tensor], rng.randrange(tensor.dim()))
    values = [-1, 3, 2**31 - 1] if key.endswith("g_idx") else [0xFF] if "quant_state" in key else []
    if tensor.is_floating_point() and not key.endswith(".weight"):
        values = [float("nan"), float("inf")]
    for value in values:
        changed = tensor.clone()
        changed.view(-1)[rng.randrange(tensor.numel())] = value
        yield changed
    if key.endswith(("g_idx", "weight_format")):
        yield torch.zeros_like(tensor) if tensor.dim() else tensor + 1


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_tensor_is_one_sentence_that_names_it(name, tmp_path):
    stored, quantization = load_file(CHECKPOINTS / name / "model.safetensors"), quantization_of(name)
    own, rng = (
        {key: one for key, one in stored.items() if DOWN in key and "bias" not in key},
        random.Random(1),
    )
    for key, tensor in own.items():
        optional = key.endswith("weight_format") or (key.endswith("g_idx") and not quantization.act_order)
        for damaged in damages(key, tensor, rng):
            if damaged is None and optional:
                continue
            (tmp_path / "model.safetensors").unlink(missing_ok=True)
            tensors = {other: one for other, one in (own | {key: damaged}).items() if one is not None}
            with pytest.raises(MorticeError) as caught:
                read_matrix(saved(tmp_path, tensors), quantization, DOWN, DOWN_SHAPE, WHOLE)
            assert key.removesuffix("fp4") in str(caught.value)
            assert "\n" not in str(caught.value)


def test_a_bias_that_has_no_place_must_be_zero(tmp_path):
    weights = saved(tmp_path, {"a.bias": torch.zeros(4), "b.bias": torch.tensor([0, 1e-3])})
    check_no_bias(weights, read_quantization(GPTQ), "a")
    with pytest.raises(MorticeError, match=r"b\.bias, for which its config has no place"):
        check_no_bias(weights, read_quantization(GPTQ), "b")


def test_unlike_matrices_merge_exactly_and_stay_quantised_where_they_can():
    def matrix(bits, groups, table=None):
        codes, scales, zeros = tiny_quantized.round_to_nearest(torch.randn(5, 256), bits, groups)
        return Quantized(bits, codes.byte(), scales, zeros.byte() * (table is None), groups, table)

    torch.manual_seed(0)
    inputs = torch.arange(256)
    first = matrix(4, inputs // 32)
    for other, stays in [
        (matrix(4, inputs // 32), True),
        (matrix(8, inputs // 32), True),
        (matrix(8, inputs // 48), True),
        (matrix(4, torch.randperm(256) // 32), False),
        (matrix(4, inputs // 32, torch.randn(16)), False),
        (torch.randn(3, 256).half(), False),
    ]:
        merged = merge([first, other])
        assert isinstance(merged, Quantized) == stays
        assert torch.equal(dense(merged), torch.cat([dense(first), dense(other)]))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPTQ | {"bits": 3}, "3 bits"),
        (GPTQ | {"bits": "4"}, "'4' bits"),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 2}}}, "2 bits"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "bad pattern"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"format": "bitblas"}, "bitblas"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "8 bits"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
    ],
)
def test_what_cannot_be_read_is_named_from_the_config(config, named):
    with pytest.raises(ValueError, match=named):
        read_quantization(config)


@pytest.mark.parametrize(
    "config",
    [
        GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]]},
        GPTQ | {"dynamic": {r"-:.*\.0\.mlp\.down": {}}},
        AWQ | {"modules_to_not_convert": ["down_proj"]},
        {"load_in_4bit": True, "llm_int8_skip_modules": [DOWN, "proj"]},
    ],
)
def test_matrices_that_the_config_leaves_out_are_known_to_the_engine(config):
    sent = read_quantization(config)
    quantization = msgspec.msgpack.decode(msgspec.msgpack.encode(sent), type=Quantization)
    assert quantization.of(DOWN) is quantization.of("lm_head") is None
    assert quantization.of("model.layers.0.mlp.up_proj") == sent


def test_the_planner_counts_matrices_that_are_kept_wider():
    config = transformers.AutoConfig.from_pretrained(CHECKPOINTS / "bitsandbytes-fp4")
    facts = ModelFacts.read(config, Registry())
    qkv, others = 128, 64 + 3 * 96  # v_proj is skipped, and takes q and k with it
    assert layer_bits(facts.description, facts.quantization, 16, 1) == (qkv * 16 + others * 4.5) / (
        qkv + others
    )


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_planner_counts_the_padding_of_act_order_across_ranks(ranks):
    hidden, mlp, config = 8192, 28672, GPTQ | {"group_size": 128, "desc_act": True}
    shape = {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    }
    facts = ModelFacts.read(transformers.LlamaConfig(**shape, quantization_config=config), Registry())
    weights, split = RandomWeights(torch.float32, "cpu"), 0
    for inputs in (hidden, mlp):
        part = read_matrix(
            weights, facts.quantization, "m", (32, inputs), (slice(0, 32), slice(0, inputs // ranks))
        )
        split += pack(part, False, "cpu")[0].numel() * ranks
    whole = hidden + 2048 + 2 * mlp
    packed = (split + 4.25 * whole) / (hidden + mlp + whole)
    assert layer_bits(facts.description, facts.quantization, 16, ranks) == pytest.approx(packed, rel=0.02)


def test_the_flag_is_checked_against_the_checkpoint():
    gptq, nf4 = read_quantization(GPTQ), read_quantization({"load_in_4bit": True})
    assert resolve(None, None) == (None, [])
    assert resolve(gptq, None) == resolve(gptq, "gptq") == (gptq, [])
    assert resolve(nf4, "bitsandbytes") == (nf4, [])
    assert resolve(None, "int4") == (ON_LOAD["int4"], [])
    chosen, (note,) = resolve(None, "bitsandbytes")
    assert chosen == ON_LOAD["int8"]
    assert "int8" in note
    for stored, asked in [
        (gptq, "awq"),
        (gptq, "int4"),
        (gptq, "bitsandbytes"),
        (nf4, "int8"),
        (None, "gptq"),
    ]:
        with pytest.raises(MorticeError, match=f"--quantization {asked}"):
            resolve(stored, asked)

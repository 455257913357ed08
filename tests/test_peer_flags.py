"""Launch commands as the peers' own docs write them."""

import logging
import re

import click
import pytest

from live import refusal
from mortice import MorticeError
from mortice.cli import cli, options, peers
from mortice.cli.serve import serve


@pytest.fixture
def read(monkeypatch):
    """The settings that a command line sets."""
    monkeypatch.setattr(options.logs, "configure", lambda settings: None)

    def read(line):
        group = click.Context(cli, **cli.context_settings)
        with serve.make_context("serve", line.split(), group) as context:
            return options.load_settings(context.params).model_dump(exclude_unset=True)

    return read


def test_a_vllm_command(read, caplog):
    caplog.set_level(logging.INFO, "mortice")
    assert read(
        "m -tp 2 --max_num_seqs=64 --gpu-memory-utilization 0.8 --enforce-eager --dtype half "
        "--attention-backend TRITON_ATTN --quantization gptq_marlin --kv-cache-dtype fp8_e4m3 "
        "--no-enable-prefix-caching --max-num-batched-tokens 2048"
    ) == {
        "model": "m",
        "tensor_parallel_size": 2,
        "max_sequences": 64,
        "memory_fraction": 0.8,
        "graphs": False,
        "dtype": "float16",
        "attention_plugin": ("triton",),
        "quantization": "gptq",
        "kv_cache_dtype": "fp8",
        "prefix_cache": False,
        "max_batch_tokens": 2048,
    }
    assert "--gpu-memory-utilization is taken as --memory-fraction. It is a share of free" in caplog.text


def test_an_sglang_command(read):
    assert read(
        "--model-path m --tp 4 --context-length 512 --max-total-tokens 9000 --mem-fraction-static 0.7 "
        "--max-running-requests 8 --disable-cuda-graph --dtype float --log-level WARN"
    ) == {
        "model": "m",
        "tensor_parallel_size": 4,
        "max_model_len": 512,
        "kv_cache_tokens": 9000,
        "memory_fraction": 0.7,
        "max_sequences": 8,
        "graphs": False,
        "dtype": "float32",
        "log_level": "warning",
    }


def test_a_tgi_command(read):
    assert read(
        "--model-id m --num-shard 2 --max-total-tokens 512 --max-input-tokens 500 --max-batch-size 8 "
        "--max-batch-total-tokens 9000 --quantize bitsandbytes --hostname ::1 -p 3000 --json-output"
    ) == {
        "model": "m",
        "tensor_parallel_size": 2,
        "max_model_len": 512,
        "max_input_tokens": 500,
        "max_sequences": 8,
        "kv_cache_tokens": 9000,
        "quantization": "bitsandbytes",
        "host": "::1",
        "port": 3000,
        "log_format": "json",
    }
    assert read("m --max-total-tokens 512") == {"model": "m", "max_model_len": 512}


def test_an_alias_is_a_flag_like_any_other(read, monkeypatch):
    monkeypatch.setenv("MORTICE_MAX_SEQUENCES", "3")
    assert read("m --max-num-seqs 5 --max-sequences 5")["max_sequences"] == 5
    for line, words in [
        ("m --tp 2 --num-shard 4", "--tp and --num-shard are one setting"),
        ("m --model-id other", "MODEL and --model-id are one setting"),
        ("m --graphs --enforce-eager", "--graphs and --enforce-eager are one setting"),
        ("m --num-shard 0", "--num-shard cannot be '0'"),
        ("m --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype cannot be 'fp8_e5m2'"),
    ]:
        with pytest.raises(MorticeError, match=words):
            read(line)


def test_advice_is_for_flags_that_we_lack_and_names_those_that_we_have():
    ours = {name for parameter in serve.params for name in parameter.opts + parameter.secondary_opts}
    for flags, advice in peers.INSTEAD.items():
        assert not ours & set(flags.split())
        assert ours >= set(re.findall(r"--[a-z-]+", advice))
    assert "use --tensor-parallel-size" in refusal("serve", "--model-id", "m", "--sharded", "true")
    assert "use --attention-plugin" in refusal("serve", "m", "--model-mode=flashinfer")

from dataclasses import replace

import pytest
from rich.console import Console

from mortice.bench import attention
from mortice.bench.attention import Skipped, Timing, decode, mixed, prefill
from mortice.bench.limits import Limits
from mortice.plugin import AttentionSpec, Device
from mortice.registry import Registry

CPU = Device("cpu", "CPU", 2**30)
SPEC = AttentionSpec(
    num_heads=4, num_kv_heads=2, head_dim=8, dtype="float32", kv_dtype="float32", page_size=4, scale=0.3
)
WORKLOADS = [decode(3, 5, 40), mixed(decode(1, 9), prefill(2, 6, 3))]


@pytest.fixture(autouse=True)
def few_layers(monkeypatch):
    monkeypatch.setattr(attention, "MOST_DECODE_LAYERS", 2)


@pytest.mark.parametrize(
    ("changes", "pairs", "keys"),
    [({}, 8 + 9 + 10, 10), ({"window": 4}, 3 * 4, 6), ({"causal": False}, 3 * 10, 10)],
)
def test_only_visible_keys_count_as_work(changes, pairs, keys):
    spec, workload = replace(SPEC, **changes), prefill(1, 3, cached=7)
    assert workload.operations(spec) == 2 * 2 * pairs * 4 * 8
    assert workload.moved_bytes(spec) == 4 * 8 * (2 * keys * 2 + 2 * 3 * 4)


@pytest.mark.parametrize(
    "changes", [{}, {"window": 7, "alibi": True, "sinks": True, "lse": True, "kv_dtype": "float8_e4m3fn"}]
)
def test_every_workload_is_timed(changes):
    results = list(attention.run(replace(SPEC, **changes), [Registry().attention["sdpa"]], CPU, WORKLOADS))
    assert [(type(result), result.workload) for result in results] == [(Timing, one) for one in WORKLOADS]


def test_a_plugin_that_refuses_fails_or_is_wrong_gets_a_reason_and_no_time():
    sdpa = Registry().attention["sdpa"]

    def fail(spec, limits):
        raise RuntimeError("no compiler")

    backends = [
        replace(sdpa, name="refuses", capabilities=replace(sdpa.capabilities, supports=())),
        replace(sdpa, name="fails", factory=fail),
        replace(sdpa, name="wrong", factory=lambda spec, limits: sdpa.create(replace(spec, scale=1), limits)),
    ]
    refuses, fails, wrong = attention.run(SPEC, backends, CPU, WORKLOADS[:1])
    assert refuses.reason.startswith("does not support device cpu")
    assert fails.reason == "RuntimeError: no compiler"
    assert wrong.reason.startswith("its output is off by")


def test_the_table_ranks_plugins_against_the_limit_that_binds():
    work = WORKLOADS[0]
    limits = Limits(bandwidth=work.moved_bytes(SPEC), matrix_rate=1e12)
    results = [Timing("slow", work, 4, False), Timing("fast", work, 2, True), Skipped("odd", None, "no [/x]")]
    console = Console(width=120, record=True)
    console.print(attention.table(SPEC, CPU, limits, results))
    text = console.export_text()
    assert text.index("fast (graph)") < text.index("50%") < text.index("slow") < text.index("25%")
    assert "odd: no [/x]" in text

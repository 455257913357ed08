import weakref

import numpy as np
import pytest
import torch

from mortice.models.rounding import quantize
from mortice.ops import create_ops
from mortice.plugin.simd.tape import Recorder


def test_a_replay_computes_anew_in_memory_that_it_reuses():
    ops, x = create_ops("cpu", "float32", "cpu"), torch.randn(3, 40)
    layer, addresses = ops.pack(torch.randn(40, 40) / 6), set()

    def chain():
        y = x
        for _ in range(10):
            y = ops.linear(y, layer)
            addresses.add(y.data_ptr())
        return y

    recorder = Recorder()
    result, replay = recorder.record(chain)
    assert len(addresses) == 2
    x.normal_()
    replay({})
    assert torch.equal(result, chain())


@pytest.mark.parametrize("bits", [None, 4])
def test_a_replay_on_fewer_rows_gives_what_those_rows_give_alone(bits):
    ops, x, weight = create_ops("cpu", "float32", "cpu"), torch.randn(700, 64), torch.randn(64, 64) / 8
    layer = ops.pack(quantize("", weight, (slice(0, 64),) * 2, bits, 64) if bits else weight)

    def chain(x):
        y = ops.linear(x, layer)
        ops.in_python(lambda y: y.sub_(y.mean(dim=0)), y)
        return ops.linear(y, layer)

    result, replay = Recorder().record(lambda: chain(x))
    for rows in 2, 33, 700, 3, 699:
        result.fill_(7)
        replay({700: rows})
        assert torch.equal(result[:rows], chain(x[:rows]))
        assert result[rows:].eq(7).all()


def test_a_recording_keeps_the_memory_that_it_was_given():
    ops, memory = create_ops("cpu", "float32", "cpu"), np.ones((3, 40), np.float32)
    given, layer, alive = [torch.from_numpy(memory)], ops.pack(torch.eye(40)), weakref.ref(memory)
    result, replay = Recorder().record(lambda: ops.linear(given.pop(), layer))
    del memory
    assert alive() is not None
    replay({})
    assert result.eq(1).all()


def test_torch_arithmetic_is_refused_since_a_replay_would_skip_it():
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="add_ cannot be recorded"):
        Recorder().record(lambda: x.add_(1))

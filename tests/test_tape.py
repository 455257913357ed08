import pytest
import torch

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
    replay()
    assert torch.equal(result, chain())


def test_torch_arithmetic_is_refused_since_a_replay_would_skip_it():
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="add_ cannot be recorded"):
        Recorder().record(lambda: x.add_(1))

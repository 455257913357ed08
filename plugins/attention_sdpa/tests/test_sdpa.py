import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mortice.plugin import AttentionSpec, Device
from mortice.plugin.trial import Trial
from mortice_attention_sdpa import CAPABILITIES
from mortice_attention_sdpa.kernel import BLOCK_ELEMENTS, SdpaKernel
from mortice_conformance.testing import conformance_tests

test_conformance = conformance_tests("sdpa")


def largest_tensor(tokens, **features):
    """The most elements in any tensor that one prompt of this length makes."""
    spec = AttentionSpec(
        num_heads=16,
        num_kv_heads=1,
        head_dim=8,
        dtype="float32",
        kv_dtype="float32",
        page_size=16,
        scale=1,
        **features,
    )
    paged, sizes = Trial.draw(spec, [(tokens, tokens)]).paged(CAPABILITIES, Device("cpu", "CPU", 0)), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    with Watch():
        paged.run(SdpaKernel(spec))
    return max(sizes)


@pytest.mark.parametrize("features", [{}, {"soft_cap": 5.0, "alibi": True}])
def test_memory_does_not_grow_with_the_square_of_the_context(features):
    assert largest_tensor(6000, **features) <= BLOCK_ELEMENTS < 16 * 6000**2 / 30

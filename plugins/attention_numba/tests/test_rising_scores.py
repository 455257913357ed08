"""The kernel weighs later keys against its first block's best, until they outweigh that too far."""

import numpy as np
import pytest
import torch

from mortice.planning.devices import local_device
from mortice.plugin import AttentionLayer, AttentionSpec, KernelLimits
from mortice.plugin.memory import allocate_cache, torch_dtype
from mortice.plugin.trial import TOLERANCE, batch_of, relative_error
from mortice_attention_numba import CAPABILITIES
from mortice_attention_numba.kernel import NumbaKernel

HEADS, DIM, PAGES, KEYS = 64, 32, 50, 1600


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [1, 24])
def test_each_head_meets_a_key_that_scores_further_above_the_first(dtype, queries):
    spec = AttentionSpec(
        num_heads=HEADS,
        num_kv_heads=HEADS,
        head_dim=DIM,
        dtype=dtype,
        kv_dtype=dtype,
        page_size=32,
        scale=1.0,
    )
    device, generator = local_device("cpu"), torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, KEYS, HEADS, DIM, generator=generator).to(torch_dtype(dtype))
    keys[[700, 701, 1300], :, 0] = (1.17 ** torch.arange(HEADS)).to(keys.dtype)
    q = torch.eye(DIM, dtype=keys.dtype)[0].repeat(queries, HEADS, 1)
    caches = allocate_cache(spec, CAPABILITIES, PAGES, device)
    for cache, content in zip(caches, (keys, values), strict=True):
        cache.copy_(content.view(cache.shape))

    batch = batch_of([(queries, KEYS)], np.arange(PAGES, dtype=np.int32)[None], device)
    kernel = NumbaKernel(spec, KernelLimits(device=device, max_sequences=1, max_tokens=32, max_pages=PAGES))
    kernel.plan(batch)
    kernel.run(q, *caches, AttentionLayer(), out := torch.empty_like(q))

    expected = torch.einsum("kh,khd->hd", keys[..., 0].double().softmax(dim=0), values.double())
    assert relative_error(out[-1], expected) < TOLERANCE[dtype]

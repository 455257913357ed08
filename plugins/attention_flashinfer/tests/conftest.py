"""Stand-ins for the card and for FlashInfer's compiled modules.

FlashInfer itself generates each module's C++. A stand-in takes the names and types of its
parameters from that source, and then does in torch what the named arguments ask for.
"""

import math
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch

MULTIPROCESSORS = 8
C_TYPES = {
    "TensorView": torch.Tensor,
    "Optional<TensorView>": torch.Tensor | None,
    "Optional<Tensor>": torch.Tensor | None,
    "Array<int64_t>": list,
    "int64_t": int,
    "double": float,
    "bool": bool,
}


def exported_functions(recipe):
    """Each function's parameters, as pairs of a C++ type and a name."""
    (binding,) = (source for source in recipe.sources if source.stem.endswith("binding"))
    (config,) = binding.parent.glob("*.inc")
    additional = re.search(r"#define ADDITIONAL_FUNC_PARAMS (.*)", config.read_text())[1]
    source = binding.read_text().replace("ADDITIONAL_FUNC_PARAMS", additional).replace("ffi::", "")
    return {
        name: [one.split() for one in re.search(rf"{function}\((.*?)\);", source, re.DOTALL)[1].split(",")]
        for name, function in re.findall(r"EXPORT_TYPED_FUNC\((\w+), (\w+)\)", source)
    }


class StandIn:
    def __init__(self, recipe):
        self.sources = [source.name for source in recipe.sources]
        self.plans = []
        self.scratch_needed = 0
        for name, parameters in exported_functions(recipe).items():
            setattr(self, name, partial(self._call, name.removeprefix("paged_"), parameters))

    def _call(self, name, parameters, *values):
        named = {}
        for (kind, parameter), value in zip(parameters, values, strict=True):
            assert isinstance(value, C_TYPES[kind]), f"{parameter} is {kind}"
            assert isinstance(value, bool) == (kind == "bool"), f"{parameter} is {kind}"
            named[parameter] = value
        return getattr(self, f"_{name}")(SimpleNamespace(**named))

    def _workspace_size(self, call):
        return [self.scratch_needed, 0]

    def _plan(self, call):
        assert len(call.page_locked_int_workspace_buffer) == len(call.int_workspace_buffer)
        self.plans.append(call)
        return [len(self.plans) - 1]

    def _run(self, call):
        plan = self.plans[call.plan_info_vec[0]]
        q, k_cache, v_cache = call.q, call.paged_k_cache, call.paged_v_cache
        assert (plan.num_qo_heads, plan.head_dim_qk) == q.shape[1:]
        assert (plan.page_size, plan.num_kv_heads, plan.head_dim_vo) == v_cache.shape[1:]
        assert plan.window_left == call.window_left
        assert plan.int_workspace_buffer is call.int_workspace_buffer
        page_offsets = call.paged_kv_indptr
        lengths = (page_offsets.diff() - 1) * plan.page_size + call.paged_kv_last_page_len
        assert plan.batch_size == len(lengths)
        if hasattr(call, "qo_indptr"):
            offsets, causal = call.qo_indptr, call.mask_mode_code == 1
            assert (call.layout, plan.causal, plan.total_num_rows) == (0, causal, len(q))
            assert any(
                f"paged_{card}kernel_mask_{call.mask_mode_code}" in " ".join(self.sources)
                for card in ("", "sm90_")
            )
        else:
            offsets, causal = torch.arange(len(q) + 1), False
            assert call.kv_layout_code == 0
        if hasattr(plan, "kv_len_arr"):
            assert plan.kv_len_arr.tolist() == lengths.tolist()

        for i, length in enumerate(lengths.tolist()):
            rows = slice(offsets[i], offsets[i + 1])
            pages = call.paged_kv_indices[page_offsets[i] : page_offsets[i + 1]]
            k, v = (
                cache.double()[pages]
                .flatten(0, 1)[:length]
                .repeat_interleave(q.shape[1] // plan.num_kv_heads, 1)
                for cache in (k_cache, v_cache)
            )
            scores, scale = torch.einsum("qhd,khd->qhk", q[rows].double(), k), call.sm_scale
            if cap := call.logits_soft_cap:
                scores, scale = torch.tanh(scores * scale / cap), cap
            behind = torch.arange(length - len(scores), length)[:, None, None] - torch.arange(length)
            hidden = (causal & (behind < 0)) | ((call.window_left >= 0) & (behind > call.window_left))
            scores = scores.masked_fill(hidden, -5e4) * scale  # as 0.6.18 masks
            call.o[rows] = torch.einsum("qhk,khd->qhd", scores.softmax(-1), v).to(call.o.dtype)
            if call.maybe_lse is not None:
                call.maybe_lse[rows] = scores.logsumexp(-1).float() / math.log(2)


class Event:
    """Pending from `record` until the host waits for it: a device that is as late as it may be."""

    pending = False

    def record(self, stream):
        self.pending = True

    def synchronize(self):
        self.pending = False


@pytest.fixture(scope="session")
def flashinfer_modules(tmp_path_factory):
    """The adapter's `modules`. FlashInfer makes its cache folder on import, so that is moved first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path_factory.mktemp("flashinfer")))
        patch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0")
        pytest.importorskip("flashinfer", reason="not run: needs tests/requirements-no-deps.txt")
        from mortice_attention_flashinfer import modules
    return modules


@pytest.fixture
def stand_ins(flashinfer_modules, monkeypatch):
    """Replace compiling and CUDA's own calls."""
    from flashinfer.jit.core import JitSpec

    monkeypatch.setattr(JitSpec, "build_and_load", lambda recipe: StandIn(recipe))
    monkeypatch.setattr(flashinfer_modules, "_loaded", {})
    card = SimpleNamespace(multi_processor_count=MULTIPROCESSORS)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "Event", Event)

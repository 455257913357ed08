"""The reference against transformers' eager attention, with transformers' own masks and slopes."""

import pytest
import torch
import transformers
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from mortice.plugin import AttentionLayer
from mortice.plugin.reference import alibi_slopes, attend
from mortice.plugin.trial import draw, relative_error
from mortice_conformance.case import geometry

TOKENS, HEADS, KV_HEADS, DIM = 23, 6, 2, 16
SIZES = {
    "vocab_size": 32,
    "hidden_size": HEADS * DIM,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "initializer_range": 0.15,
}
GROUPED = SIZES | {"num_key_value_heads": KV_HEADS, "head_dim": DIM, "intermediate_size": 16}


def run(config):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        model(inputs_embeds=draw(1, 1, TOKENS, HEADS * DIM), use_cache=False)


def assert_same(q, k, v, out, spec, layer):
    assert relative_error(attend(q, k, v, spec, layer)[0], out) < 1e-5
    # The last queries alone, as after a cached prefix.
    assert relative_error(attend(q[-4:], k, v, spec, layer)[0], out[-4:]) < 1e-5


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {}, {}),
        ("mistral", {"sliding_window": 7}, {"window": 7}),
        (
            "gemma2",
            {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9, "sliding_window": 8},
            {"soft_cap": 1.5, "scale": 1 / 3, "window": 8},
        ),
        (
            "gpt_oss",
            {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
            {"sinks": True, "window": 5},
        ),
    ],
)
def test_attention_equals_a_real_layers(monkeypatch, family, config, settings):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    eager, calls = module.eager_attention_forward, []

    def spy(attention, q, k, v, *args, **kwargs):
        out, weights = eager(attention, q, k, v, *args, **kwargs)
        calls.append((attention, *(x[0].transpose(0, 1) for x in (q, k, v)), out[0]))
        return out, weights

    monkeypatch.setattr(module, "eager_attention_forward", spy)
    run(transformers.AutoConfig.for_model(family, **GROUPED, **config))
    ((attention, *tensors),) = calls
    spec = geometry(head_dim=DIM, group=HEADS // KV_HEADS, kv_heads=KV_HEADS, **settings)
    assert_same(*tensors, spec, AttentionLayer(sinks=attention.sinks.detach() if spec.sinks else None))


def test_alibi_equals_blooms():
    linears = []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: (
            linears.append((inputs[0], output)) if isinstance(module, torch.nn.Linear) else None
        )
    ):
        run(transformers.AutoConfig.for_model("bloom", **SIZES))
    (_, projected), (attended, _) = linears[:2]
    q, k, v = projected.view(TOKENS, HEADS, 3, DIM).unbind(2)
    spec = geometry(head_dim=DIM, group=1, kv_heads=HEADS, alibi=True)
    layer = AttentionLayer(alibi_slopes=alibi_slopes(HEADS))
    assert_same(q, k, v, attended.view(TOKENS, HEADS, DIM), spec, layer)


@pytest.mark.parametrize("heads", [1, 2, 6, 12, 16, 40, 71, 112])
def test_slopes_equal_blooms(heads):
    theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    torch.testing.assert_close(alibi_slopes(heads), theirs, rtol=1e-5, atol=0)


def test_log_sum_exp_merges_a_non_causal_prefix_with_the_rest():
    """What shared-prefix attention does with it. The sink counts in one part only."""
    q, k, v = draw(1, 5, 4, 64), draw(2, 30, 2, 64), draw(3, 30, 2, 64)
    spec, layer = geometry(sinks=True), AttentionLayer(sinks=draw(4, 4))
    whole, whole_lse = attend(q, k, v, spec, layer)
    prefix, prefix_lse = attend(q, k[:20], v[:20], geometry(causal=False), AttentionLayer())
    rest, rest_lse = attend(q, k[20:], v[20:], spec, layer)
    torch.testing.assert_close(torch.logaddexp(prefix_lse, rest_lse), whole_lse)
    shares = [(lse - whole_lse).exp()[..., None] for lse in (prefix_lse, rest_lse)]
    torch.testing.assert_close(shares[0] * prefix + shares[1] * rest, whole)

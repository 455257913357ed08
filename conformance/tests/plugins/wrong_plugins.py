"""A right kernel in small steps, and wrong ones that each change one step.

`CATCHES` names the cases that must catch each, so a topic that stops doing its job shows.
"""

import os
import signal
import time
from dataclasses import replace

import torch

from mortice.plugin import ANY, AttentionBackend, Capabilities, Feature, Library, Support, Tool, hookimpl
from mortice.plugin.reference import alibi_slopes

SUPPORT = Support(
    device_type="cpu",
    dtypes=("float32", "bfloat16", "float16"),
    head_dims=ANY,
    group_sizes=ANY,
    page_sizes=ANY,
    features=tuple(Feature),
)
EVERYTHING = Capabilities(supports=(SUPPORT,), key_order=(2, 0, 3, 1), value_order=(0, 2, 1, 3))
BACKENDS = {}
CATCHES = {}


def declaring(**changes):
    return replace(EVERYTHING, supports=(replace(SUPPORT, **changes),))


def plugin(name, capabilities=EVERYTHING, caught_by=None, kind=AttentionBackend):
    def register(kernel):
        BACKENDS[name] = kind(
            name=name, contract_version=1, capabilities=capabilities, priority=lambda _: None, factory=kernel
        )
        if caught_by:
            CATCHES[name] = caught_by
        return kernel

    return register


@hookimpl
def mortice_attention_backends():
    return BACKENDS.values()


@plugin("right")
class Right:
    def __init__(self, spec, limits):
        self.spec, self.limits = spec, limits

    def plan(self, batch):
        self.offsets, self.lengths, self.table = batch.query_offsets, batch.kv_lengths, batch.page_table

    def run(self, q, k_cache, v_cache, layer, out, lse=None):
        for i, length in enumerate(self.lengths.tolist()):
            rows = slice(*self.offsets[i : i + 2].tolist())
            queries = self.query_positions(rows.stop - rows.start, length)
            keys = self.key_positions(int(queries[0]), length)
            k = self.read(k_cache, i, keys) * layer.key_scale
            v = self.read(v_cache, i, keys) * layer.value_scale
            age = queries[:, None] - keys
            scores = self.adjust(self.products(q[rows], k) * self.spec.scale, age, layer)
            weights, total = self.softmax(scores.masked_fill(~self.visible(age), -torch.inf), layer.sinks)
            out[rows] = self.mix(weights, v)
            if lse is not None:
                lse[rows] = total.T

    def query_positions(self, count, length):
        return torch.arange(length - count, length)

    def key_positions(self, first_query, length):
        return torch.arange(max(0, first_query + 1 - self.spec.window) if self.spec.window else 0, length)

    def pages(self, sequence, positions):
        return self.table[sequence, positions // self.spec.page_size].long()

    def read(self, cache, sequence, positions):
        """[keys, query heads, head dim]."""
        return self.spread(cache[self.pages(sequence, positions), positions % self.spec.page_size].float())

    def spread(self, x):
        return x.repeat_interleave(self.spec.group_size, dim=1)

    def products(self, q, k):
        return torch.einsum("qhd,khd->hqk", q.float(), k)

    def adjust(self, scores, age, layer):
        return self.bias(self.cap(scores), age, layer.alibi_slopes)

    def cap(self, scores):
        return self.spec.soft_cap * torch.tanh(scores / self.spec.soft_cap) if self.spec.soft_cap else scores

    def bias(self, scores, age, slopes):
        return scores if slopes is None else scores - slopes[:, None, None] * age

    def visible(self, age):
        return ((age >= 0) & (age < (self.spec.window or 2**30))) | (not self.spec.causal)

    def softmax(self, scores, sinks):
        count = scores.shape[-1]
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], dim=-1)
        return scores.softmax(-1)[..., :count], scores.logsumexp(-1)

    def mix(self, weights, v):
        return torch.einsum("hqk,khd->qhd", weights, v)


def misreading(name, caught_by, change):
    """A right kernel for a spec that is slightly other than the one asked for."""
    plugin(name, caught_by=caught_by)(lambda spec, limits: Right(replace(spec, **change(spec)), limits))


misreading("window-one-short", "window/100-*/bfloat16", lambda spec: {"window": spec.window - 1})
misreading("window-ignored", "window", lambda spec: {"window": None})
misreading("soft-cap-ignored", "soft-cap/*/bfloat16", lambda spec: {"soft_cap": None})
misreading("wide-soft-cap-ignored", "model/gemma-2-*", lambda spec: {"soft_cap": None})
misreading("scale-ignored", "scale", lambda spec: {"scale": spec.head_dim**-0.5})
misreading("always-causal", "non-causal", lambda spec: {"causal": True})


@plugin("window-one-long", caught_by="window/*-prefill/bfloat16")
class WindowOneLong(Right):
    """Reads no poison: only later queries see a key too many."""

    def visible(self, age):
        return (age >= 0) & (age <= self.spec.window)


@plugin("mask-from-the-top-left", caught_by="cached-prefix")
class TopLeft(Right):
    def query_positions(self, count, length):
        return torch.arange(count) if count > 1 else super().query_positions(count, length)


@plugin("short-queries-unmasked", caught_by="verify")
class ShortQueriesUnmasked(Right):
    def visible(self, age):
        return super().visible(age) | (len(age) <= 4)


@plugin("groups-interleaved", caught_by="group")
class GroupsInterleaved(Right):
    def spread(self, x):
        return x.repeat(1, self.spec.group_size, 1)


@plugin("group-by-shift", caught_by="group/7-*")
class GroupByShift(Right):
    def spread(self, x):
        shift = (self.spec.group_size - 1).bit_length()
        return x[:, torch.arange(self.spec.num_heads) >> shift]


@plugin("head-dim-in-32s", caught_by="head-dim")
class HeadDimIn32s(Right):
    def products(self, q, k):
        whole = self.spec.head_dim // 32 * 32
        return super().products(q[..., :whole], k[..., :whole])


@plugin("reads-past-the-length", caught_by="decode")
@plugin("reads-past-and-says-so", replace(EVERYTHING, needs_finite_cache=True))
class ReadsPastTheLength(Right):
    """Masks the scores of the last page's tail, and multiplies its values by zero."""

    def key_positions(self, first_query, length):
        return super().key_positions(first_query, length + -length % self.spec.page_size)


@plugin("attends-past-the-length", replace(EVERYTHING, needs_finite_cache=True), caught_by="non-causal")
class AttendsPastTheLength(ReadsPastTheLength):
    """Relies on the causal mask to hide the tail."""


@plugin("reads-behind-the-window", caught_by="window")
class ReadsBehindTheWindow(Right):
    def key_positions(self, first_query, length):
        first = int(super().key_positions(first_query, length)[0])
        return torch.arange(first - first % self.spec.page_size, length)


@plugin("pages-in-a-row", caught_by="decode")
class PagesInARow(Right):
    def pages(self, sequence, positions):
        return (self.table[sequence, 0] + positions // self.spec.page_size) % (self.table.max() + 1)


@plugin("table-taken-for-dense", caught_by="decode")
class TableTakenForDense(Right):
    def plan(self, batch):
        super().plan(batch)
        self.table = self.table.as_strided(self.table.shape, (self.table.shape[1], 1))


@plugin("pages-have-one-owner", caught_by="shared-pages")
class PagesHaveOneOwner(Right):
    def pages(self, sequence, positions):
        pages = super().pages(sequence, positions)
        return pages.masked_fill(torch.isin(pages, self.table[:sequence]), 0)


@plugin("offsets-in-32-bits", caught_by="memory/offsets-*/float16")
class OffsetsIn32Bits(Right):
    def pages(self, sequence, positions):
        page_elements = self.spec.page_size * self.spec.num_kv_heads * self.spec.head_dim
        return super().pages(sequence, positions) * page_elements % 2**31 // page_elements


@plugin("keys-beyond-4096-dropped", caught_by="decode/one-long")
class LongKeysDropped(Right):
    def key_positions(self, first_query, length):
        return super().key_positions(first_query, length)[:4096]


@plugin("slopes-of-its-own", caught_by="alibi")
class OwnSlopes(Right):
    def bias(self, scores, age, slopes):
        return super().bias(scores, age, alibi_slopes(self.spec.num_heads))


@plugin("alibi-by-key-position", caught_by="pair/alibi+lse-*")
class AlibiByKeyPosition(Right):
    """BLOOM's form, which shifts each row by a constant that only a sink or log-sum-exp shows."""

    def bias(self, scores, age, slopes):
        return super().bias(scores, age[-1:], slopes)


@plugin("cap-after-alibi", caught_by="pair/soft-cap+alibi-*")
class CapAfterAlibi(Right):
    def adjust(self, scores, age, layer):
        return self.cap(self.bias(scores, age, layer.alibi_slopes))


@plugin("tanh-by-exp", caught_by="large-logits/soft-cap-*")
class TanhByExp(Right):
    def cap(self, scores):
        doubled = torch.exp(2 * scores / self.spec.soft_cap)
        return self.spec.soft_cap * (doubled - 1) / (doubled + 1)


@plugin("sinks-ignored", caught_by="sinks")
class SinksIgnored(Right):
    def softmax(self, scores, sinks):
        return super().softmax(scores, None)


@plugin("sink-in-every-split", caught_by="sinks/long")
class SinkInEverySplit(Right):
    def softmax(self, scores, sinks):
        return super().softmax(scores, sinks + torch.tensor(-(-scores.shape[-1] // 512)).log())


@plugin("lse-in-base-2", caught_by="lse")
class LseInBase2(Right):
    def softmax(self, scores, sinks):
        weights, total = super().softmax(scores, sinks)
        return weights, total / torch.tensor(2).log()


@plugin("maximum-not-subtracted", caught_by="large-logits/exp-*")
class NaiveSoftmax(Right):
    def softmax(self, scores, sinks):
        return scores.exp() / scores.exp().sum(-1, keepdim=True), None


@plugin("products-in-16-bits", caught_by="large-logits/product-*/float16")
class ProductsIn16Bits(Right):
    def products(self, q, k):
        return super().products(q, k).to(q.dtype).float()


@plugin("float32-as-tf32", caught_by="prefill/*/float32")
class Tf32(Right):
    def mix(self, weights, v):
        return super().mix(weights.half().float(), v)


@plugin("float32-queries-as-bfloat16", caught_by="precision")
class QueriesAsBfloat16(Right):
    def products(self, q, k):
        return super().products(q.bfloat16(), k)


@plugin("float32-cache-as-float16", caught_by="precision/*/float32")
class CacheAsFloat16(Right):
    def spread(self, x):
        return super().spread(x.half().float())


@plugin("fp8-scales-swapped", caught_by="fp8-cache")
class ScalesSwapped(Right):
    def run(self, q, k_cache, v_cache, layer, out, lse=None):
        swapped = replace(layer, key_scale=layer.value_scale, value_scale=layer.key_scale)
        super().run(q, k_cache, v_cache, swapped, out, lse)


@plugin("queries-taken-for-dense", caught_by="prefill")
class QueriesTakenForDense(Right):
    def run(self, q, *others):
        super().run(q.as_strided(q.shape, q.contiguous().stride()), *others)


@plugin("cleans-the-cache", caught_by="decode")
class CleansTheCache(Right):
    def run(self, q, k_cache, v_cache, *others):
        super().run(q, k_cache, v_cache.nan_to_num_(), *others)


@plugin("writes-a-row-too-many", caught_by="prefill")
class WritesARowTooMany(Right):
    def run(self, q, k_cache, v_cache, layer, out, lse=None):
        out.as_strided((len(out) + 1, *out.shape[1:]), out.stride()).zero_()
        super().run(q, k_cache, v_cache, layer, out, lse)


@plugin("plan-kept-for-the-same-shape", caught_by="steps")
class StalePlan(Right):
    lengths = ()

    def plan(self, batch):
        if len(batch.kv_lengths) != len(self.lengths):
            self.offsets, self.lengths = batch.query_offsets.clone(), batch.kv_lengths.clone()
            self.table = batch.page_table.clone()


@plugin("first-layer-kept", caught_by="layers")
class FirstLayerKept(Right):
    def run(self, q, k_cache, v_cache, layer, *others):
        super().run(q, k_cache, v_cache, self.__dict__.setdefault("layer", layer), *others)


@plugin("host-arrays-kept", caught_by="memory/host-arrays-*")
class HostArraysKept(Right):
    def plan(self, batch):
        super().plan(batch)
        self.table = torch.from_numpy(batch.host_page_table)


@plugin("claims-a-rare-head-dim", declaring(head_dims=(64, 136)), caught_by="declared")
class ClaimsARareHeadDim(Right):
    def products(self, q, k):
        return super().products(q[..., :128], k[..., :128])


@plugin("claims-any-page-size", caught_by="declared")
class ClaimsAnyPageSize(Right):
    def pages(self, sequence, positions):
        return self.table[sequence, positions >> (self.spec.page_size - 1).bit_length()].long()


class Unguarded(AttentionBackend):
    def create(self, spec, limits):
        return self.factory(spec, limits)


plugin("refuses-nothing", declaring(features=()), caught_by="sinks", kind=Unguarded)(Right)


# These are not about numbers: the runner's tests use them.

ONLY_PLAIN = declaring(features=(), dtypes=("float32",), head_dims=(64,), page_sizes=range(96, 300, 96))
plugin("narrow", ONLY_PLAIN)(Right)
plugin("for-a-gpu", replace(declaring(device_type="cuda", compute_capabilities=(90,)), cuda_graphs=True))(
    Right
)
plugin("lacks-a-library", replace(EVERYTHING, requires=(Library("mortice-absent-library"),)))(Right)
plugin("lacks-a-tool", replace(EVERYTHING, requires=(Tool("mortice-absent-compiler"),)))(Right)


@plugin("unruly")
class Unruly(Right):
    """Misbehaves as its options say, for a GQA group of 3 alone."""

    def __init__(self, spec, limits):
        super().__init__(spec, limits)
        self.misbehave("create")

    def plan(self, batch):
        self.misbehave("plan")
        super().plan(batch)

    def misbehave(self, where):
        print("chatter from a plugin")
        match self.limits.options.get(where) if self.spec.group_size == 3 else None:
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "exit":
                os._exit(0)
            case "sleep":
                time.sleep(60)
            case "spin":
                until = time.monotonic() + 2.5
                while time.monotonic() < until:
                    pass
            case "poison":
                Unruly.plan = None
                raise RuntimeError("CUDA error: no kernel image is available\nand more lines")
            case str(message):
                raise RuntimeError(message)


plugin("<i>[red]marked-up")(Unruly)

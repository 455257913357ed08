"""Holds tuned ops against the reference, on a model's own geometry. The probe and the tests share it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mortice.ops.layers import Norm
from mortice.ops.quantized import Quantized
from mortice.ops.reference import NOT_FINITE, TorchOps
from mortice.plugin import DType, ModelDescription
from mortice.plugin.trial import TOLERANCE, relative_error

ROW_COUNTS = (1, 5, 40, 70)
OUTPUTS = 200
"""Weights keep their true width but are cut to this many rows, so that the check is quick."""
Comparison = tuple[str, Tensor, Tensor]


def first_fault(
    ops: TorchOps,
    model: ModelDescription,
    dtype: DType,
    caches: tuple[Tensor, Tensor],
    quantized: bool = False,
) -> str | None:
    """What `ops` gets wrong, or `None`. `caches` are scratch, of at least 70 slots."""
    check = _Check(ops, model)
    for rows in ROW_COUNTS:
        for name, got, expected in (
            *check.linears(rows),
            *(check.quantized(rows) if quantized else ()),
            *check.rope_and_cache(rows, *caches),
            *check.merge(rows, caches[0].shape[3]),
        ):
            allowed = 0.07 if got.dtype.itemsize == 1 else TOLERANCE[dtype]
            if got.shape != expected.shape or (error := relative_error(got, expected)) == math.inf:
                return f"its {name} of {rows} rows is misshapen or not finite"
            if error > allowed:
                return f"its {name} of {rows} rows is off by {error:.2g}, where {allowed:.2g} is allowed"
    return check.penalty_fault() or check.mask_fault() or check.sampling_fault()


class _Check:
    def __init__(self, ops: TorchOps, model: ModelDescription) -> None:
        self.ops, self.model = ops, model
        self.exact = TorchOps(torch.float32, "cpu")
        self.generator = torch.Generator().manual_seed(0)

    def draw(self, *shape: int, scale: float = 1.0) -> Tensor:
        """float32 values that the ops' dtype holds exactly."""
        return (torch.randn(shape, generator=self.generator) * scale).to(self.ops.dtype).float()

    def there(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return x.to(self.ops.device, dtype, copy=True)

    def norms(self, size: int, bias: bool) -> tuple[Norm, Norm]:
        """One norm, for the tuned ops and for the reference."""
        norm = Norm(1 + self.draw(size, scale=0.2), self.model.norm_eps, self.draw(size) if bias else None)
        return Norm(
            self.there(norm.weight), norm.eps, None if norm.bias is None else self.there(norm.bias)
        ), norm

    def linears(self, rows: int) -> Iterator[Comparison]:
        ops, exact, model = self.ops, self.exact, self.model
        residual = self.draw(rows, model.hidden_size) + 0.25
        tuned_norm, norm = self.norms(model.hidden_size, bias=model.norm == "layer")
        if model.names.embedding_norm:
            yield "norm", ops.norm(self.there(residual), tuned_norm), exact.norm(residual, norm)
        if model.names.attention_out_norm or model.names.mlp_out_norm:
            x = self.draw(rows, model.hidden_size)
            ops.norm_add(self.there(x, ops.dtype), tuned_norm, got := self.there(residual))
            yield "added norm", got, residual + exact.norm(x, norm)

        gated = model.names.gate is not None
        for name, activation, factor, part in (
            ("projection", None, 1, "qkv"),
            ("MLP input", model.activation, 1 + gated, "mlp"),
        ):
            weight = self.draw(factor * OUTPUTS, model.hidden_size, scale=model.hidden_size**-0.5)
            parts = weight, self.draw(len(weight)) if part in model.biases else None, activation, factor == 2
            got = ops.linear(self.there(residual), ops.pack(*parts), tuned_norm)
            yield name, got, exact.linear(residual, exact.pack(*parts), norm)

        # A CPU stores bfloat16 numbers in another form, unless many are zero.
        weight = self.draw(OUTPUTS, model.hidden_size, scale=model.hidden_size**-0.5).bfloat16().float()
        head, tokens = ops.pack(weight), torch.randint(OUTPUTS, (rows,), generator=self.generator).int()
        yield "embedding", ops.embed(self.there(tokens), head, 3.0), weight[tokens] * 3
        got = ops.logits(self.there(residual), head, tuned_norm)
        yield "output head", got, exact.logits(residual, exact.pack(weight), norm)

        for size, part in (model.num_heads * model.head_dim, "attention_out"), (model.mlp_size, "mlp"):
            x, total = self.draw(rows, size), self.draw(rows, OUTPUTS)
            plain = (
                self.draw(OUTPUTS, size, scale=size**-0.5),
                self.draw(OUTPUTS) if part in model.biases else None,
            )
            plain[0][0, ::2] = 0
            layer, expected = ops.pack(*plain), exact.linear(x, exact.pack(*plain))
            yield "plain projection", ops.linear(self.there(x, ops.dtype), layer), expected
            ops.linear_add(self.there(x, ops.dtype), layer, got := self.there(total))
            yield "residual projection", got, total + expected

    def quantized(self, rows: int) -> Iterator[Comparison]:
        ops, exact, size, generator = self.ops, self.exact, self.model.hidden_size, self.generator
        tuned_norm, norm = self.norms(size, bias=self.model.norm == "layer")
        in_order, table = torch.arange(size) // 64, torch.linspace(-8, 8, 16).round_(decimals=1)
        shuffled = in_order[torch.randperm(size, generator=generator)]
        for name, bits, groups, values in (
            ("8-bit", 8, in_order, None),
            ("reordered 4-bit", 4, shuffled, None),
            ("tabled 4-bit", 4, in_order, table),
            ("byte-tabled 4-bit", 4, in_order, torch.linspace(-128, 127, 16) / 128),
        ):
            shape = OUTPUTS, int(groups.max()) + 1
            codes = torch.randint(2**bits, (OUTPUTS, size), generator=generator).byte()
            zeros = (torch.randint(-2, 3, shape, generator=generator) + 2 ** (bits - 1)) * (values is None)
            scales = self.draw(*shape, scale=4 * size**-0.5) / 2**bits
            weight, x = Quantized(bits, codes, scales, zeros.byte(), groups, values), self.draw(rows, size)
            if bits == 8:
                total = self.draw(rows, OUTPUTS)
                ops.linear_add(self.there(x, ops.dtype), ops.pack(weight), got := self.there(total))
                yield f"{name} projection", got, total + x @ weight.dense().T
            else:
                parts = self.draw(OUTPUTS), self.model.activation, values is None
                got = ops.linear(self.there(x), ops.pack(weight, *parts), tuned_norm)
                yield f"{name} MLP input", got, exact.linear(x, exact.pack(weight.dense(), *parts), norm)

    def merge(self, rows: int, head_dim: int) -> Iterator[Comparison]:
        (out, other), (lse, other_lse) = self.draw(2, rows, 3, head_dim), self.draw(2, rows, 3, scale=3)
        got, theirs = self.there(out, self.ops.dtype), self.there(other, self.ops.dtype)
        self.ops.merge(got, self.there(lse), theirs, self.there(other_lse))
        shares = torch.stack([lse, other_lse]).softmax(dim=0)[..., None]
        yield "merge", got, out * shares[0] + other * shares[1]

    def penalty_fault(self) -> str | None:
        logits, bias = self.draw(2, 3, self.model.vocab_size)
        seen = torch.randint(-900, 7, bias.shape, generator=self.generator).clamp_(min=0).float()
        tables = torch.tensor([[2, 0], [0, 1]], dtype=torch.int32), seen, bias, self.draw(3, 3).abs() + 0.5
        self.ops.penalise(got := self.there(logits), *map(self.there, tables))
        self.exact.penalise(logits, *tables)
        return None if torch.allclose(got.cpu(), logits, atol=1e-4) else "its penalties are wrong"

    def mask_fault(self) -> str | None:
        logits, rows = self.draw(3, self.model.vocab_size), torch.tensor([2, 0], dtype=torch.int32)
        allowed = torch.randint(
            -(2**31), 2**31, (2, -(-logits.shape[1] // 32)), generator=self.generator
        ).int()
        allowed[0, ::2], allowed[1, ::3] = 0, -1
        self.ops.forbid(got := self.there(logits), self.there(rows), self.there(allowed))
        self.exact.forbid(logits, rows, allowed)
        return None if torch.equal(got.cpu(), logits) else "its mask forbids the wrong tokens"

    def rope_and_cache(self, rows: int, k_cache: Tensor, v_cache: Tensor) -> Iterator[Comparison]:
        model = self.model
        pages, page_size, kv_heads, head_dim = k_cache.shape
        qkv = self.draw(rows, (model.num_heads + 2 * kv_heads) * head_dim)
        slots = torch.randperm(pages * page_size, generator=self.generator)[:rows].int()
        positions = torch.randint(64, (rows,), generator=self.generator).int()
        rope = self.draw(64, head_dim) if model.rope else None
        tuned_norms = norms = None
        if model.names.query_norm:
            tuned_norms, norms = zip(self.norms(head_dim, False), self.norms(head_dim, False), strict=True)
        got = self.there(qkv, self.ops.dtype)
        tuned_rope = None if rope is None else self.there(rope)
        self.ops.rope_and_cache(
            got,
            self.there(positions),
            tuned_rope,
            tuned_norms,
            self.there(slots),
            k_cache.zero_(),
            v_cache.zero_(),
        )
        keys, values = torch.zeros(k_cache.shape), torch.zeros(v_cache.shape)
        self.exact.rope_and_cache(qkv, positions, rope, norms, slots, keys, values)
        width = model.num_heads * head_dim
        yield "rotation", got[:, :width], qkv[:, :width]
        yield "key write", k_cache, keys
        yield "value write", v_cache, values

    def sampling_fault(self) -> str | None:
        # temperature, top-k, top-p, min-p
        settings = [
            (0, 0, 1, 0),
            (1, 0, 1, 0),
            (0.7, 5, 1, 0),
            (1, 0, 0.8, 0),
            (1.5, 0, 1, 0.1),
            (2, 9, 0.9, 0.05),
        ]
        rows, vocabulary = len(settings) + 1, self.model.vocab_size
        uniform = torch.rand(rows, 1, generator=self.generator)
        controls = torch.cat([torch.tensor([*settings, settings[0]]), uniform], dim=1)
        # A few likely tokens on a remote floor, so that rounding cannot move a draw to a neighbour.
        likely = torch.randperm(vocabulary, generator=self.generator)[:20].sort().values
        few = torch.randn(rows, len(likely), generator=self.generator)
        few[-1, -1] = math.nan
        logits = torch.full((rows, vocabulary), -100.0).index_copy(1, likely, few)
        for all_greedy in False, True:
            if all_greedy:
                controls[:, 0] = 0
            expected = [*likely[self.exact.sample(few, controls, all_greedy)[:-1]].tolist(), NOT_FINITE]
            if (
                got := self.ops.sample(self.there(logits), self.there(controls), all_greedy).tolist()
            ) != expected:
                return f"it sampled {got} where the reference sampled {expected}"
        return None

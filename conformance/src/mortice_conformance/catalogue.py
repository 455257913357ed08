"""The cases that every plugin meets.

Features are tested at head dim 64, and head dims without features, because some libraries compile
for a minute for each combination. The `model` topic has the combinations that real models use.
"""

from collections.abc import Iterator
from functools import cache
from itertools import combinations
from typing import get_args

from mortice.plugin import AttentionSpec, DType, Feature
from mortice_conformance.case import NEED_POSITIONS, Case, Lengths, Scenario, Twist, geometry

DTYPES: tuple[DType, ...] = get_args(DType)
PLAIN = geometry()
EDGES = (15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)
"""Lengths on either side of the usual pages and tiles."""


def decode(*keys: int) -> Lengths:
    return tuple((1, count) for count in keys)


def prefill(*keys: int) -> Lengths:
    return tuple((count, count) for count in keys)


DECODE = decode(70, 1, 64, 33, 200)
MIXED: Lengths = ((1, 70), (19, 19), (5, 133), (1, 1), (34, 100), (1, 64))
SHAPES: dict[str, Lengths] = {
    "decode": DECODE,
    "mixed": MIXED,
    "prefill": prefill(140, 7),
    "cached-prefix": ((70, 198), (9, 50)),
    "verify": ((4, 66), (4, 4), (4, 130)),
    # Long enough that a kernel splits the keys among programs and merges their results.
    "long": (*decode(1500, 3), (3, 700)),
}
STEPS = (MIXED, decode(300, 20), ((40, 90), (2, 2)), decode(5, 310), decode(65, 17, 2, 129, 1, 40, 9), MIXED)
# As in the engine, each size is captured on tiny sequences, and eager steps come between replays.
GRAPH_STEPS = (
    decode(1, 1, 1, 1),
    decode(1, 1),
    decode(70, 3, 129, 16),
    decode(1100, 17),
    MIXED,
    decode(2, 600, 33, 64),
    decode(5, 40),
)


def slug(*features: Feature) -> str:
    return "+".join(feature.name.lower().replace("_", "-") for feature in features) or "plain"


def _shaped(name: str, spec: AttentionSpec, *shapes: str) -> Iterator[Scenario]:
    """By default decode and mixed, since libraries have a kernel of their own for pure decode."""
    for shape in shapes or ("decode", "mixed"):
        yield Scenario(f"{name}-{shape}", spec, (SHAPES[shape],))


def _batches() -> Iterator[Scenario]:
    batches: dict[str, Lengths] = {
        **{f"prefill/{keys}": prefill(keys) for keys in (1, 2, 16, 17, 32, 33, 64, 65, 129, 300)},
        "prefill/ragged": prefill(31, 1, 63, 15, 2),
        "cached-prefix/ends-on-a-page-edge": ((16, 32), (32, 64), (64, 128), (7, 71)),
        "cached-prefix/ends-inside-a-page": ((20, 35), (3, 34), (40, 103), (2, 65)),
        "cached-prefix/one-key": ((33, 34),),
        "cached-prefix/long-prefix": ((20, 1100),),
        "cached-prefix/long-chunk": ((150, 407),),
        "decode/page-edges": decode(*EDGES),
        "decode/one-long": decode(4100),
        "decode/long-and-short": decode(2, 2049, 1, 513, 256),
        "decode/70-sequences": decode(*(1 + 7 * i % 45 for i in range(70))),
        **{f"verify/{n}-queries": ((n, n), (n, 33), (n, 64), (n, 130)) for n in (2, 3, 5, 8)},
        "verify/ragged": ((3, 17), (1, 40), (6, 65), (2, 129)),
        "verify/long": ((4, 1026), (4, 9)),
        "mixed/decode-first": (*decode(90, 17), (3, 50), (45, 45)),
        "mixed/prefill-first": ((45, 45), (3, 50), *decode(17, 90)),
        "mixed/interleaved": MIXED,
        # As many queries as two for each sequence, but not two each.
        "mixed/looks-uniform": ((1, 40), (3, 40), (2, 40)),
    }
    for name, lengths in batches.items():
        yield Scenario(name, PLAIN, (lengths,))


def _geometries() -> Iterator[Scenario]:
    for head_dim in (32, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256, 512):
        yield from _shaped(f"head-dim/{head_dim}", geometry(head_dim=head_dim))
    for group in (*range(1, 9), 16):
        yield from _shaped(f"group/{group}", geometry(group=group))
    for kv_heads in (1, 3, 8):
        yield from _shaped(f"kv-heads/{kv_heads}", geometry(kv_heads=kv_heads))


def _windows() -> Iterator[Scenario]:
    for window in (1, 16, 17, 32, 33, 63, 64, 100):
        spec = geometry(window=window)
        around = [keys for keys in (window - 1, window, window + 1) if keys]
        yield Scenario(f"window/{window}-edge-decode", spec, (decode(*around, window + 64, window + 143),))
        chunks = (*prefill(*around), (2, window + 64), (21, window + 150))
        yield Scenario(f"window/{window}-edge-prefill", spec, (chunks,))
    yield from _shaped("window/600", geometry(window=600), "long")
    yield from _shaped("window/wider-than-any-sequence", geometry(window=131072))


def _features() -> Iterator[Scenario]:
    for feature in Feature:
        for shape, lengths in SHAPES.items():
            yield Scenario(f"{slug(feature)}/{shape}", geometry(feature), (lengths,))
    for pair in combinations(Feature, 2):
        if Feature.NON_CAUSAL not in pair or NEED_POSITIONS.isdisjoint(pair):
            yield from _shaped(f"pair/{slug(*pair)}", geometry(*pair))
    outnumbered = ((40, 3), (70, 64), (2, 1))
    yield Scenario("non-causal/more-queries-than-keys", geometry(Feature.NON_CAUSAL), (outnumbered,))
    yield from _shaped("alibi/six-heads", geometry(Feature.ALIBI, group=3))


def _numerics() -> Iterator[Scenario]:
    yield from _shaped("scale/0.05", geometry(scale=0.05))
    yield from _shaped("scale/0.3", geometry(scale=0.3))
    yield from _shaped("scale/0.3+soft-cap", geometry(Feature.SOFT_CAP, scale=0.3))
    # Scores beyond ±100, whose exponentials leave float32's range.
    yield from _shaped("large-logits/exp-overflows", geometry(scale=4.0), "decode", "mixed", "long")
    yield from _shaped("large-logits/soft-cap-saturates", geometry(Feature.SOFT_CAP, scale=16.0))
    # Products beyond 65,504 before scaling, and ordinary scores after it.
    for shape in ("decode", "mixed"):
        name = f"large-logits/product-overflows-{shape}"
        yield Scenario(name, geometry(scale=2**-16), (SHAPES[shape],), magnitude=128)


def _models() -> Iterator[Scenario]:
    """One or two KV heads of real layers, with windows cut short enough to be crossed."""
    models = {
        "llama-3": geometry(head_dim=128, group=4),
        "qwen-2": geometry(head_dim=128, group=7, kv_heads=1),
        "mistral": geometry(head_dim=128, group=4, window=48),
        "phi-3": geometry(head_dim=96, group=1, window=47),
        "gemma-2": geometry(head_dim=256, window=48, soft_cap=50.0),
        "gemma-3": geometry(head_dim=256, group=4, kv_heads=1, window=48),
        "mpt": geometry(Feature.ALIBI, head_dim=112, group=1),
        "gpt-oss": geometry(Feature.SINKS, group=8, kv_heads=1, window=48),
    }
    for name, spec in models.items():
        yield from _shaped(f"model/{name}", spec)


def _reuse() -> Iterator[Scenario]:
    for features in ((), (Feature.WINDOW,)):
        spec, name = geometry(*features), slug(*features)
        yield Scenario(f"steps/{name}", spec, STEPS)
        for shape, lengths in (("decode", decode(129, 150, 200)), ("mixed", ((1, 140), (30, 158), (4, 170)))):
            yield Scenario(f"shared-pages/{name}-{shape}", spec, (lengths,), shared_prefix=128)
    yield Scenario("layers/plain", PLAIN, (MIXED, DECODE), layers=2)
    for feature in (Feature.ALIBI, Feature.SINKS, Feature.FP8_CACHE):
        yield Scenario(f"layers/{slug(feature)}", geometry(feature), (MIXED, DECODE), layers=2)


def _graphs() -> Iterator[Scenario]:
    yield Scenario("graphs/two-layers", PLAIN, GRAPH_STEPS, layers=2)
    yield Scenario("graphs/group-7", geometry(head_dim=128, group=7, kv_heads=1), GRAPH_STEPS)
    for features in ((), *((feature,) for feature in Feature)):
        yield Scenario(f"graphs/{slug(*features)}", geometry(*features), GRAPH_STEPS)


def _cases(dtype: DType) -> Iterator[Case]:
    topics = (_batches, _geometries, _windows, _features, _numerics, _models, _reuse)
    named = {scenario.name: scenario for topic in topics for scenario in topic()}
    for name, scenario in named.items():
        yield Case(name, scenario, dtype)
    # Other inputs are so short that they would survive a cast to a narrower type.
    for shape in ("decode", "mixed"):
        name = f"precision/every-bit-{shape}"
        yield Case(name, Scenario(f"{name}-{dtype}", PLAIN, (SHAPES[shape],), exact_in=dtype), dtype)
    for size in (1, 8, 16, 32, 64, 128):
        for detail, name in (
            ("decode", "decode/page-edges"),
            ("mixed", "mixed/interleaved"),
            ("window", "window/33-edge-prefill"),
        ):
            yield Case(f"page-size/{size}-{detail}", named[name], dtype, page_size=size)
    for title, name, twist in (
        ("memory/dense-queries", "steps/plain", Twist.DENSE_QUERIES),
        ("memory/host-arrays-recycled-after-plan", "steps/plain", Twist.RECYCLED_HOST_ARRAYS),
        ("memory/offsets-past-2-to-the-31", "steps/plain", Twist.FAR_PAGES),
        ("memory/within-declared-workspace", "steps/plain", Twist.MEASURED_WORKSPACE),
        ("overlap/plain", "steps/plain", Twist.BUSY_DEVICE),
        ("overlap/window", "steps/window", Twist.BUSY_DEVICE),
    ):
        yield Case(title, named[name], dtype, twist=twist)
    for scenario in _graphs():
        yield Case(scenario.name, scenario, dtype, twist=Twist.GRAPHS)


@cache
def common_cases() -> tuple[Case, ...]:
    """A scenario's dtypes are neighbours, so that its inputs are drawn once."""
    return tuple(case for cases in zip(*map(_cases, DTYPES), strict=True) for case in cases)

"""The part of a model that one rank holds."""

from dataclasses import dataclass

from mortice.plugin import ModelDescription


@dataclass(frozen=True)
class Shard:
    heads: slice
    kv_heads: slice
    """Where there are fewer than ranks, several ranks have the same one."""
    mlp: slice
    vocabulary: slice
    """Every rank has as many rows, so the last ones may lie past the end."""

    @classmethod
    def of(cls, model: ModelDescription, rank: int, ranks: int) -> "Shard":
        def part(size: int) -> slice:
            return slice(size * rank // ranks, size * rank // ranks + max(1, size // ranks))

        vocabulary = part(-(-model.vocab_size // ranks) * ranks)
        return cls(part(model.num_heads), part(model.num_kv_heads), part(model.mlp_size), vocabulary)

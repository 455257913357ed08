"""What a model needs of one device's memory, and the context that the rest can hold."""

from bisect import bisect_right
from dataclasses import dataclass

from mortice.errors import MorticeError
from mortice.planning.groups import CacheGroup, pages_held
from mortice.planning.quantization import Quantization, layer_bits
from mortice.plugin import DTYPE_BYTES, AttentionSpec, Device, DType, ModelDescription

GPU_FRACTION = 0.9
UNBOUNDED_CONTEXT = 8192
"""The context of a model that sets no bound of its own."""
IMAGE_WORKSPACE = 2**30
"""For encoding one image, by estimate: SmolVLM takes up to 17 tiles of 1,024 patches at once."""
LOGIT_ROWS = 256
"""Prompt tokens that are scored at a time."""


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank."""

    free: int
    budget: int
    """What Mortice may use of that."""
    weights: int
    workspace: int
    bytes_per_token: int

    @property
    def cache_room(self) -> int:
        """Tokens that fit beside the weights and the workspace."""
        return max(0, self.budget - self.weights - self.workspace) // self.bytes_per_token


def weight_bytes(
    model: ModelDescription, spec: AttentionSpec, ranks: int, quantization: Quantization | None
) -> int:
    size = DTYPE_BYTES[spec.dtype]
    if model.parameters is not None:
        return model.parameters * size
    attention = 2 * (spec.num_heads + spec.num_kv_heads) * model.head_dim
    mlp = (3 if model.names.gate else 2) * model.mlp_size / ranks
    layers = model.num_layers * model.hidden_size * (attention + mlp)
    tables = (1 if model.tied_head else 2) * model.vocab_size * model.hidden_size / ranks
    return int(
        layers * layer_bits(model, quantization, 8 * size, ranks) / 8
        + (tables + model.image_parameters) * size
    )


def activation_bytes(model: ModelDescription, dtype: DType, ranks: int, tokens: int, sequences: int) -> int:
    """An estimate of a step's peak. On a GPU, the engine measures it."""
    per_token = 16 * model.hidden_size + 4 * DTYPE_BYTES[dtype] * model.mlp_size // ranks
    images = IMAGE_WORKSPACE if model.image_parameters else 0
    # Logits, their copies in the sampler, and each request's penalty counts and biases.
    return (
        images + tokens * per_token + 4 * model.vocab_size * (3 * max(sequences, LOGIT_ROWS) + 2 * sequences)
    )


def unpacking_bytes(model: ModelDescription, dtype: DType, ranks: int) -> int:
    """For a long prompt a GPU unpacks one quantised layer at a time, and its graphs keep room for another."""
    return 2 * (2 * model.mlp_size // ranks) * model.hidden_size * DTYPE_BYTES[dtype]


def budget(device: Device, fraction: float | None, committed: int, cache_is_given: bool) -> int:
    if fraction is not None:
        return int(device.memory * fraction)
    if cache_is_given:
        return device.memory
    if device.type == "cuda":
        return int(device.memory * GPU_FRACTION)
    return min(device.memory, (device.memory + committed) // 2)


@dataclass(frozen=True)
class Context:
    """What was asked of the cache. A value that the user gave is never reduced."""

    model_limit: int | None
    asked_length: int | None
    asked_cache: int | None
    max_sequences: int
    max_batch_tokens: int
    page_size: int
    groups: list[CacheGroup]

    @property
    def wanted_length(self) -> int:
        return self.asked_length or self.model_limit or UNBOUNDED_CONTEXT

    def pages(self, cache_tokens: int) -> int:
        """A cache's size counts the tokens that it holds while no window has left any behind."""
        return cache_tokens // self.page_size * len(self.groups)

    def pages_for(self, length: int) -> int:
        return sum(
            pages_held(length, one.window, self.page_size, self.max_batch_tokens) for one in self.groups
        )

    def longest(self, cache_tokens: int, bound: int) -> int:
        return bisect_right(range(1, bound + 1), self.pages(cache_tokens), key=self.pages_for)

    def fit(self, memory: Memory) -> tuple[int, int]:
        """The longest request and the cache's size, in tokens, or an error that says what to change."""
        wanted, page = self.wanted_length, self.page_size
        room = (memory.cache_room // page - 1) * page  # less the null page
        if self.model_limit and wanted > self.model_limit:
            raise MorticeError(
                f"--max-model-len {wanted} is longer than the model's {self.model_limit} positions."
            )
        if room <= 0:
            raise MorticeError(
                f"The weights ({gib(memory.weights)}) and workspace ({gib(memory.workspace)}) leave no room "
                f"for a cache in {gib(memory.budget)}: use more or larger devices, a narrower --dtype or "
                "quantised weights, or lower --max-batch-tokens and --max-sequences."
            )
        enough = self.max_sequences * -(-self.pages_for(wanted) // len(self.groups)) * page
        cache = -(-(self.asked_cache or 0) // page) * page or min(room, enough)
        if cache > room:
            raise MorticeError(
                f"--kv-cache-tokens {self.asked_cache} does not fit: memory holds {room} tokens."
            )
        longest = self.longest(cache, wanted)
        if self.asked_length and self.asked_length > longest:
            remedy = "--kv-cache-tokens" if self.asked_cache else "--memory-fraction"
            raise MorticeError(
                f"--max-model-len {wanted} exceeds the cache of {cache} tokens: lower it, or raise {remedy}."
            )
        return longest, cache

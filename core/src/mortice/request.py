"""What a caller asks for and gets back, whatever the interface."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, cast

from mortice.errors import RequestError

FinishReason = Literal["stop", "length"]
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024

_COLLECTIONS: tuple[tuple[str, Any, int], ...] = (
    ("stop", Collection, MAX_STOPS),
    ("stop_token_ids", Collection, 1024),
    ("logit_bias", Mapping, 4096),
)
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, 2**31 - 1),
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, -1, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
    "priority": (Integral, -(2**31), 2**31 - 1),
}


def _check_range(name: str, value: Any, kind: type, low: float, high: float) -> None:
    number = value if isinstance(value, kind) else math.nan
    if not low <= cast(float, number) <= high:
        noun = "an integer" if kind is Integral else "a number"
        raise RequestError(f"{name} must be {noun} from {low} to {high}, not {value!r:.40}.", name)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. What is left `None` comes from the checkpoint's `generation_config.json`."""

    max_tokens: int | None = None
    """If the checkpoint sets none either, the rest of the context."""
    fit_context: bool = False
    """Where `max_tokens` would not fit the context, stop at its end rather than refuse."""
    temperature: float | None = None
    """Under 1e-5 is greedy."""
    top_k: int | None = None
    """0 or -1 keeps every token."""
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    """Counts the prompt too, as transformers does. The other two count only the output, as OpenAI does."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None
    """Report each token's log-probability, before penalties and temperature, and this many alternatives."""
    prompt_logprobs: int | None = None
    stop: str | Sequence[str] = ()
    include_stop_str_in_output: bool = False
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    priority: int = 0
    """Lower is more urgent, under `--scheduler priority`."""
    json_schema: Mapping[str, Any] | str | None = None
    """The output is JSON that follows this schema. `regex` and `choice` are the other two constraints."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    cache_salt: str = ""
    """Requests share cached prefixes only if this is equal."""

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if (value := getattr(self, name)) is not None or name in (
                "presence_penalty",
                "frequency_penalty",
                "priority",
            ):
                _check_range(name, value, *limits)
        for name, kind, most in _COLLECTIONS:
            if not (name == "stop" and isinstance(self.stop, str)):
                value = getattr(self, name)
                if not isinstance(value, kind) or len(value) > most:
                    raise RequestError(
                        f"{name} must be a {kind.__name__.lower()} of at most {most} items.", name
                    )
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, Real, -100, 100)
        if not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in self.stop_strings):
            raise RequestError(f"stop takes strings of up to {MAX_STOP_LENGTH} characters.", "stop")
        if not isinstance(self.cache_salt, str) or len(self.cache_salt) > MAX_SALT_LENGTH:
            raise RequestError(f"cache_salt is a string of up to {MAX_SALT_LENGTH} characters.", "cache_salt")
        self._check_constraint()

    def _check_constraint(self) -> None:
        if sum(one is not None for one in (self.json_schema, self.regex, self.choice)) > 1:
            raise RequestError("Give only one of a JSON schema, a regex and a choice.")
        if not isinstance(self.json_schema, Mapping | str | None):
            raise RequestError("A JSON schema is an object, or the text of one.", "json_schema")
        if not isinstance(self.regex, str | None):
            raise RequestError("A regex is a string.", "regex")
        if self.choice is not None:
            options = self.choice if isinstance(self.choice, list | tuple) else ()
            if not options or not all(isinstance(option, str) and option for option in options):
                raise RequestError("choice is a list of one or more strings, none of them empty.", "choice")

    @property
    def is_constrained(self) -> bool:
        return any(one is not None for one in (self.json_schema, self.regex, self.choice))

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop != ""]


@dataclass(frozen=True, slots=True)
class Logprobs:
    """One position's log-probabilities."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest token ids and their log-probabilities, likeliest first."""


@dataclass(slots=True)
class Completion:
    """A request's output or, in a stream, the part of it that is new."""

    prompt_token_ids: Sequence[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """Includes the tokens that stopped the output, which `text` does not."""
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    """From the prompt's second token on: nothing predicts the first."""
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    """The one out of `stop` that ended the output."""
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""

    @classmethod
    def joined(cls, parts: Sequence["Completion"]) -> "Completion":
        whole = cls(parts[0].prompt_token_ids)
        for part in parts:
            whole.extend(part)
        return whole

    def extend(self, part: "Completion") -> None:
        self.text += part.text
        self.token_ids += part.token_ids
        self.logprobs += part.logprobs
        self.prompt_logprobs += part.prompt_logprobs
        self.finish_reason, self.cached_tokens = part.finish_reason, part.cached_tokens
        self.stop_string = part.stop_string

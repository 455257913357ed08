"""Checks a prompt and its parameters against the model, and fills in the defaults."""

import hashlib
import logging
import secrets
from collections.abc import Iterable, Sequence
from itertools import count
from operator import index
from typing import Any

from msgspec.structs import replace

from mortice.engine.messages import Request
from mortice.errors import MorticeError, RequestError
from mortice.request import SamplingParams

GREEDY_BELOW = 1e-5
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
UNHEEDED = (
    "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size", "min_new_tokens",
    "sequence_bias", "stop_strings", "forced_bos_token_id", "forced_eos_token_id",
)  # fmt: skip
log = logging.getLogger("mortice")


class Admission:
    def __init__(
        self,
        vocab_size: int,
        generation_config: dict[str, Any],
        eos_ids: Iterable[int | list[int] | None],
        max_input_tokens: int | None = None,
    ) -> None:
        """`eos_ids` is what each of the checkpoint's files says. Any of them ends a text."""
        self.vocab_size, self._max_input_tokens, self._ids = vocab_size, max_input_tokens, count()
        listed = [
            id for ids in eos_ids if ids is not None for id in (ids if isinstance(ids, list) else [ids])
        ]
        if wrong := [id for id in listed if not isinstance(id, int)]:
            raise MorticeError(f"The checkpoint's eos_token_id holds {wrong[0]!r}, which is no token id.")
        self.eos_ids = frozenset(listed)
        if unheeded := [name for name in UNHEEDED if generation_config.get(name)]:
            log.warning("generation_config.json sets %s, which Mortice does not apply.", ", ".join(unheeded))
        defaults = {name: generation_config.get(name, value) for name, value in NEUTRAL.items()}
        if generation_config.get("do_sample") is False:
            defaults["temperature"] = 0.0
        try:
            self._defaults = SamplingParams(max_tokens=generation_config.get("max_new_tokens"), **defaults)
        except RequestError as error:
            raise MorticeError(f"In generation_config.json, {error}") from None

    def admit(
        self, prompt: Sequence[int], params: SamplingParams, max_model_len: int, grammar: str | None = None
    ) -> Request:
        def setting(name: str) -> Any:
            given = getattr(params, name)
            return getattr(self._defaults, name) if given is None else given

        room = max_model_len - len(prompt)
        if not len(prompt):
            raise RequestError("The prompt is empty.", "prompt")
        if self._max_input_tokens and len(prompt) > self._max_input_tokens:
            message = f"The prompt has {len(prompt)} tokens, and the limit is {self._max_input_tokens}."
            raise RequestError(message, "prompt")
        if grammar is not None and params.ignore_eos:
            raise RequestError(
                "Constrained output ends when it is complete, so it cannot ignore_eos.", "ignore_eos"
            )
        if grammar is not None and not self.eos_ids:
            raise RequestError("This checkpoint names no end-of-text token, which constrained output needs.")
        if room < (0 if params.max_tokens == 0 else 1):
            message = f"The prompt's {len(prompt)} tokens leave no room in the context of {max_model_len}."
            raise RequestError(message, "prompt")
        if params.max_tokens is not None and params.max_tokens > room and not params.fit_context:
            raise RequestError(
                f"The prompt's {len(prompt)} tokens and max_tokens {params.max_tokens} exceed the context of "
                f"{max_model_len}: shorten the prompt, or ask for at most {room}.",
                "max_tokens",
            )
        max_tokens, temperature = setting("max_tokens"), setting("temperature")
        stops = frozenset(self.token_ids(params.stop_token_ids, "stop_token_ids"))
        biased = self.token_ids(params.logit_bias, "logit_bias")
        salt = params.cache_salt.encode(errors="surrogatepass")
        return Request(
            id=next(self._ids),
            prompt=self.token_ids(prompt, "prompt"),
            max_tokens=room if max_tokens is None else min(int(max_tokens), room),
            temperature=0.0 if temperature < GREEDY_BELOW else float(temperature),
            top_k=min(max(int(setting("top_k")), 0), self.vocab_size),
            top_p=float(setting("top_p")),
            min_p=float(setting("min_p")),
            presence_penalty=float(params.presence_penalty),
            frequency_penalty=float(params.frequency_penalty),
            repetition_penalty=float(setting("repetition_penalty")),
            logit_bias=dict(zip(biased, map(float, params.logit_bias.values()), strict=True)),
            # Assigned here, so that a resubmitted request goes on as it would have.
            seed=secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64,
            logprobs=None if params.logprobs is None else int(params.logprobs),
            prompt_logprobs=None if params.prompt_logprobs is None else int(params.prompt_logprobs),
            stop_token_ids=stops if params.ignore_eos else stops | self.eos_ids,
            priority=int(params.priority),
            grammar=grammar,
            cache_salt=hashlib.sha256(salt).digest() if salt else b"",
        )

    def siblings(self, request: Request, count: int) -> list[Request]:
        """`request`, and others that differ from it only in their seeds."""
        return [replace(request, id=next(self._ids), seed=(request.seed + i) % 2**64) for i in range(count)]

    def token_ids(self, values: Iterable[int], name: str) -> list[int]:
        try:
            ids = list(map(index, values))
        except TypeError:
            raise RequestError(f"{name} takes token ids, which are integers.", name) from None
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            stray = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(
                f"Token id {stray} in {name} is outside the vocabulary, 0 to {self.vocab_size - 1}.", name
            )
        return ids

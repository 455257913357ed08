"""Text Generation Inference's dialect."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import Field, PositiveFloat, PositiveInt

from mortice.errors import RequestError
from mortice.request import MAX_LOGPROBS, MAX_STOPS, Completion, Logprobs, SamplingParams
from mortice.server.api.bodies import MAX_CHOICES, Body, Count, Items, Prompt
from mortice.server.api.call import Call
from mortice.server.api.failures import Failure, Json
from mortice.server.api.operations import VERSION
from mortice.server.api.routing import Dialect
from mortice.server.frontend import Choice
from mortice.server.tokenizer import Tokenizer

INLINE_IMAGE = re.compile(r"!\[\]\((?:data|https?):")
"""How TGI takes an image, for a model that sees them."""
ERRORS = {
    400: (422, "validation"),
    429: (429, "overloaded"),
    500: (424, "generation"),
    503: (503, "overloaded"),
}


def _error(failure: Failure) -> tuple[int, Json]:
    status, kind = ERRORS.get(failure.status, (failure.status, "request"))
    return status, {"error": failure.message, "error_type": kind}


dialect = Dialect(_error)


class Grammar(Body):
    type: Literal["json", "json_schema", "regex"]
    value: dict[str, Any] | str

    def constraint(self) -> Json:
        if self.type == "json_schema" and isinstance(self.value, dict):
            return {"json_schema": self.value.get("schema", self.value)}
        return {"regex" if self.type == "regex" else "json_schema": self.value}


class Parameters(Body):
    NO_EFFECT: ClassVar[Json] = {"watermark": False, "typical_p": 1.0}

    max_new_tokens: PositiveInt | None = None
    do_sample: bool = False
    temperature: PositiveFloat = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    best_of: Count = 1
    stop: Items[str] = Field(default=[])
    grammar: Grammar | None = None
    truncate: PositiveInt | None = None
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    cache_salt: str = ""

    @property
    def samples(self) -> bool:
        return self.do_sample or (self.temperature, self.top_k, self.top_p) != (1.0, 0, 1.0)

    def params(self, streamed: bool) -> SamplingParams:
        """As in TGI, nothing comes from the checkpoint's defaults."""
        if self.best_of > 1 and not self.samples:
            raise RequestError("best_of needs sampling.")
        if streamed and (self.best_of > 1 or self.decoder_input_details):
            raise RequestError("A stream can have neither best_of nor decoder_input_details.")
        scored = streamed or self.details or self.decoder_input_details or self.best_of > 1
        return self.sampling(
            max_tokens=self.max_new_tokens,
            temperature=self.temperature if self.samples else 0.0,
            min_p=0.0,
            logprobs=self.top_n_tokens if scored else None,
            prompt_logprobs=0 if self.decoder_input_details else None,
            include_stop_str_in_output=True,
            **self.grammar.constraint() if self.grammar else {},
        )


class GenerateRequest(Body):
    inputs: str
    parameters: Parameters = Field(default_factory=Parameters)
    stream: bool = False
    """Only `/` goes by this."""


@dialect.route("POST", "/")
async def compatible(call: Call, body: GenerateRequest) -> Response:
    """Either of the other two, as the Hub's inference API has them."""
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = True
    if body.stream:
        return await generate_stream(call, body)

    async def in_a_list() -> list[Json]:
        return [await _whole(call, body)]

    return await call.json_when_done(in_a_list())


@dialect.route("POST", "/generate")
async def generate(call: Call, body: GenerateRequest) -> Response:
    return await call.json_when_done(_whole(call, body))


@dialect.route("POST", "/generate_stream")
async def generate_stream(call: Call, body: GenerateRequest) -> Response:
    (choice,) = await _choices(call, body, streamed=True)
    writer, done = _Writer(call.frontend.tokenizer, body, choice), Completion(choice.request.prompt)

    def event(part: Completion) -> Json:
        done.extend(part)
        ended, asked = part.finish_reason, body.parameters
        details = (
            writer.summary(done) | {"input_length": call.prompt_tokens} if ended and asked.details else None
        )
        return {
            "index": len(done.token_ids),
            "token": writer.token(part),
            "generated_text": writer.text(done) if ended else None,
            "details": details,
        } | ({"top_tokens": writer.top_tokens(part.logprobs[0])} if asked.top_n_tokens else {})

    async def events() -> AsyncGenerator[list[Json]]:
        async with aclosing(call.stream([choice])) as stream:
            async for parts in stream:
                yield [event(part) for _, part in parts]

    return call.event_stream(events())


@dialect.route("POST", "/tokenize")
async def tokenize(call: Call, body: GenerateRequest) -> list[Json]:
    tokenizer, text, limit = call.frontend.tokenizer, body.inputs, call.most_counted

    def write() -> list[Json]:
        spans = tokenizer.spans(text, limit)
        return [
            {"id": id, "text": text[start:stop], "start": start, "stop": stop} for id, (start, stop) in spans
        ]

    return await call.work(write)


@dialect.route("GET", "/info")
async def info(call: Call) -> Json:
    context = call.frontend.context
    return {
        "model_id": call.service.model_name,
        "model_sha": None,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": call.settings.max_queue,
        "max_best_of": MAX_CHOICES,
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": min(call.settings.max_input_tokens or context, context - 1),
        "max_total_tokens": context,
        "max_client_batch_size": MAX_CHOICES,
        "validation_workers": 1,
        "router": "mortice",
        "version": VERSION,
        "sha": None,
        "docker_label": None,
    }


async def _choices(call: Call, body: GenerateRequest, streamed: bool) -> list[Choice]:
    asked, tokenizer = body.parameters, call.frontend.tokenizer
    prompt: Prompt = body.inputs
    if tokenizer.images and INLINE_IMAGE.search(body.inputs):
        raise RequestError("inputs cannot hold an image: send it to /v1/chat/completions.", "inputs")
    if kept := asked.truncate:
        if kept >= call.frontend.context:
            raise RequestError(f"truncate must be less than the context of {call.frontend.context}.")
        prompt = await call.work(lambda: tokenizer.encode_end(body.inputs, kept))
    return await call.prompt_choices([prompt], [asked.params(streamed)], asked.best_of)


async def _whole(call: Call, body: GenerateRequest) -> Json:
    choices, asked = await _choices(call, body, streamed=False), body.parameters
    detailed = asked.details or asked.decoder_input_details
    gathered, tokenizer = await call.gather(choices, each_token=detailed), call.frontend.tokenizer

    def write() -> Json:
        ranked = list(zip(choices, gathered, strict=True))
        if len(ranked) > 1:
            ranked.sort(key=lambda pair: -fmean(one.logprob for part in pair[1] for one in part.logprobs))
        best, *others = [
            _Writer(tokenizer, body, choice).sequence(parts, detailed) for choice, parts in ranked
        ]
        text = {"generated_text": best.pop("generated_text")}
        return (
            text | {"details": best | ({"best_of_sequences": others} if others else {})} if detailed else text
        )

    return await call.render(write, gathered)


class _Writer:
    def __init__(self, tokenizer: Tokenizer, body: GenerateRequest, choice: Choice) -> None:
        self._tokenizer, self._body, self._asked, self._choice = tokenizer, body, body.parameters, choice

    def text(self, done: Completion) -> str:
        return self._body.inputs + done.text if self._asked.return_full_text else done.text

    def summary(self, done: Completion) -> Json:
        stopped = "eos_token" if done.stop_string is None else "stop_sequence"
        return {
            "finish_reason": "length" if done.finish_reason == "length" else stopped,
            "generated_tokens": len(done.token_ids),
            "seed": self._choice.request.seed if self._asked.samples else None,
        }

    def token(self, part: Completion) -> Json:
        """Of a part with one token. The texts of those that are not special join to the whole."""
        (entry,) = part.logprobs
        token = self._entry(entry.token_id, entry.logprob)
        return token if token["special"] and not part.text else token | {"text": part.text, "special": False}

    def top_tokens(self, entry: Logprobs) -> list[Json]:
        return [self._entry(*other) for other in entry.top]

    def _entry(self, id: int, logprob: float | None) -> Json:
        text = self._tokenizer.bytes_of(id).decode(errors="replace")
        return {"id": id, "text": text, "logprob": logprob, "special": id in self._tokenizer.special_ids}

    def sequence(self, parts: list[Completion], detailed: bool) -> Json:
        done = Completion.joined(parts)
        sequence: Json = {"generated_text": self.text(done)}
        if detailed:
            prefill = [self._entry(entry.token_id, entry.logprob) for entry in done.prompt_logprobs]
            first = [self._entry(done.prompt_token_ids[0], None)] * self._asked.decoder_input_details
            sequence |= self.summary(done)
            sequence |= {
                "prefill": first + prefill,
                "tokens": [self.token(part) for part in parts if part.token_ids],
            }
            sequence |= (
                {"top_tokens": [*map(self.top_tokens, done.logprobs)]} if self._asked.top_n_tokens else {}
            )
        return sequence

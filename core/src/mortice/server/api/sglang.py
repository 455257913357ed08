"""SGLang's own dialect. Its errors have OpenAI's shape."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar

from fastapi import Response
from pydantic import Field, StrictInt

from mortice.errors import RequestError
from mortice.request import MAX_LOGPROBS, Completion, Logprobs, SamplingParams
from mortice.server.api.bodies import Body, Count, Items, Prompts, TextOr, check_count, is_batch, listed
from mortice.server.api.call import Call
from mortice.server.api.failures import Json
from mortice.server.api.operations import health
from mortice.server.api.replies import DONE
from mortice.server.api.routing import Dialect

dialect = Dialect()


class NativeSampling(Body):
    NO_EFFECT: ClassVar[Json] = {"min_new_tokens": 0, "spaces_between_special_tokens": True}

    max_new_tokens: int = 128
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    sampling_seed: int | None = None
    n: Count = 1
    stop: TextOr[str] = Field(default=[])
    stop_token_ids: Items[StrictInt] = Field(default=[])
    no_stop_trim: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None


class NativeRequest(Body):
    IGNORED = ("log_metrics", "no_logs", "custom_labels", "model")
    NO_EFFECT: ClassVar[Json] = {"return_hidden_states": False, "background": False}

    text: TextOr[str] | None = None
    input_ids: Prompts | None = None
    sampling_params: NativeSampling | Items[NativeSampling] = Field(default_factory=NativeSampling)
    stream: bool = False
    rid: Annotated[str, Field(max_length=256)] | None = None
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    top_logprobs_num: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    return_text_in_logprobs: bool = False
    priority: int = 0
    extra_key: str = ""
    cache_salt: str = ""

    def params(self, asked: NativeSampling) -> SamplingParams:
        top = self.top_logprobs_num if self.return_logprob else None
        return asked.sampling(
            max_tokens=asked.max_new_tokens,
            seed=asked.sampling_seed,
            include_stop_str_in_output=asked.no_stop_trim,
            logprobs=top,
            prompt_logprobs=top if self.logprob_start_len >= 0 else None,
            priority=self.priority,
            cache_salt=repr((self.cache_salt, self.extra_key)) if self.extra_key else self.cache_salt,
        )


@dialect.route("POST", "/generate")
async def generate(call: Call, body: NativeRequest) -> Response:
    if (given := body.input_ids if body.text is None else body.text) is None or None not in (
        body.text,
        body.input_ids,
    ):
        raise RequestError("Give either text or input_ids.", "text")
    prompts, asked = listed(given), body.sampling_params
    check_count(len(prompts))
    if isinstance(asked, list):
        if len(asked) != len(prompts) or len({one.n for one in asked}) > 1:
            raise RequestError(
                "sampling_params is one object, or one for each prompt with the same n.", "sampling_params"
            )
        each, n = await call.work(lambda: [*map(body.params, asked)], len(asked) * 256), asked[0].n
    else:
        each, n = [body.params(asked)] * len(prompts), asked.n
    choices = await call.prompt_choices(prompts, each, n)
    several, stem = is_batch(given) or len(choices) > 1, body.rid or uuid.uuid4().hex

    def result(index: int, done: Completion) -> Json:
        return _result(call, body, f"{stem}_{index}" if several else stem, done)

    async def whole() -> Json | list[Json]:
        gathered = await call.gather(choices)
        results = await call.render(
            lambda: [result(index, Completion.joined(parts)) for index, parts in enumerate(gathered)],
            gathered,
        )
        return results if several else results[0]

    async def events() -> AsyncGenerator[list[Json]]:
        """Each event holds all of its choice so far."""
        done = [Completion(choice.request.prompt) for choice in choices]
        async with aclosing(call.stream(choices)) as stream:
            async for parts in stream:
                for index, part in parts:
                    done[index].extend(part)
                for index in dict(parts):
                    yield [result(index, done[index]) | ({"index": index} if several else {})]

    return call.event_stream(events(), last=DONE) if body.stream else await call.json_when_done(whole())


def _result(call: Call, body: NativeRequest, name: str, done: Completion) -> Json:
    reason: Json | None = None
    if done.finish_reason == "length":
        reason = {"type": "length", "length": len(done.token_ids)}
    elif done.finish_reason:
        reason = {"type": "stop", "matched": done.stop_string or done.token_ids[-1]}
    meta = {
        "id": name,
        "finish_reason": reason,
        "prompt_tokens": len(done.prompt_token_ids),
        "completion_tokens": len(done.token_ids),
        "cached_tokens": done.cached_tokens,
    }
    scores = _scores(call, body, done) if body.return_logprob else {}
    return {"text": done.text, "output_ids": done.token_ids, "meta_info": meta | scores}


def _scores(call: Call, body: NativeRequest, done: Completion) -> Json:
    def entry(id: int, logprob: float | None) -> list[Any]:
        return [logprob, id, call.frontend.tokenizer.label(id) if body.return_text_in_logprobs else None]

    def tops(entries: list[Logprobs]) -> list[Any]:
        return [[entry(*other) for other in one.top] for one in entries]

    # The first token that is listed has no score, wherever the list starts.
    prompt, start = done.prompt_token_ids, body.logprob_start_len
    start = start if 0 <= start < len(prompt) else len(prompt) - 1
    inputs = done.prompt_logprobs[start:]
    scores = {
        "input_token_logprobs": [
            entry(prompt[start], None),
            *(entry(one.token_id, one.logprob) for one in inputs),
        ],
        "output_token_logprobs": [entry(one.token_id, one.logprob) for one in done.logprobs],
    }
    alternatives = {"input_top_logprobs": [None, *tops(inputs)], "output_top_logprobs": tops(done.logprobs)}
    return scores | alternatives if body.top_logprobs_num else scores


@dialect.route("GET", "/get_model_info", "/model_info")
async def model_info(call: Call) -> Json:
    model = call.settings.model
    return {
        "model_path": model,
        "tokenizer_path": model,
        "is_generation": True,
        "max_model_len": call.frontend.context,
    }


@dialect.route("GET", "/health_generate")
async def health_generate(call: Call) -> Response:
    """200 once the engine has computed a token. It needs no key, so those who ask together share one."""
    if (ready := await health(call)).status_code == 200:
        service, frontend = call.service, call.frontend
        if service.probe is None or service.probe.done():
            choices = frontend.prompt_choices([[0]], [SamplingParams(max_tokens=1)])
            service.probe = asyncio.create_task(frontend.complete(choices))
        await asyncio.shield(service.probe)
    return ready


@dialect.route("GET POST", "/flush_cache")
@dialect.route("POST", "/reset_prefix_cache")
async def flush_cache(call: Call) -> Json:
    """Forget every cached prefix. The second path is vLLM's."""
    call.frontend.supervisor.flush_cache()
    return {"status": "flushed"}

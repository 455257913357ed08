"""OpenAI's routes: each translates its body into choices, and their completions back."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from fastapi import APIRouter, HTTPException, Request, Response

from mortice.errors import RequestError
from mortice.request import Completion
from mortice.server.frontend import Choice, Frontend
from mortice.server.openai.choices import ChatChoice, Json, TextChoice
from mortice.server.openai.errors import describe
from mortice.server.openai.requests import ChatRequest, CompletionRequest, Generation
from mortice.server.replies import EventStream, JsonReply, json_when_done
from mortice.server.service import Service, off_the_loop

MAX_SCORES = 2**21
Writers = Sequence[TextChoice | ChatChoice]


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    def frontend_for(model: str | None) -> Frontend:
        if model and model != service.model_name:
            raise HTTPException(
                404, f"There is no model {model[:200]!r} here; this server has {service.model_name!r}."
            )
        return service.started()

    def envelope(prefix: str, kind: str) -> Json:
        name = service.model_name
        return {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": name,
        }

    def card(frontend: Frontend) -> Json:
        context = frontend.supervisor.engine.max_model_len
        return {
            "id": service.model_name,
            "object": "model",
            "created": service.created,
            "owned_by": "mortice",
            "max_model_len": context,
        }

    @routes.get("/models")
    async def list_models() -> Response:
        return JsonReply({"object": "list", "data": [card(service.started())]})

    @routes.get("/models/{model:path}")
    async def get_model(model: str) -> Response:
        return JsonReply(card(frontend_for(model)))

    @routes.post("/completions")
    async def complete(body: CompletionRequest, request: Request) -> Response:
        frontend, prompts, params = frontend_for(body.model), body.prompts(), body.params()

        def check() -> list[Choice]:
            return [
                choice for prompt in prompts for choice in frontend.prompt_choices(prompt, params, body.n)
            ]

        choices = await off_the_loop(check, len(await request.body()) * len(prompts))
        writers = [
            TextChoice(frontend, i, prompts[i // body.n], body.echo, body.logprobs is not None)
            for i in range(len(choices))
        ]
        return await _answer(request, body, frontend, choices, writers, envelope("cmpl", "text_completion"))

    @routes.post("/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        frontend, params = frontend_for(body.model), body.params()

        def check() -> list[Choice]:
            messages = [message.model_dump(exclude_none=True) for message in body.messages]
            return frontend.chat_choices(messages, params, body.n, body.add_generation_prompt)

        choices = await off_the_loop(check, len(await request.body()))
        writers = [ChatChoice(frontend, i, body.stream, body.logprobs) for i in range(body.n)]
        head = envelope("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        return await _answer(request, body, frontend, choices, writers, head)

    return routes


def _check_size(choices: list[Choice]) -> None:
    def entries(tokens: int, alternatives: int | None) -> int:
        return 0 if alternatives is None else tokens * (alternatives + 1)

    requests = [choice.request for choice in choices]
    most = sum(
        entries(len(r.prompt), r.prompt_logprobs) + entries(r.max_tokens, r.logprobs) for r in requests
    )
    if most > MAX_SCORES:
        raise RequestError(
            f"The reply could hold {most:,} log-probabilities, and the limit is {MAX_SCORES:,}: "
            "ask for fewer choices, tokens or alternatives.",
            "logprobs",
        )


def _usage(choices: list[Choice], n: int, generated: int, cached: Sequence[int]) -> Json:
    """A prompt counts once, however many choices continue it."""
    prompt = sum(len(choice.request.prompt) for choice in choices[::n])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(cached[::n])},
    }


async def _answer(
    request: Request,
    body: Generation,
    frontend: Frontend,
    choices: list[Choice],
    writers: Writers,
    head: Json,
) -> Response:
    _check_size(choices)
    # One request's choices leave half of the engine to the others.
    at_once = max(1, frontend.supervisor.engine.plan.context.max_sequences // 2)

    async def whole() -> Json:
        done: list[Completion] = await frontend.complete(choices, at_once)
        usage = _usage(
            choices, body.n, sum(len(one.token_ids) for one in done), [one.cached_tokens for one in done]
        )

        def write() -> list[Json | None]:
            return [writer.write(one) for writer, one in zip(writers, done, strict=True)]

        scored = sum(len(one.logprobs) + len(one.prompt_logprobs) for one in done)
        return head | {"choices": await off_the_loop(write, 16 * scored), "usage": usage}

    async def events() -> AsyncGenerator[list[Json]]:
        with_usage, generated, cached = body.stream_options.include_usage, 0, [0] * len(choices)
        chunk = head | {"usage": None} if with_usage else head
        async with aclosing(frontend.stream(choices, at_once)) as stream:
            async for parts in stream:
                written = []
                for index, part in parts:
                    generated, cached[index] = generated + len(part.token_ids), part.cached_tokens
                    if choice := writers[index].write(part):
                        written.append(chunk | {"choices": [choice]})
                yield written
        if with_usage:
            yield [head | {"choices": [], "usage": _usage(choices, body.n, generated, cached)}]

    if body.stream:
        return EventStream(events(), lambda error: describe(error)[1], last=b"data: [DONE]\n\n")
    return await json_when_done(request, whole())

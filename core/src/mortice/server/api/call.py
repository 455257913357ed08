"""One HTTP request: its body, its places in the queue, and the running of its choices."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from mortice.errors import RequestError
from mortice.request import Completion, SamplingParams
from mortice.server.api.bodies import Prompt, check_count
from mortice.server.api.failures import ErrorShape, Failure, Json, openai_error
from mortice.server.api.replies import EventStream, JsonReply, until_disconnect
from mortice.server.chat import ChatOptions, Delta, Reply, chat_prompt
from mortice.server.frontend import Choice, Frontend, Parts
from mortice.server.jsontext import read_json
from mortice.server.service import Service
from mortice.server.tokenizer import Messages
from mortice.settings import Settings

T = TypeVar("T")
MAX_BODY_BYTES = 32 * 2**20
MAX_HELD_BYTES = 512 * 2**20
"""Of all bodies and prepared images together. Past it, those that are not small are refused."""
MAX_IMAGE_BYTES = 2**30
SMALL_BYTES = 2**18
INLINE_BYTES = 4096
"""A body up to this size is prepared faster than it is handed to a thread."""
BYTES_PER_ENTRY = 16
"""Writing a token's entry in a reply takes as long as reading this much of a body."""
UPLOAD_SECONDS = 120
MAX_SCORES = 2**21
MIN_COUNTED_TOKENS = 2**18
PLACEHOLDER_MODELS = ("tgi", "default", "dummy")
"""What TGI's and SGLang's examples and huggingface_hub send for "whichever you serve"."""
_heavy = ThreadPoolExecutor(4, "mortice-heavy")
"""Large bodies and grammars take turns here, which bounds their memory and leaves threads to the rest."""
_fetching = ThreadPoolExecutor(8, "mortice-images")
"""A slow host holds up only other requests with images."""


async def _in_thread(pool: ThreadPoolExecutor | None, job: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(pool, contextvars.copy_context().run, job)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")


class Call:
    def __init__(self, service: Service, settings: Settings, request: Request) -> None:
        self.service, self.settings, self.request = service, settings, request
        self.error_shape: ErrorShape = openai_error
        self.failure: Failure | None = None
        self.prompt_tokens = self.output_tokens = 0
        self._places = self._bytes = 0

    @property
    def frontend(self) -> Frontend:
        return self.service.started()

    def check_model(self, model: str | None) -> None:
        if model and model not in (name := self.service.model_name, *PLACEHOLDER_MODELS):
            raise HTTPException(404, f"There is no model {model[:200]!r} here; this server has {name!r}.")

    def close(self) -> None:
        self.service.places -= self._places
        self.service.held_bytes -= self._bytes

    def hold_places(self, count: int) -> None:
        most, more = self.settings.max_queue, count - self._places
        if count > most:
            raise RequestError(
                f"The request asks for {count} choices, and this server queues at most {most}.", "n"
            )
        if self.service.places + more > most:
            raise HTTPException(429, f"The queue is full, at {most} choices.", {"Retry-After": "1"})
        self.service.places, self._places = self.service.places + more, count

    async def body(self, read: Callable[[Json], T]) -> T:
        """A request with a body counts in the queue from when that has arrived."""
        headers = self.request.headers
        # A page from another site can send a form's types, but not this one.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise RequestError("The body must be a JSON object, sent as application/json.")
        _check_size(int(headers.get("content-length", 0)))
        data = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in self.request.stream():
                    data += chunk
                    _check_size(len(data))
                    self._hold_bytes(len(chunk))
        except TimeoutError:
            message = f"The body took more than {UPLOAD_SECONDS} s to arrive."
            raise HTTPException(408, message, {"Connection": "close"}) from None
        self.hold_places(1)

        def parse() -> T:
            if not isinstance(body := read_json(data, "The body"), dict):
                raise RequestError("The body must be a JSON object.")
            return read(body)

        return await self.work(parse)

    def _hold_bytes(self, more: int) -> None:
        if more and self._bytes + more > SMALL_BYTES and self.service.held_bytes > MAX_HELD_BYTES:
            raise HTTPException(429, "The server holds too many large requests.", {"Retry-After": "1"})
        self.service.held_bytes += more
        self._bytes += more

    async def work(self, job: Callable[[], T], size: int = 0, slow: bool = False) -> T:
        """Work that grows with the body, or with `size`, must not stall the streams."""
        size = max(size, self._bytes)
        if size <= INLINE_BYTES and not slow:
            return job()
        return await _in_thread(_heavy if slow or size > SMALL_BYTES else None, job)

    async def prompt_choices(
        self,
        prompts: Sequence[Prompt],
        each: Sequence[SamplingParams],
        n: int,
        add_special_tokens: bool = True,
    ) -> list[Choice]:
        """`n` choices for each prompt in turn."""
        frontend = self.frontend
        check_count(len(prompts) * n)
        self.hold_places(len(prompts) * n)
        check = partial(frontend.prompt_choices, prompts, each, n, add_special_tokens)
        slow = any(params.is_constrained for params in each)
        return self._admitted(await self.work(check, self._bytes * len(prompts) * n, slow), n)

    async def chat_choices(
        self, messages: Callable[[], Messages], params: SamplingParams, options: ChatOptions, n: int = 1
    ) -> list[Choice]:
        """`messages` translates the dialect's own."""
        frontend, options = self.frontend, replace(options, tool_format=self.settings.tool_format)
        self.hold_places(n)
        slow = params.is_constrained or options.is_constrained
        choices = await self._chat_work(
            messages, lambda plain: frontend.chat_choices(plain, params, n, options), slow
        )
        # Each choice takes its own copy of the images to the engine.
        if (size := n * sum(len(image.inputs) for image in choices[0].request.images)) > MAX_IMAGE_BYTES:
            limit = MAX_IMAGE_BYTES >> 20
            raise RequestError(
                f"The choices' images take {size >> 20} MiB once prepared, and the limit is {limit}.", "n"
            )
        self._hold_bytes(size)
        return self._admitted(choices, n)

    async def _chat_work(
        self, messages: Callable[[], Messages], job: Callable[[Messages], T], slow: bool = False
    ) -> T:
        plain = await self.work(messages)
        parts = (part for one in plain if isinstance(one.get("content"), list) for part in one["content"])
        if any(part["type"] != "text" for part in parts):
            return await _in_thread(_fetching, lambda: job(plain))
        return await self.work(lambda: job(plain), slow=slow)

    @property
    def most_counted(self) -> int:
        """A text is counted even if it is too long to run, so that its sender can see by how much."""
        return max(MIN_COUNTED_TOKENS, self.frontend.context)

    async def chat_tokens(self, messages: Callable[[], Messages], options: ChatOptions) -> list[int]:
        tokenizer, limit = self.frontend.tokenizer, self.most_counted
        options = replace(options, tool_format=self.settings.tool_format)
        return await self._chat_work(
            messages, lambda plain: chat_prompt(tokenizer, plain, options, limit).ids
        )

    def _admitted(self, choices: list[Choice], n: int) -> list[Choice]:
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
        # A prompt counts once, however many choices continue it.
        self.prompt_tokens = sum(len(request.prompt) for request in requests[::n])
        return choices

    async def stream(self, choices: Sequence[Choice], each_token: bool = True) -> AsyncGenerator[Parts]:
        # One request's choices leave half of the engine to the others.
        at_once = max(1, self.frontend.supervisor.engine.plan.context.max_sequences // 2)
        async with aclosing(self.frontend.stream(choices, at_once, each_token)) as stream:
            async for parts in stream:
                self.output_tokens += sum(len(part.token_ids) for _, part in parts)
                yield parts

    async def gather(self, choices: Sequence[Choice], each_token: bool = False) -> list[list[Completion]]:
        """Each choice's parts, once all have ended."""
        gathered: list[list[Completion]] = [[] for _ in choices]
        async with aclosing(self.stream(choices, each_token)) as stream:
            async for parts in stream:
                for index, part in parts:
                    gathered[index].append(part)
        return gathered

    async def render(self, write: Callable[[], T], gathered: list[list[Completion]]) -> T:
        entries = sum(
            1 + len(part.logprobs) + len(part.prompt_logprobs) for parts in gathered for part in parts
        )
        return await self.work(write, BYTES_PER_ENTRY * entries)

    async def deltas(self, choice: Choice, reply: Reply) -> AsyncGenerator[list[Delta]]:
        """Fills in `reply`."""
        async with aclosing(self.stream([choice])) as stream:
            async for parts in stream:
                yield [delta for _, part in parts for delta in reply.add(part)]

    async def json_when_done(self, work: Coroutine[Any, Any, Any]) -> Response:
        if (content := await until_disconnect(work, self.request.receive)) is None:
            raise ClientDisconnect
        return JsonReply(content)

    def event_stream(
        self, events: AsyncGenerator[list[Json]], named: bool = False, last: bytes = b""
    ) -> Response:
        return EventStream(events, lambda error: self.error_shape(self.fail(error))[1], named, last)

    def fail(self, error: Exception) -> Failure:
        self.failure = Failure.of(error)
        return self.failure

    def refusal(self, error: Exception) -> Response:
        failure = self.fail(error)
        status, body = self.error_shape(failure)
        return JsonReply(body, status, failure.headers)

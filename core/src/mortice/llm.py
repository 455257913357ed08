"""Mortice as a library."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from mortice.errors import EngineError, RequestError
from mortice.planning.plan import Plan
from mortice.request import Completion, SamplingParams
from mortice.server.frontend import Choice, Frontend
from mortice.server.tokenizer import Messages
from mortice.settings import Settings

T = TypeVar("T")
Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
Check = Callable[[list[Any], Sequence[SamplingParams]], list[Choice]]


def _run(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C, this aborts the requests


async def _shut_down(frontend: Frontend) -> None:
    await frontend.supervisor.close()
    loop = asyncio.get_running_loop()
    loop.call_later(0.01, loop.stop)  # callers that were waiting get their errors first


def _as_list(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise RequestError(f"{name} must be a list, not {type(items).__name__}.")
    return list(items.tolist() if hasattr(items, "tolist") else items)  # arrays and tensors


def _turn(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


class LLM:
    """A model in an engine process of its own, which ends with `close` or with this object.

    Keyword arguments are the server's settings: `LLM(name, dtype="float32", attention_plugin="sdpa")`.
    Threads may share one, and their requests are batched together.
    """

    def __init__(self, model: str, **settings: Any) -> None:
        loaded = Settings.load(model=str(model), **settings)
        loop = self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_turn, args=[loop], name="mortice", daemon=True)
        thread.start()
        try:
            frontend = self._frontend = _run(Frontend.start(loaded), loop)
        except BaseException:
            loop.call_soon_threadsafe(loop.call_later, 0.01, loop.stop)
            raise

        def close() -> None:
            asyncio.run_coroutine_threadsafe(_shut_down(frontend), loop)
            if threading.current_thread() is not thread:
                thread.join()

        self._close = weakref.finalize(self, close)

    @property
    def plan(self) -> Plan:
        """What was chosen, and why."""
        return self._frontend.supervisor.engine.plan

    def generate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Completion]:
        """Continue one prompt or many, each text or token ids. There is a completion for each, in order."""
        listed = [prompts] if isinstance(prompts, str) else _as_list(prompts, "prompts")
        listed = [listed] if listed and isinstance(listed[0], Integral) else listed
        each = [one if isinstance(one, str) else _as_list(one, "Each prompt") for one in listed]
        return self._complete(self._frontend.prompt_choices, each, params)

    def chat(self, messages: Messages | Iterable[Messages], params: Params = None) -> list[Completion]:
        """Reply to one conversation or many, each a list of `{"role": ..., "content": ...}`."""
        listed = _as_list(messages, "messages")
        conversations = [listed] if listed and isinstance(listed[0], Mapping) else listed
        return self._complete(self._chat_choices, conversations, params)

    def submit(self, prompt: Prompt | Messages, params: SamplingParams | None = None) -> Future[Completion]:
        """Start on one prompt or conversation, and return at once. Cancelling the future aborts it."""
        choices = self._check_one(prompt, params)

        async def complete() -> Completion:
            return (await self._frontend.complete(choices))[0]

        return asyncio.run_coroutine_threadsafe(complete(), self._loop)

    def stream(
        self, prompt: Prompt | Messages, params: SamplingParams | None = None
    ) -> Generator[Completion]:
        """The output for one prompt or conversation, in parts as it comes. Closing the stream aborts it."""
        choices, arrived = self._check_one(prompt, params), SimpleQueue[Completion | None]()

        async def relay() -> None:
            async with aclosing(self._frontend.stream(choices)) as stream:
                async for parts in stream:
                    for _, part in parts:
                        arrived.put(part)

        future = asyncio.run_coroutine_threadsafe(relay(), self._loop)
        future.add_done_callback(lambda _: arrived.put(None))
        try:
            while part := arrived.get():
                yield part
            future.result()
        finally:
            future.cancel()

    def _check_one(self, prompt: Prompt | Messages, params: SamplingParams | None) -> list[Choice]:
        one: Any = prompt if isinstance(prompt, str) else _as_list(prompt, "prompt")
        is_chat = one and isinstance(one[0], Mapping)
        return self._check(self._chat_choices if is_chat else self._frontend.prompt_choices, [one], params)

    def _complete(self, check: Check, inputs: list[Any], params: Params) -> list[Completion]:
        return _run(self._frontend.complete(self._check(check, inputs, params)), self._loop)

    def _check(self, check: Check, inputs: list[Any], params: Params) -> list[Choice]:
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(inputs)
        if len(each) != len(inputs) or not all(isinstance(one, SamplingParams) for one in each):
            raise RequestError(f"params must be one SamplingParams, or a list of {len(inputs)}.")
        if not self._close.alive:
            raise EngineError("This LLM has been closed.")
        return check(inputs, each)

    def _chat_choices(self, conversations: list[Messages], each: Sequence[SamplingParams]) -> list[Choice]:
        pairs = zip(conversations, each, strict=True)
        return [choice for pair in pairs for choice in self._frontend.chat_choices(*pair)]

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""The one way in for every interface: prompts and parameters in, completions out."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice

from mortice.engine.messages import Progress, Request, Vocabulary
from mortice.errors import RequestError
from mortice.request import Completion, SamplingParams
from mortice.server.admission import Admission
from mortice.server.chat import PLAIN, ChatOptions, Syntax, chat_prompt, reply_grammar
from mortice.server.detokenizer import Detokenizer, StopStrings
from mortice.server.grammars import compile_grammar, constraint_of
from mortice.server.process import EngineProcess
from mortice.server.reading import read_model
from mortice.server.supervisor import Job, Supervisor
from mortice.server.tokenizer import Messages, Tokenizer
from mortice.settings import Settings

PARTS_AT_A_TIME = 64
Parts = list[tuple[int, Completion]]
"""What is new, with the number of the choice that it belongs to."""


@dataclass(frozen=True)
class Choice:
    """One checked request."""

    request: Request
    params: SamplingParams
    continues_prompt: bool
    """Its text follows the prompt's, rather than beginning a reply."""
    syntax: Syntax = PLAIN
    """How its text divides into reasoning, answer and tool calls."""


class Frontend:
    def __init__(self, supervisor: Supervisor, admission: Admission, tokenizer: Tokenizer | None) -> None:
        self.supervisor, self.admission, self._tokenizer = supervisor, admission, tokenizer

    @classmethod
    async def start(cls, settings: Settings, process: EngineProcess | None = None) -> "Frontend":
        """Returns once the engine is warm. `process` is an engine that was started ahead, by a command."""
        own_process, process = process is not None, process or EngineProcess(settings)
        try:
            launcher, admission, tokenizer = await asyncio.to_thread(read_model, settings, own_process)
            vocabulary = await asyncio.to_thread(_vocabulary, admission, tokenizer)
        except BaseException:
            process.stop()
            raise
        return cls(Supervisor(launcher, await launcher.launch(process), vocabulary), admission, tokenizer)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("This checkpoint has no tokenizer, so it takes and gives only token ids.")
        return self._tokenizer

    @property
    def context(self) -> int:
        return self.supervisor.engine.max_model_len

    def prompt_choices(
        self,
        prompts: Sequence[str | Sequence[int]],
        each: Sequence[SamplingParams],
        n: int = 1,
        add_special_tokens: bool = True,
    ) -> list[Choice]:
        """`n` continuations of each prompt in turn. Like `chat_choices`, it may be slow, in any thread."""
        choices: list[Choice] = []
        grammar, compiled_for = None, None
        for prompt, params in zip(prompts, each, strict=True):
            ids = (
                self.tokenizer.encode(prompt, self.context, add_special_tokens)
                if isinstance(prompt, str)
                else prompt
            )
            if params is not compiled_for:  # prompts that share their parameters share the work on a schema
                constraint, compiled_for = constraint_of(params), params
                grammar = None if constraint is None else compile_grammar({"answer": constraint})
            choices += [Choice(request, params, True) for request in self._requests(ids, params, grammar, n)]
        return choices

    def chat_choices(
        self, messages: Messages, params: SamplingParams, n: int = 1, options: ChatOptions | None = None
    ) -> list[Choice]:
        """`n` replies. With no `options`, a reply is one text, and a constraint holds for all of it."""
        constraint = constraint_of(params)
        prompt = chat_prompt(self.tokenizer, messages, options, self.context, constraint is not None)
        grammar = reply_grammar(self.tokenizer, prompt.syntax, options or ChatOptions(), constraint)
        requests = self._requests(prompt.ids, params, grammar, n)
        for request in requests:
            request.images = prompt.images
        return [Choice(request, params, prompt.is_continued, prompt.syntax) for request in requests]

    def _requests(
        self, ids: Sequence[int], params: SamplingParams, grammar: str | None, n: int
    ) -> list[Request]:
        if self._tokenizer is None and (params.stop_strings or grammar):
            raise RequestError("This checkpoint has no tokenizer, which stop strings and constraints need.")
        return self.admission.siblings(self.admission.admit(ids, params, self.context, grammar), n)

    async def stream(
        self, choices: Sequence[Choice], at_once: int | None = None, each_token: bool = True
    ) -> AsyncGenerator[Parts]:
        """Run the choices, at most `at_once` at a time. Closing the stream aborts those still running."""
        wake, unstarted = asyncio.Event(), enumerate(choices)
        open_: dict[int, _Reader] = {}

        def start(count: int | None) -> None:
            for index, choice in islice(unstarted, count):
                # Where nobody waits for single tokens, they are turned into text in one go at the end.
                job = Job(choice.request, wake, each_token or bool(choice.params.stop))
                open_[index] = _Reader(choice, job, self._tokenizer)
                self.supervisor.submit(job)

        try:
            start(at_once)
            while open_:
                await wake.wait()
                wake.clear()
                due = [(index, reader) for index, reader in open_.items() if reader.job.due]
                backlog = ((index, part) for index, reader in due for part in reader.read())
                while parts := list(islice(backlog, PARTS_AT_A_TIME)):
                    for index, part in parts:
                        if part.finish_reason:
                            self.supervisor.abort(open_.pop(index).job, part.finish_reason)
                            start(1)
                    yield parts
                    if len(parts) == PARTS_AT_A_TIME:
                        await asyncio.sleep(0)  # a slow client's backlog must not hold up the others
        finally:
            for reader in open_.values():
                self.supervisor.abort(reader.job)

    async def complete(self, choices: Sequence[Choice]) -> list[Completion]:
        completions = [Completion(choice.request.prompt) for choice in choices]
        async with aclosing(self.stream(choices, each_token=False)) as stream:
            async for parts in stream:
                for index, part in parts:
                    completions[index].extend(part)
        return completions


def _vocabulary(admission: Admission, tokenizer: Tokenizer | None) -> Vocabulary | None:
    if tokenizer is None:
        return None
    return Vocabulary(tokenizer.backend.to_str(), admission.vocab_size, sorted(admission.eos_ids))


class _Reader:
    """Turns a job's tokens into parts of its completion."""

    def __init__(self, choice: Choice, job: Job, tokenizer: Tokenizer | None) -> None:
        self.job = job
        params, request = choice.params, choice.request
        # With no context, a decoder may drop a first space that the grammar asked for.
        context = request.prompt if choice.continues_prompt or request.grammar else ()
        self._text = None
        if tokenizer is not None:
            skipped = tokenizer.special_ids - choice.syntax.marker_ids if params.skip_special_tokens else ()
            self._text = Detokenizer(tokenizer.backend, skipped, context)
        self._stops = StopStrings(params.stop_strings, params.include_stop_str_in_output)
        self._cached_tokens: int | None = None

    def read(self) -> Iterator[Completion]:
        """A part for each token if the job is woken for each, and otherwise one for all."""
        part = None
        for progress in self.job.take():
            if self._cached_tokens is None:
                self._cached_tokens = progress.cached_tokens
            part = part or Completion(self.job.request.prompt, cached_tokens=self._cached_tokens)
            self._add(part, progress)
            if part.finish_reason:
                yield part
                return
            if self.job.wake_each_token:
                yield part
                part = None

    def _add(self, part: Completion, progress: Progress) -> None:
        text, stops = self._text, self._stops
        if progress.prompt_logprobs:
            part.prompt_logprobs += progress.prompt_logprobs
        if progress.logprobs is not None:
            part.logprobs.append(progress.logprobs)
        if progress.token is not None:
            part.token_ids.append(progress.token)
            if text is not None and progress.finish != "stop":
                part.text += stops.add(text.add(progress.token))
        if progress.finish and text is not None and not stops.hit:
            part.text += stops.add(text.flush()) + stops.flush()
        if stops.hit or progress.finish:
            part.finish_reason = "stop" if stops.hit or progress.finish == "stop" else "length"
            part.stop_string = stops.hit

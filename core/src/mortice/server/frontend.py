"""The one way in for every interface: prompts and parameters in, completions out."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice

from mortice.engine.messages import Progress, Request
from mortice.errors import RequestError
from mortice.planning.facts import ModelFacts
from mortice.planning.plan import check_names
from mortice.registry import Registry
from mortice.request import Completion, SamplingParams
from mortice.server.admission import Admission
from mortice.server.checkpoint import Checkpoint
from mortice.server.detokenizer import Detokenizer, StopStrings
from mortice.server.launcher import Launcher
from mortice.server.process import EngineProcess
from mortice.server.supervisor import Job, Supervisor
from mortice.server.tokenizer import Messages, Tokenizer
from mortice.settings import Settings, read_text_file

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


class Frontend:
    def __init__(self, supervisor: Supervisor, admission: Admission, tokenizer: Tokenizer | None) -> None:
        self.supervisor = supervisor
        self._admission, self._tokenizer = admission, tokenizer

    @classmethod
    async def start(cls, settings: Settings, process: EngineProcess | None = None) -> "Frontend":
        """Returns once the engine is warm. `process` is an engine that was started ahead."""
        process = process or EngineProcess(settings)
        try:
            launcher, admission, tokenizer = await asyncio.to_thread(_read_model, settings)
        except BaseException:
            process.stop()
            raise
        return cls(Supervisor(launcher, await launcher.launch(process)), admission, tokenizer)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("This checkpoint has no tokenizer, so it takes and gives only token ids.")
        return self._tokenizer

    def prompt_choices(self, prompt: str | Sequence[int], params: SamplingParams, n: int = 1) -> list[Choice]:
        """`n` continuations of a text or of token ids."""
        ids = self.tokenizer.encode(prompt, self._context) if isinstance(prompt, str) else prompt
        return self._choices(ids, params, n, continues_prompt=True)

    def chat_choices(
        self, messages: Messages, params: SamplingParams, n: int = 1, add_generation_prompt: bool = True
    ) -> list[Choice]:
        ids = self.tokenizer.encode_chat(messages, self._context, add_generation_prompt)
        return self._choices(ids, params, n, continues_prompt=False)

    @property
    def _context(self) -> int:
        return self.supervisor.engine.max_model_len

    def _choices(
        self, ids: Sequence[int], params: SamplingParams, n: int, continues_prompt: bool
    ) -> list[Choice]:
        if params.stop_strings and self._tokenizer is None:
            raise RequestError("This checkpoint has no tokenizer, so stop strings cannot be found.", "stop")
        requests = self._admission.siblings(self._admission.admit(ids, params, self._context), n)
        return [Choice(request, params, continues_prompt) for request in requests]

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
                            self.supervisor.abort(open_.pop(index).job)
                            start(1)
                    yield parts
                    if len(parts) == PARTS_AT_A_TIME:
                        await asyncio.sleep(0)  # a slow client's backlog must not hold up the others
        finally:
            for reader in open_.values():
                self.supervisor.abort(reader.job)

    async def complete(self, choices: Sequence[Choice], at_once: int | None = None) -> list[Completion]:
        completions = [Completion(choice.request.prompt) for choice in choices]
        async with aclosing(self.stream(choices, at_once, each_token=False)) as stream:
            async for parts in stream:
                for index, part in parts:
                    completions[index].extend(part)
        return completions


def _read_model(settings: Settings) -> tuple[Launcher, Admission, Tokenizer | None]:
    registry = Registry(settings.plugins)
    check_names(settings, registry)
    template = None if settings.chat_template is None else read_text_file(settings.chat_template)
    checkpoint = Checkpoint(settings)
    config, defaults = checkpoint.config(), checkpoint.generation_defaults()
    facts = ModelFacts.read(config, registry)
    tokenizer = None if (loaded := checkpoint.tokenizer()) is None else Tokenizer(loaded, template)
    eos_ids = (
        defaults.get("eos_token_id", getattr(config, "eos_token_id", None)),
        tokenizer.eos_token_id if tokenizer else None,
    )
    admission = Admission(facts.description.vocab_size, defaults, eos_ids)
    return Launcher(settings, registry, checkpoint, facts), admission, tokenizer


class _Reader:
    """Turns a job's tokens into parts of its completion."""

    def __init__(self, choice: Choice, job: Job, tokenizer: Tokenizer | None) -> None:
        self.job = job
        params, context = choice.params, choice.request.prompt if choice.continues_prompt else ()
        self._text = None
        if tokenizer is not None:
            skipped = tokenizer.special_ids if params.skip_special_tokens else ()
            self._text = Detokenizer(tokenizer.backend, skipped, context)
        self._stops = StopStrings(params.stop_strings)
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

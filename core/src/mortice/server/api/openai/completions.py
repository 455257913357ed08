"""`/v1/completions`."""

from typing import ClassVar

from fastapi import Response
from pydantic import StrictInt

from mortice.errors import RequestError
from mortice.request import Completion, Logprobs
from mortice.server.api.bodies import Prompt, Prompts, listed
from mortice.server.api.call import Call
from mortice.server.api.failures import Json
from mortice.server.api.openai.generation import Generation, answer
from mortice.server.api.routing import Dialect
from mortice.server.detokenizer import Detokenizer
from mortice.server.frontend import Frontend

MAX_ECHOED_TOKENS = 2**23
dialect = Dialect()


class CompletionRequest(Generation):
    NO_EFFECT: ClassVar[Json] = Generation.NO_EFFECT | {"suffix": ""}

    prompt: Prompts
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: StrictInt | None = None
    add_special_tokens: bool = True


@dialect.route("POST", "/v1/completions")
async def complete(call: Call, body: CompletionRequest) -> Response:
    call.check_model(body.model)
    prompts, params = listed(body.prompt), body.sampling(prompt_logprobs=body.logprobs if body.echo else None)
    choices = await call.prompt_choices(prompts, [params] * len(prompts), body.n, body.add_special_tokens)
    if body.echo and call.prompt_tokens * body.n > MAX_ECHOED_TOKENS:
        raise RequestError(f"The choices may echo {MAX_ECHOED_TOKENS:,} tokens in all.", "echo")
    writers = [
        TextChoice(call.frontend, i, prompts[i // body.n], body.echo, body.logprobs is not None)
        for i in range(len(choices))
    ]
    return await answer(call, body, choices, writers, "cmpl", "text_completion")


class TextChoice:
    """A choice of `/v1/completions`. With `echo`, its first part begins with the prompt."""

    reasoning_tokens = 0

    def __init__(self, frontend: Frontend, index: int, prompt: Prompt, echo: bool, logprobs: bool) -> None:
        self._index, self._prompt, self._echo = index, prompt, echo
        self._tokenizer = frontend.tokenizer if echo or logprobs else None
        self._logprobs = logprobs
        self._prompt_logprobs: list[Logprobs] = []
        self._pieces: Detokenizer | None = None
        self._offset = 0

    def add(self, part: Completion) -> Json | None:
        self._prompt_logprobs += part.prompt_logprobs
        if not (part.token_ids or part.finish_reason):
            return None
        echoed, self._echo = self._echo, False
        logprobs = self._columns(part, echoed) if self._logprobs else None
        text = self._prompt_text() + part.text if echoed else part.text
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def whole(self, parts: list[Completion]) -> Json:
        return self.add(Completion.joined(parts)) or {}

    def _prompt_text(self) -> str:
        assert self._tokenizer is not None
        return self._prompt if isinstance(self._prompt, str) else self._tokenizer.decode(self._prompt)

    def _columns(self, part: Completion, echoed: bool) -> Json:
        assert self._tokenizer is not None
        tokenizer, prompt = self._tokenizer, part.prompt_token_ids
        if self._pieces is None:
            # Offsets count from the start of the prompt, whether or not it is echoed.
            self._offset = 0 if echoed else len(self._prompt_text())
            self._pieces = Detokenizer(tokenizer.backend, (), () if echoed else prompt)
        entries: list[Logprobs | None] = (
            [None, *self._prompt_logprobs, *part.logprobs] if echoed else [*part.logprobs]
        )
        ids = [prompt[0] if entry is None else entry.token_id for entry in entries]
        added = (
            tokenizer.leading_additions(self._prompt, prompt)
            if echoed and isinstance(self._prompt, str)
            else 0
        )
        offsets = []
        for position, token in enumerate(ids):
            offsets.append(self._offset)
            self._offset += len(self._pieces.add(token)) if position >= added else 0
        return {
            "tokens": [tokenizer.label(token) for token in ids],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [
                entry
                and {
                    tokenizer.label(id): value for id, value in [*entry.top, (entry.token_id, entry.logprob)]
                }
                for entry in entries
            ],
            "text_offset": offsets,
        }

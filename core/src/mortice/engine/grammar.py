"""Structured output: llguidance's matchers, compiled beside the step loop, and their masks."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mortice.engine.messages import Request, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

COMPILER_THREADS = 2
KEPT_GRAMMARS = 64


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, matcher: "LLMatcher", request: Request) -> None:
        self.error: str | None = None
        self._matcher, self._consumed = matcher, len(request.prompt)
        self._consume(request.prompt + request.output)

    def _consume(self, tokens: list[int]) -> None:
        if len(tokens) > self._consumed:
            self._matcher.consume_tokens(tokens[self._consumed :])
            self._consumed = len(tokens)

    def write_mask(self, tokens: list[int], mask: NDArray[np.int32]) -> None:
        """Set the bits of what may follow `tokens`, which include the prompt."""
        self._consume(tokens)
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error():
            self.error = self._matcher.get_error().partition("\n")[0]


class GrammarCompiler:
    """llguidance lets other threads run while it compiles, so no stream waits for it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._threads = ThreadPoolExecutor(COMPILER_THREADS)
        self._tokenizer = self._threads.submit(_read, vocabulary)
        self._compiled = lru_cache(KEPT_GRAMMARS)(self._compile)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer.result(), grammar, log_level=0)

    def submit(self, request: Request) -> Future[Grammar]:
        return self._threads.submit(lambda: Grammar(self._compiled(request.grammar).deep_copy(), request))


def _read(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer(vocabulary.tokenizer, vocabulary.size, vocabulary.eos_ids)

"""Guesses a sequence's next tokens from the last place where it said the same thing.

A guess is kept only if the sampler draws it anyway, so no distribution changes. What to guess depends
on tokens and sizes, never on a clock, so a request that runs alone takes the same steps every time.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from mortice.engine.sequence import Sequence
from mortice.planning.plan import Plan
from mortice.plugin import DTYPE_BYTES

MAX_GUESSES = 15
MATCH_LENGTHS = (1, 2, 3, 4, 8, 16)
FIRST_CHANCES = (0.1, 0.25, 0.4, 0.55, 0.75, 0.85)
"""That a match of each length goes on, until the sequence has shown otherwise."""
LEARNING_RATE = 0.12
MARGIN = 1.5
"""How many times its cost a guess must be expected to save."""


class Guesser:
    """It scores its guess at every token, made or not, so it learns without costing a step anything."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._text = tokens, ""  # a character for each token, which `rfind` searches quickly
        self._chances = list(FIRST_CHANCES)
        self._source = self._matched = 0
        """Where the match goes on, and its length."""

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Tokens, each with the chance that it and all before it are right."""
        self._catch_up()
        chance, period = 1.0, len(self._tokens) - self._source
        for ahead in range(MAX_GUESSES if self._matched else 0):
            chance *= self._chances[_kind(self._matched + ahead)]
            yield self._tokens[self._source + ahead % period], chance

    def _catch_up(self) -> None:
        new = self._tokens[len(self._text) :]
        self._text += "".join([chr(token % 0x110000) for token in new])
        for token in new:
            if not self._matched:
                break
            right, kind = self._tokens[self._source] == token, _kind(self._matched)
            self._chances[kind] += LEARNING_RATE * (right - self._chances[kind])
            self._source, self._matched = self._source + 1, right * (self._matched + 1)
        text = self._text
        for length in MATCH_LENGTHS:
            if length > self._matched:
                if (found := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                    break
                self._source, self._matched = found + length, length


def _kind(matched: int) -> int:
    return bisect_right(MATCH_LENGTHS, matched) - 1


@dataclass(frozen=True)
class Speculator:
    """Weighs guesses against a step's cost, which it counts in bytes of memory traffic."""

    weights: float
    row: float
    """The arithmetic of one more token."""
    key: float
    least_chance: float

    @classmethod
    def for_plan(cls, plan: Plan, flops_per_byte: float) -> "Speculator":
        on_cpu, weights = plan.device.type == "cpu", plan.memory.weights
        size = plan.quantization.bits / 8 if plan.quantization else DTYPE_BYTES[plan.dtype]
        count = weights / size
        # A CPU may hold float32 weights in far fewer bits, which makes a guess dearer beside them.
        read = min(weights, 2 * count) if on_cpu else weights
        # On a GPU, a step with guesses also gives up its overlap with the next.
        return cls(read, 2 * count / flops_per_byte, plan.memory.bytes_per_token, 0.2 if on_cpu else 0.6)

    def guess(self, running: list[Sequence]) -> dict[Sequence, list[int]]:
        guesses = {}
        if any(sequence.computed < sequence.length - 1 for sequence in running):
            return {}  # a step with a prompt in it takes none
        for sequence in running:
            cost = self.row + self.key * sequence.computed
            needed = max(self.least_chance, MARGIN * cost / (cost + self.weights / len(running)))
            # A guess has been seen before, so a repetition penalty holds. Counts and grammars would move on.
            request = sequence.request
            if needed >= 1 or request.frequency_penalty or request.presence_penalty or sequence.grammar:
                continue
            sequence.guesser = sequence.guesser or Guesser(sequence.tokens)
            tokens = []
            for token, chance in sequence.guesser.guesses():
                if chance < needed:
                    break
                tokens.append(token)
            if tokens:
                guesses[sequence] = tokens
        return guesses

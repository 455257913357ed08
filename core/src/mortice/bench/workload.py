"""Made-up requests for benchmarks."""

import random
from dataclasses import dataclass

TOKEN_IDS = range(100, 10_000)
"""Ordinary tokens in any real vocabulary."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    requests: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    shared_prefix: int = 0
    temperature: float = 0.0

    def draw(self) -> list[tuple[list[int], int]]:
        """Prompts and output lengths. The tokens differ each time, or a second run would hit the prefix cache."""
        lengths, tokens = random.Random(0), random.Random()
        prefix = tokens.choices(TOKEN_IDS, k=self.shared_prefix)
        return [
            (
                prefix + tokens.choices(TOKEN_IDS, k=lengths.randint(*self.prompt_tokens)),
                lengths.randint(*self.output_tokens),
            )
            for _ in range(self.requests)
        ]


WARM_UP = Workload(requests=1, prompt_tokens=(8, 8), output_tokens=(4, 4))

"""Made-up requests for benchmarks."""

import random
from dataclasses import dataclass, replace

FIRST_ORDINARY_TOKEN = 100


@dataclass(frozen=True, kw_only=True)
class Workload:
    requests: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    shared_prefix: int = 0
    temperature: float = 0.0
    vocabulary: int = 10_000

    def draw(self) -> list[tuple[list[int], int]]:
        """Prompts and output lengths. Tokens differ each time, or a rerun would hit the prefix cache."""
        lengths, tokens = random.Random(0), random.Random()
        ids = range(FIRST_ORDINARY_TOKEN, self.vocabulary)
        prefix = tokens.choices(ids, k=self.shared_prefix)
        return [
            (
                prefix + tokens.choices(ids, k=lengths.randint(*self.prompt_tokens)),
                lengths.randint(*self.output_tokens),
            )
            for _ in range(self.requests)
        ]

    def warm_up(self) -> "Workload":
        return replace(self, requests=1, prompt_tokens=(8, 8), output_tokens=(4, 4), shared_prefix=0)

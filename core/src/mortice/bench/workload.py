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


def throughput(requests: int, seconds: float, prompt_tokens: int, output_tokens: int) -> dict[str, float]:
    """The figures that every benchmark of a workload reports."""
    return {
        "requests": requests,
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "requests_per_second": requests / seconds,
        "output_tokens_per_second": output_tokens / seconds,
    }

"""Times a workload through the Python API."""

import time
from typing import Any

from mortice.bench.workload import Workload, throughput
from mortice.llm import LLM
from mortice.request import SamplingParams


def run(llm: LLM, load: Workload) -> dict[str, Any]:
    """All requests are submitted at once."""
    prompts, lengths = zip(*load.draw(), strict=True)
    params = [SamplingParams(max_tokens=n, temperature=load.temperature, ignore_eos=True) for n in lengths]
    start = time.perf_counter()
    completions = llm.generate(prompts, params)
    seconds, output = time.perf_counter() - start, sum(len(one.token_ids) for one in completions)
    return throughput(len(completions), seconds, sum(map(len, prompts)), output)

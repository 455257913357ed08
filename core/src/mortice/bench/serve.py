"""A load generator for any OpenAI-compatible server."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from mortice.bench.workload import Workload, throughput
from mortice.errors import MorticeError, one_line


@dataclass(frozen=True)
class _Timing:
    first_token: float
    last_token: float
    prompt_tokens: int
    output_tokens: int


async def _complete(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> _Timing:
    start, arrivals, usage = time.perf_counter(), [], None
    async with session.post(f"{url}/completions", json=body) as reply:
        if not reply.ok:
            raise MorticeError(f"The server answered {reply.status}: {(await reply.text())[:300]!r}")
        async for line in reply.content:
            if line.startswith(b"data:") and b"{" in line:
                event = json.loads(line[5:])
                if "error" in event:
                    raise MorticeError(f"The server failed a request: {str(event['error'])[:300]!r}")
                if event.get("choices"):
                    arrivals.append(time.perf_counter() - start)
                usage = event.get("usage") or usage
    if not (usage and arrivals):
        raise MorticeError("The server streamed no tokens or no usage, so there is nothing to count.")
    return _Timing(arrivals[0], arrivals[-1], usage["prompt_tokens"], usage["completion_tokens"])


def _spread(seconds: list[float]) -> dict[str, float] | None:
    return (
        dict(zip(("median", "p99"), (1e3 * np.percentile(seconds, [50, 99])).tolist(), strict=True))
        if seconds
        else None
    )


async def _measure(
    session: aiohttp.ClientSession, url: str, model: str | None, load: Workload, concurrency: int
) -> dict[str, Any]:
    if model is None:
        async with session.get(f"{url}/models", raise_for_status=True) as reply:
            model = (await reply.json())["data"][0]["id"]
    gate = asyncio.Semaphore(concurrency)

    def body(prompt: list[int], max_tokens: int) -> dict[str, Any]:
        fixed = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        return {
            "model": model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": load.temperature,
            **fixed,
        }

    async def in_turn(request: dict[str, Any]) -> _Timing:
        async with gate:
            return await _complete(session, url, request)

    bodies = [body(*request) for request in load.draw()]
    await in_turn(body(*load.warm_up().draw()[0]))
    start = time.perf_counter()
    timings = await asyncio.gather(*map(in_turn, bodies))
    seconds, output = time.perf_counter() - start, sum(one.output_tokens for one in timings)
    return {
        "model": model,
        **throughput(len(timings), seconds, sum(one.prompt_tokens for one in timings), output),
        "time_to_first_token_ms": _spread([one.first_token for one in timings]),
        "time_per_output_token_ms": _spread(
            [
                (one.last_token - one.first_token) / (one.output_tokens - 1)
                for one in timings
                if one.output_tokens > 1
            ]
        ),
    }


async def run(
    url: str, model: str | None, api_key: str | None, load: Workload, concurrency: int
) -> dict[str, Any]:
    """`url` is the server's root, with or without `/v1`. Requests are timed from when they are sent."""
    url = url.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=600),
    ) as session:
        try:
            return await _measure(session, url, model, load, concurrency)
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
            raise MorticeError(f"Cannot benchmark {url} ({one_line(error)}).") from None

"""Mixed requests on a cache that is too small, with clients that leave, bad requests and engine kills."""

import asyncio
import json
import random
import re
import time
from collections import Counter

import aiohttp
import psutil
import pytest

import tiny
from live import serving

CLIENTS = 24
KILLING_SHARE = 0.6
"""The kills come in this first part of the run, so that the last engine's memory can be watched."""
BAD = [
    ("/v1/completions", {"prompt": [10**6]}),
    ("/v1/completions", {"prompt": [5] * 600}),
    ("/v1/completions", {"prompt": "a", "temperature": -1}),
    ("/v1/chat/completions", {"messages": [{"role": "nobody", "content": "a"}]}),
    ("/v1/messages", {"messages": "a", "max_tokens": 1}),
    ("/generate", {"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "("}}}),
    ("/generate", []),
]


def cases(draw):
    """Requests whose answers depend on nothing else. Their prompts share prefixes."""
    stems, words = [tiny.prompt(150, seed) for seed in range(3)], tiny.tokenizer().decode(tiny.prompt(99))
    for seed in range(25):
        tokens = draw.choice(stems)[: draw.randint(1, 150)] + tiny.prompt(draw.randint(1, 9), 10 + seed)
        text, length = words[: draw.randint(1, 120)], draw.choice([1, 5, 20, 40, 130])
        greedy, messages = {"temperature": 0, "max_tokens": length}, [{"role": "user", "content": text}]
        sampled = {"temperature": 0.8, "seed": seed, "n": 2, "top_p": 0.9, "presence_penalty": seed % 2}
        yield "/v1/completions", greedy | {"prompt": tokens}
        yield "/v1/completions", greedy | {"prompt": tokens, "stream": True, "stop": "e"}
        yield "/v1/completions", greedy | {"prompt": tokens, "stream": True, "logprobs": 1} | sampled
        yield "/v1/chat/completions", greedy | {"messages": messages, "stream": bool(seed % 2)}
        yield "/v1/messages", greedy | {"model": "tiny", "messages": messages}
        grammar = {"type": "regex", "value": f"[a-z]{{{length}}}"}
        yield "/generate", {"inputs": text, "parameters": {"max_new_tokens": 140, "grammar": grammar}}


def texts(events):
    """Each choice's text, from a body or from a stream's events."""
    joined = Counter()
    for event in events:
        for choice in event.get("choices", [{"index": 0, "text": json.dumps(event.get("content"))}]):
            text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
            joined[choice["index"]] = (joined[choice["index"]] or "") + event.get(
                "generated_text", text or ""
            )
    return dict(joined)


async def ask(session, path, body):
    """The texts, or the error."""
    async with session.post(path, json=body) as reply:
        raw = await reply.text()
    if reply.status != 200:
        return reply.status, raw
    assert not body.get("stream") or raw.endswith("data: [DONE]\n\n")
    events = [json.loads(one) for one in (re.findall(r"^data: ({.*)", raw, re.MULTILINE) or [raw])]
    return (500, raw) if "error" in events[-1] else texts(events)


async def leave(session, draw):
    body = {"prompt": tiny.prompt(60, draw.randrange(9)), "max_tokens": 400, "ignore_eos": True}
    if draw.random() < 0.5:
        async with session.post("/v1/completions", json=body | {"stream": True}) as reply:
            await reply.content.readline()
            reply.close()
    else:
        asking = asyncio.create_task(ask(session, "/v1/completions", body))
        await asyncio.wait([asking], timeout=draw.random() / 50)
        asking.cancel()


async def metrics(session):
    async with session.get("/metrics") as reply:
        found = re.findall(r"^mortice_(\w+) (\S+)", await reply.text(), re.MULTILINE)
    return {name: float(value) for name, value in found}


async def soak(server, requests, kills):
    draw, front, outcomes, memory = random.Random(0), psutil.Process(server.process.pid), Counter(), {}
    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(total=600)) as session:
        known = [(path, body, await ask(session, path, body)) for path, body in cases(draw)]
        assert all(isinstance(answer, dict) for *_, answer in known)
        numbers, between_kills = iter(range(1, requests + 1)), int(KILLING_SHARE * requests) // kills

        async def client():
            for number in numbers:
                if number % between_kills == 0 and number // between_kills <= kills:
                    server.engine.kill()
                if number in (requests // 5, requests * 7 // 10, requests):
                    memory[number] = [one.memory_info().rss >> 20 for one in (front, server.engine)]
                if (kind := draw.random()) < 0.1:
                    await leave(session, draw)
                    outcomes["left"] += 1
                elif kind < 0.2:
                    status, _ = await ask(session, *draw.choice(BAD))
                    assert status in (400, 422)
                    outcomes["refused"] += 1
                else:
                    path, body, expected = draw.choice(known)
                    answer = await ask(session, path, body)
                    assert answer == expected or (isinstance(answer, tuple) and "error" in answer[1])
                    outcomes["right" if answer == expected else "explicit error"] += 1

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        deadline = time.monotonic() + 30
        while (last := await metrics(session))["requests_running"] or last["kv_cache_usage_ratio"]:
            assert time.monotonic() < deadline, "pages are still held"
            await asyncio.sleep(0.05)
    return outcomes, last, list(memory.values())


@pytest.mark.parametrize(("requests", "kills"), [(600, 2), pytest.param(20_000, 20, marks=pytest.mark.slow)])
def test_soak(tmp_path, requests, kills):
    tiny.make(tmp_path, "gemma3")
    with serving(tmp_path, tmp_path, "--kv-cache-tokens", 512, "--max-batch-tokens", 96) as server:
        started = time.monotonic()
        outcomes, last, (early, late, end) = asyncio.run(soak(server, requests, kills))
        assert "Traceback" not in server.log
    print(
        f"{dict(outcomes)} in {time.monotonic() - started:.0f} s; {last['preemptions_total']:.0f} preemptions"
    )
    print(f"MiB resident in the front and the engine, at 20%, 70% and the end: {early}, {late}, {end}")
    assert outcomes.total() == requests
    assert outcomes["explicit error"] <= kills
    assert (last["engine_restarts_total"], last["failovers_total"], last["requests_waiting"]) == (kills, 0, 0)
    assert last["preemptions_total"] > 0
    assert end[0] - early[0] < 20
    assert end[1] - late[1] < 20

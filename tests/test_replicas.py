"""Replicas on a Ray cluster of this machine's own."""

import ipaddress
import json
import random
import re
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import tiny
from live import serving, wait_until
from mortice import MorticeError
from mortice.settings import Settings

with warnings.catch_warnings(action="ignore"):  # Ray's, about its own use of pydantic
    from mortice.server.replicas import build, routing
    from mortice.server.replicas.deployment import resources
    from mortice.server.replicas.local import share_out
    from mortice.server.replicas.routing import Placement, prefix_blocks

KEY = "sesame-9182-sesame"
REPLICA = "x-mortice-replica"


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.slow
def test_two_replicas_serve_and_go_on_when_one_is_killed(tmp_path):
    model = tiny.make(tmp_path, max_position_embeddings=50_000)
    flags = "--replicas=2", "--attention-plugin=sdpa", "--no-tuned-ops", "--kv-cache-tokens=50000"
    with (
        tempfile.TemporaryDirectory() as ray_folder,  # pytest's paths are too long for Ray's sockets
        serving(tmp_path, tmp_path, *flags, "--api-key", KEY, env={"RAY_TMPDIR": ray_folder}) as server,
    ):
        client = server.client.with_options(api_key=KEY)
        create = client.completions.with_raw_response.create
        endless = {"max_tokens": 40_000, "extra_body": {"ignore_eos": True}}

        def ask(prompt, **more):
            return create(model="tiny", prompt=prompt, temperature=0, **{"max_tokens": 6} | more)

        def expected(prompt):
            output = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
            return tiny.tokenizer().decode(output[0, len(prompt) :], skip_special_tokens=True)

        def held():
            """Requests that run or wait on each replica."""
            counts = Counter()
            for family in text_string_to_metric_families(client.get(f"{server.url}/metrics", cast_to=str)):
                if family.name in ("mortice_requests_running", "mortice_requests_waiting"):
                    counts.update({sample.labels["replica"]: sample.value for sample in family.samples})
            return dict(counts)

        # A prefix stays on its replica, where it is found in the cache, and prefixes spread over both.
        homes = {}
        for seed in range(40):
            if seed >= 4 and len(homes) == 2:
                break
            prefix = tiny.prompt(160, seed)
            first, *others = (ask([*prefix, last]) for last in range(3, 7))
            assert {other.headers[REPLICA] for other in others} == {first.headers[REPLICA]}
            assert all(other.parse().usage.prompt_tokens_details.cached_tokens >= 128 for other in others)
            homes[first.headers[REPLICA]] = prefix
        (doomed, prefix), (survivor, _) = homes.items()

        assert ask(prefix).parse().choices[0].text == expected(prefix)
        assert "".join(chunk.choices[0].text for chunk in ask(prefix, stream=True).parse()) == expected(
            prefix
        )
        with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
            ask([10**6])
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()

        # Tokens come before the end, and a client that leaves frees its place, streaming or not.
        with ask(prefix, stream=True, **endless).parse() as stream:
            next(stream)
            wait_until(lambda: held() == {doomed: 1, survivor: 0})
        wait_until(lambda: held() == {doomed: 0, survivor: 0}, 10)
        with pytest.raises(openai.APITimeoutError):
            ask(prefix, timeout=0.5, **endless)
        wait_until(lambda: held() == {doomed: 0, survivor: 0}, 10)

        processes = psutil.Process(server.process.pid).children(recursive=True)
        listening = [c for one in processes for c in one.net_connections() if c.status == psutil.CONN_LISTEN]
        assert len(listening) > 10 and all(is_loopback(c.laddr.ip) for c in listening)
        assert not any("dashboard.py" in word for one in processes for word in one.cmdline())

        # A reply that has not begun moves to the other replica. One that has is cut, and does not just end.
        victim = psutil.Process(
            int(re.search(rf"Replica {doomed} is ready, as process (\d+)", server.log)[1])
        )
        (engine,) = victim.children()
        stream = ask(prefix, stream=True, **endless).parse()
        next(stream)
        engine.suspend()
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(ask, prefix)
            wait_until(lambda: held()[doomed] == 2)
            victim.kill()
            engine.resume()
            assert waiting.result().headers[REPLICA] == survivor
            assert waiting.result().parse().choices[0].text == expected(prefix)
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            list(stream)
        for prefix in homes.values():
            assert ask(prefix).parse().choices[0].text == expected(prefix)

        processes += psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until(lambda: not any(one.is_running() and one.status() != "zombie" for one in processes), 20)
        written = [file for file in Path(ray_folder).rglob("*") if file.is_file()]
        assert written and not any(KEY.encode() in file.read_bytes() for file in written)


def conversation(*turns, **more):
    return prefix_blocks(json.dumps({"messages": [{"content": turn} for turn in turns], **more}).encode())


def test_a_prefix_is_the_prompt_s_alone():
    system = "Be brief. " * 60
    blocks = conversation(system, "a" * 900)
    assert conversation(system, "a" * 900, "more" * 99, seed=1)[: len(blocks)] == blocks
    assert len(set(conversation(system, "b" * 900)) & set(blocks)) == len(system) // routing.BLOCK_BYTES
    assert not set(conversation(system, "a" * 900, cache_salt="tenant")) & set(blocks)
    for body in b"", b"[1]", b'{"prompt": "cut', b'{"\xff": 1}', b'{"prompt": ' + b"[" * 10**5:
        assert prefix_blocks(body) == []


def test_a_popular_prefix_spreads_and_conversations_stay_put():
    placement, loads, homes, system = Placement(), dict.fromkeys("abc", 0), {}, "Be brief. " * 60
    for user in range(300):
        blocks = conversation(system, f"{user} " * 300)
        homes[user] = placement.rank(blocks, loads)[0]
        placement.record(homes[user], blocks)
        loads[homes[user]] += 1
    assert max(loads.values()) - min(loads.values()) <= 1
    for user, home in homes.items():
        assert placement.rank(conversation(system, f"{user} " * 300, "And then?"), loads)[0] == home


def test_gateways_agree_on_a_new_prefix_and_forget_old_ones(monkeypatch):
    monkeypatch.setattr(routing, "BLOCKS_A_REPLICA", 50)
    draw, one, other = random.Random(0), Placement(), Placement()
    for _ in range(100):
        blocks = conversation(draw.randbytes(300).hex())
        home = one.rank(blocks, {name: draw.randrange(8) for name in "abc"})[0]
        assert other.rank(blocks, {name: draw.randrange(8) for name in "cba"})[0] == home
        one.record(home, blocks)
    assert [len(sent) for sent in one._sent.values()] == [50, 50, 50]


def test_replicas_ask_for_what_they_need():
    settings = Settings.load(model="m", replicas=2, tensor_parallel_size=4)
    assert resources(settings) == {"num_cpus": 4, "num_gpus": 4}
    assert resources(share_out(settings, cpus=64, gpus=8)) == {"num_cpus": 32, "num_gpus": 4}
    on_cpus = share_out(settings, cpus=9, gpus=0)
    assert (resources(on_cpus), on_cpus.memory_fraction) == ({"num_cpus": 4, "num_gpus": 0}, 0.4)
    with pytest.raises(MorticeError, match="2 replicas need 8 GPUs, and this machine has 7"):
        share_out(settings, cpus=64, gpus=7)
    for arguments, words in ({"API-key": KEY}, "Ray shows"), ({"device": "cuda:1"}, "Ray picks"):
        with pytest.raises(MorticeError, match=words):
            build({"model": "m", **arguments})

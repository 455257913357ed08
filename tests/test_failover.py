"""Plugins that lie, raise, crash and hang, before the server is up and under load."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

import tiny
from faulty_plugins import FATAL_LENGTH
from live import install, mortice, refusal, serving, wait_until

REASONS = {
    "liar": "failed in the probe of prefill: its output is off by",
    "imageless": "failed in the probe of prefill: RuntimeError: CUDA error: no kernel image is available",
    "segfaulter": "failed in the probe of prefill: the engine was ended by SIGSEGV",
    "spinner": "failed in the probe of prefill: it hung",
    "sleeper": "failed in building its kernel: it hung",
    "toolless": "needs the program no-such-compiler",
}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    return folder, tiny.make(folder, "mistral")


def installed(folder, *names):
    install(folder / "site", "faulty", **{name: f"faulty_plugins:{name}" for name in names})
    return {"PYTHONPATH": f"{folder / 'site'}:{Path(__file__).parent}"}


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(tiny.logprobs_after(model, tokens)[-1].argmax()))
    return tiny.tokenizer().decode(tokens[len(prompt) :], skip_special_tokens=True)


def complete(server, prompt, count, **more):
    more = {"temperature": 0} | more
    return server.client.completions.create(
        model="tiny", prompt=prompt, max_tokens=count, extra_body={"ignore_eos": True}, **more
    )


def test_auto_gets_past_every_kind_of_fault(tmp_path, windowed):
    env = installed(tmp_path, *REASONS, "cold", "dated")
    with serving(tmp_path, windowed[0], "--hang-timeout", 3, env=env) as server:
        assert complete(server, [5] * 30, 8).choices[0].text == greedy(windowed[1], [5] * 30, 8)
        assert "is warm on numba" in server.log
        for name, reason in (REASONS | {"cold": "failed in the warm-up: RuntimeError"}).items():
            assert [line for line in server.log.splitlines() if name in line and reason in line], server.log
        assert "Traceback" not in server.log


@pytest.mark.parametrize("name", REASONS)
def test_a_named_plugin_is_refused_before_weights_are_looked_for(tmp_path, windowed, name):
    shutil.copy(windowed[0] / "config.json", tmp_path)
    flags = "--attention-plugin", name, "--port", 0, "--hang-timeout", 3
    assert f"{name}: {REASONS[name]}" in refusal("serve", tmp_path, *flags, env=installed(tmp_path, name))


def test_a_list_is_an_order_of_preference_and_a_slow_compile_is_no_hang(tmp_path, windowed):
    flags = (
        "--attention-plugin",
        "imageless,slow,numba",
        "--hang-timeout",
        3,
        "--plugin-options",
        "slow.seconds=5.5",
    )
    with serving(tmp_path, windowed[0], *flags, env=installed(tmp_path, "imageless", "slow")) as server:
        assert "is warm on slow" in server.log
        assert "Waiting for slow: building its kernel has taken 10 s" in server.log


@pytest.mark.parametrize("blow", ["kill", pytest.param("suspend", marks=pytest.mark.slow)])
def test_streams_go_on_unchanged_when_the_engine_is_killed_or_frozen(tmp_path, windowed, blow):
    with serving(tmp_path, windowed[0], "--hang-timeout", 3, env=installed(tmp_path, "dawdler")) as server:
        sampled = {"temperature": 1, "seed": 5, "frequency_penalty": 0.5, "echo": True, "logprobs": 0}
        expected = complete(server, [7] * 9, 150, **sampled).choices[0]
        text, blows = "", 0
        with ThreadPoolExecutor() as pool:
            beside = pool.submit(complete, server, [7] * 9, 150, **sampled)
            for number, chunk in enumerate(complete(server, [5] * 30, 150, stream=True)):
                text += chunk.choices[0].text
                if number in (10, 50, 90):
                    getattr(server.engine, blow)()
                    blows += 1
        assert text == greedy(windowed[1], [5] * 30, 150)
        assert beside.result().choices[0].logprobs.tokens == expected.logprobs.tokens
        assert server.log.count("The engine is lost") == blows == 3
        assert server.log.count("is warm on dawdler") == 4


def test_a_plugin_that_fails_under_load_is_replaced(tmp_path, windowed):
    with serving(tmp_path, windowed[0], env=installed(tmp_path, "late")) as server:
        prompt = tiny.prompt(FATAL_LENGTH - 10)
        text = "".join(chunk.choices[0].text for chunk in complete(server, prompt, 30, stream=True))
        assert text == greedy(windowed[1], prompt, 30)
        assert "is warm on numba" in server.log


def test_a_request_that_kills_every_engine_fails_alone(tmp_path, windowed):
    env = installed(tmp_path, "late", "late_too")
    with serving(tmp_path, windowed[0], "--attention-plugin", "late,late_too", env=env) as server:
        with ThreadPoolExecutor() as pool:
            innocent = [pool.submit(complete, server, tiny.prompt(9, seed), 120) for seed in (1, 2)]
            with pytest.raises(openai.InternalServerError, match="stopped the engine each time"):
                complete(server, tiny.prompt(FATAL_LENGTH), 5)
        for seed, reply in zip((1, 2), innocent, strict=True):
            assert reply.result().choices[0].text == greedy(windowed[1], tiny.prompt(9, seed), 120)
        assert complete(server, [5], 3).usage.completion_tokens == 3
        # The request was at fault, so the first choice is back.
        assert "is warm on late," in server.log.splitlines()[-1]


def test_a_client_that_leaves_does_not_cost_the_server_its_best_plugin(tmp_path, windowed):
    env = installed(tmp_path, "late", "late_too")
    with serving(tmp_path, windowed[0], "--attention-plugin", "late,late_too", env=env) as server:
        with complete(server, tiny.prompt(FATAL_LENGTH), 5, stream=True):
            wait_until(lambda: "Leaving late out" in server.log)
        assert complete(server, [5], 3).usage.completion_tokens == 3
        assert "is warm on late," in server.log.splitlines()[-1]


def test_a_kill_during_a_restart_blames_nobody(tmp_path, windowed):
    with serving(tmp_path, windowed[0], "--attention-plugin", "numba") as server:
        first = server.engine
        first.kill()
        wait_until(lambda: {*psutil.Process(server.process.pid).children()} - {first}).pop().kill()
        assert complete(server, [5] * 30, 8).choices[0].text == greedy(windowed[1], [5] * 30, 8)
        assert "Trying again" in server.log


@pytest.mark.slow
def test_restarts_are_bounded(tmp_path, windowed):
    with serving(tmp_path, windowed[0], "--attention-plugin", "sdpa", "--no-tuned-ops") as server:
        for count in range(1, 10):
            wait_until(lambda count=count: server.log.count("is warm") == count)
            server.engine.kill()
        assert server.process.wait(30) == 1
        assert server.log.splitlines()[-1].startswith("Error: Giving up after 8 restarts")


def test_broken_plugins_are_listed_and_disturb_nothing(tmp_path):
    env = installed(tmp_path, "dated")
    (tmp_path / "site/exits.py").write_text("raise SystemExit('no licence')")
    install(tmp_path / "site", "broken", absent="no_such_module", exits="exits")
    listing = json.loads(mortice("plugins", "--json", env=env).stdout)
    reasons = {broken["name"]: broken["reason"] for broken in listing["broken"]}
    assert "No module named 'no_such_module'" in reasons["absent"]
    assert "no licence" in reasons["exits"]
    assert "contract version 0" in reasons["dated"]
    assert {"sdpa", "numba"} <= listing["attention"].keys()
    assert "contract version 0" in refusal("plan", "any", "--attention-plugin", "dated", env=env)


def test_two_plugins_of_one_name_are_an_error_unless_one_may_not_load(tmp_path):
    install(tmp_path, "copycat", second="mortice_attention_sdpa")
    env = {"PYTHONPATH": str(tmp_path)}
    assert "mortice-attention-sdpa and copycat" in refusal("plugins", env=env)
    listing = json.loads(mortice("plugins", "--json", env=env | {"MORTICE_PLUGINS": "sdpa"}).stdout)
    assert list(listing["attention"]) == ["sdpa"]
    assert "llama" in listing["families"]

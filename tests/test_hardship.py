"""A start that is interrupted or short of something ends in a message or a server, and leaves no process."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import tiny
from live import COMMAND, install, refusal, serving, wait_until

slow = pytest.mark.slow


def gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


@pytest.mark.parametrize(
    ("plugin", "sign"),
    [
        ("numba", ""),
        ("slow", "The plan"),  # a compiler is at work
        pytest.param("spinner", "The plan", marks=slow),
        pytest.param("numba", "The plan", marks=slow),
        pytest.param("cold,numba", "failed in the warm-up", marks=slow),
        pytest.param("numba", "Serving", marks=slow),
    ],
)
def test_ctrl_c_at_each_stage(tmp_path, tiny_llama, plugin, sign):
    install(
        tmp_path / "site",
        "faulty",
        **{name: f"faulty_plugins:{name}" for name in ("slow", "spinner", "cold")},
    )
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{Path(__file__).parent}"}
    flags = (
        "--attention-plugin",
        plugin,
        "--plugin-options",
        "slow.seconds=60",
        "--device",
        "cpu",
        "--port",
        "0",
    )
    with (log := tmp_path / "log").open("w") as file:
        command = [*COMMAND, "serve", tiny_llama[0], *flags]
        front = psutil.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        wait_until(lambda: sign in log.read_text() and len(front.children(True)) > (plugin == "slow"))
        children = front.children(recursive=True)
        os.killpg(front.pid, signal.SIGINT)  # as a terminal does
        assert front.wait(20) == -signal.SIGINT
        wait_until(lambda: gone(children), 10)
        assert "Traceback" not in log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(front.pid, signal.SIGKILL)


def test_a_compiler_does_not_outlive_a_killed_front(tmp_path, tiny_llama):
    install(tmp_path / "site", "faulty", slow="faulty_plugins:slow")
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{Path(__file__).parent}"}
    with serving(
        tmp_path, tiny_llama[0], "--plugin-options", "slow.seconds=60", env=env, wait=False
    ) as server:
        front = psutil.Process(server.process.pid)
        children = wait_until(lambda: len(found := front.children(recursive=True)) > 1 and found)
    wait_until(lambda: gone(children), 10)


@slow
def test_no_folder_that_can_be_written(tmp_path, tiny_llama):
    # numba may then keep its code only beside the source, which a system-wide install forbids too.
    nowhere = {"HOME": "/proc/nobody", "NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator"}
    with serving(tmp_path, tiny_llama[0], env=nowhere) as server:
        assert server.client.completions.create(
            model="tiny", prompt="a", max_tokens=2
        ).usage.completion_tokens
        assert "is warm on numba" in server.log
        assert "Running without" not in server.log


def test_a_model_that_memory_cannot_hold_is_refused_before_it_loads(tmp_path, tiny_llama):
    config = json.loads((tiny_llama[0] / "config.json").read_text()) | {"intermediate_size": 2**30}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "leave no room for a cache" in refusal("serve", tmp_path, "--port", 0, "--device", "cpu")


@slow
def test_memory_that_runs_out_during_the_load(tmp_path):
    tiny.make(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"intermediate_size": 2**15, "num_hidden_layers": 80})
    )
    limited = ["bash", "-c", 'ulimit -d 2000000; exec "$@"', "-", *COMMAND]
    flags = "--load-format", "dummy", "--port", "0", "--device", "cpu"
    done = subprocess.run([*limited, "serve", tmp_path, *flags], capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    assert "ran out of memory" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr

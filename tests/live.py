"""The `mortice` command in a process of its own, and plugins that are installed only for it."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil

COMMAND = [sys.executable, "-m", "mortice"]


def mortice(*arguments, env=None):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=300,
    )


def refusal(*arguments, env=None):
    """The one sentence with which a command fails."""
    done = mortice(*arguments, env=env)
    assert done.returncode in (1, 2), done.stderr
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Error: ")
    return done.stderr.splitlines()[-1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the wait timed out"
        time.sleep(0.02)
    return result


def install(folder, package, **entry_points):
    """Make `folder`, once it is on the path, hold a package with these entry points."""
    info = Path(folder, f"{package.replace('-', '_')}-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[mortice]\n" + "".join(f"{k} = {v}\n" for k, v in entry_points.items())
    )


class Server:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file

    @property
    def log(self):
        return self._log_file.read_text()

    def wait(self):
        def url():
            assert self.process.poll() is None, self.log
            return re.search(r"at (http://\S+)\n", self.log)

        self.url = wait_until(url)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, timeout=120)
        return self

    @property
    def engine(self):
        return psutil.Process(int(re.findall(r"Engine (\d+) is warm", self.log)[-1]))


@contextmanager
def serving(folder, model, *flags, env=None, wait=True):
    log_file = Path(folder, "server.log")
    with log_file.open("w") as log:
        command = [
            *COMMAND,
            "serve",
            str(model),
            "--device",
            "cpu",
            "--port",
            "0",
            "--served-model-name",
            "tiny",
            *map(str, flags),
        ]
        process = subprocess.Popen(command, env=os.environ | (env or {}), stdout=log, stderr=log)
    try:
        server = Server(process, log_file)
        yield server.wait() if wait else server
    finally:
        process.kill()
        process.wait()

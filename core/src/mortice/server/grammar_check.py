"""Tries grammars in a process of its own, since llguidance can overflow its stack on a caller's schema.

It answers each line of its input with a line that is empty if all is well, and ends with that input.
"""

import contextlib
import resource
import signal
import subprocess
import sys
import threading
from functools import lru_cache
from queue import Empty, SimpleQueue

from llguidance import LLMatcher

CPU_SECONDS = 10
MEMORY_BYTES = 2**31
STACK_BYTES = 2**21
"""A quarter of what the engine's threads have, so what passes here is safe there."""
_idle: SimpleQueue["subprocess.Popen[bytes]"] = SimpleQueue()


@lru_cache(128)
def problem_with(grammar: str) -> str:
    """Empty if there is none. This blocks."""
    with contextlib.suppress(Empty):
        if (answer := _ask(_idle.get_nowait(), grammar)) is not None:
            return answer
    # Only the death of a new process says something of the grammar.
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    checker = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
    )
    answer = _ask(checker, grammar)
    return "it is too deep or too complex to compile." if answer is None else answer


def _ask(checker: "subprocess.Popen[bytes]", grammar: str) -> str | None:
    assert checker.stdin and checker.stdout
    with contextlib.suppress(BrokenPipeError):
        checker.stdin.write(grammar.encode() + b"\n")
        checker.stdin.flush()
        if answer := checker.stdout.readline():
            _idle.put(checker)
            return answer.decode().strip()
    checker.communicate()
    return None


def _serve() -> None:
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        failed, messages = LLMatcher.validate_grammar_with_warnings(line.decode())
        answer = " ".join(messages[0].split())[:400] if failed else ""
        sys.stdout.buffer.write(answer.encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already, or macOS takes none
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()

"""A tiny checkpoint whose template has tools and reasoning, and a server whose engine follows a script."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from functools import cache
from pydoc_data.topics import topics
from types import SimpleNamespace

import transformers
import uvicorn
from tokenizers import ByteLevelBPETokenizer

import tiny
from live import wait_until
from mortice.engine.messages import Progress, Results, Stage
from mortice.server.admission import Admission
from mortice.server.app import create_app, drop_stalled_readers
from mortice.server.frontend import Frontend
from mortice.server.process import EngineLost
from mortice.server.service import Service
from mortice.server.supervisor import Supervisor
from mortice.server.tokenizer import Tokenizer
from mortice.settings import Settings

EOS = 2
FATAL = 77
"""A prompt that begins with this token, or this as the script, stops the scripted engine."""
TEMPLATE = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}{% endif %}"
)
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL = ["<|pad|>", "<|turn|>", "<|end|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]


@cache
def tokenizer():
    trained = ByteLevelBPETokenizer()
    size = tiny.VOCABULARY - len(ADDED)
    trained.train_from_iterator(topics.values(), size, special_tokens=SPECIAL, show_progress=False)
    trained.add_tokens(ADDED)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<|end|>", chat_template=TEMPLATE
    )


def make(folder):
    model = tiny.make(folder, max_position_embeddings=2048)
    tokenizer().save_pretrained(folder)
    return model


class ScriptedEngine:
    """Answers every request with `script`, a token a message. While that is `None`, it answers nothing."""

    def __init__(self):
        self.script, self.requests, self.aborted = "", [], []
        self._results = asyncio.Queue()

    @property
    def prompt(self):
        return tokenizer().decode(self.requests[-1].prompt)

    def send(self, work):
        self.requests += work.add
        self.aborted += work.abort
        for request in work.add if self.script is not None else ():
            if request.prompt[0] == FATAL or self.script == FATAL:
                self._results.put_nowait(None)
                return
            tokens = [*tokenizer().encode(self.script), EOS][: request.max_tokens]
            for number, token in enumerate(tokens, 1):
                finish = "stop" if token == EOS else "length" if number == len(tokens) else None
                self._results.put_nowait(Results([Progress(request.id, token, finish)], 0))

    async def receive(self):
        await asyncio.sleep(0)
        if (results := await self._results.get()) is None:
            raise EngineLost("it crashed", Stage("a step"))
        return results

    def begin(self, stage):
        pass

    def stop(self):
        pass


@contextmanager
def scripted_server(**settings):
    engine, service = ScriptedEngine(), Service("tiny")
    app = create_app(service, Settings(model="tiny", **settings))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    plan = SimpleNamespace(
        cache_tokens=4096,
        device=SimpleNamespace(type="cpu"),
        context=SimpleNamespace(max_sequences=256),
        plugins=["scripted"],
    )

    plan.attention, running = [], SimpleNamespace(process=engine, plan=plan, max_model_len=2**17)

    async def serve(listener):
        supervisor = Supervisor(SimpleNamespace(launch=lambda: asyncio.sleep(0, running)), running)
        service.frontend = Frontend(
            supervisor, Admission(tiny.VOCABULARY, {}, [EOS]), Tokenizer(tokenizer(), None)
        )
        await server.serve([listener])
        await supervisor.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        drop_stalled_readers(listener)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=lambda: asyncio.run(serve(listener)))).start()
        try:
            wait_until(lambda: server.started)
            yield SimpleNamespace(url=url, engine=engine, service=service)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()

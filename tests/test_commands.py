"""`mortice generate`, `chat` and `bench offline`."""

import io
import json
import os
import pty
import random
import signal
import subprocess
import unicodedata
from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

import manual
import tiny
from live import COMMAND, wait_until
from mortice import LLM, Completion, MorticeError, SamplingParams
from mortice.cli import batch, cli, lines, options
from mortice.cli.terminal import plain

QUICK = "--device=cpu", "--attention-plugin=sdpa", "--no-tuned-ops", "--kv-cache-tokens=50000"
ESCAPE = tiny.tokenizer().encode("\x1b")[0]


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """`tiny_llama`, with a context that a reply cannot fill before it is interrupted."""
    folder = tmp_path_factory.mktemp("endless")
    tiny.make(folder, max_position_embeddings=50_000)
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    return folder


@pytest.fixture(scope="module")
def llm(endless):
    with LLM(endless, device="cpu", attention_plugin="sdpa", tuned_ops=False, kv_cache_tokens=50_000) as llm:
        yield llm


@pytest.fixture
def run(llm, monkeypatch, tmp_path):
    """A command in this process, on an engine that the tests share."""
    monkeypatch.setattr("mortice.llm.LLM", lambda **settings: nullcontext(llm))
    monkeypatch.setattr(options.logs, "configure", lambda settings: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    return lambda *words, input=None: CliRunner().invoke(cli, list(map(str, words)), input)


def greedy(model, prompt, count):
    """transformers' own continuation of text or of a conversation."""
    tokenizer = tiny.tokenizer()
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor([tokenizer.encode(prompt)])
    output = model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(output, skip_special_tokens=True)


def said(role, content):
    return {"role": role, "content": content}


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_one_prompt(run, tiny_llama):
    words = "generate", "m", "The list", "--temperature", 0, "--max-tokens", 9
    assert run(*words).stdout == plain(greedy(tiny_llama[1], "The list", 9)) + "\n"
    conversation = [said("system", "Be brief."), said("user", "The list")]
    assert run(*words, "--system", "Be brief.").stdout == plain(greedy(tiny_llama[1], conversation, 9)) + "\n"


def test_bad_lines_are_reported_by_number_and_the_rest_are_done(run, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 20_000)
    bad = {
        b'{"prompt": "cut': "JSON is malformed",
        b'["prompt"]': "Expected `object`",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "a", "max_token": 3}': "unknown field `max_token`",
        b'{"prompt": "a", "\\u001b[2J": 3}': "unknown field `\\u001b[2j`",
        b'{"prompt": "a", "top_p": 7}': "top_p must be",
        b'{"prompt": "a", "ignore_eos": "perhaps"}': "ignore_eos",
        b'{"prompt": "a", "max_tokens": 60000}': "exceed the context",
        b'{"prompt": [99999]}': "outside the vocabulary",
        b'{"id": 1}': 'either "prompt" or "messages"',
        b'{"messages": [{"content": "a"}]}': "needs a role",
        b'{"id": ' + b"[" * 9000: "recursion",
        b" " * 50_000 + b"{}": "longer than 20,000",
    }
    good = [
        b'\xef\xbb\xbf{"prompt": "The list", "max_tokens": 20.0, "id": {"row": "\\u2028"}}',
        b"",
        b'{"Messages": [{"role": "user", "content": "Hi"}], "prompt": null}',
    ]
    last = b'{"prompt": [5], "logit_bias": {"%d": 100}, "logprobs": 1, "max_tokens": 2}' % ESCAPE
    (tmp_path / "in").write_bytes(b"\r\n".join([*good, *bad, last]))
    done = run("generate", "m", "--input", "in", "--temperature", 0, "--max-tokens", 4)

    *reports, summary = done.stderr.splitlines()
    assert (done.exit_code, summary) == (1, f"3 done, {len(bad)} failed.")
    for number, (report, words) in enumerate(zip(reports, bad.values(), strict=True), len(good) + 1):
        assert report.startswith(f"Line {number}: ") and words in report
    results = records(done.stdout)
    assert [(one["line"], one["text"]) for one in results] == [
        (1, greedy(tiny_llama[1], "The list", 20)),
        (3, greedy(tiny_llama[1], [said("user", "Hi")], 4)),
        (len(good) + len(bad) + 1, "\x1b\x1b"),
    ]
    assert results[0]["id"] == {"row": "\u2028"}
    assert [entry["token_id"] for entry in results[2]["logprobs"]] == [ESCAPE, ESCAPE]


def test_results_are_never_overwritten(run, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "a"}\n')
    for flags, words in ((), "is not empty"), (["--resume"], "Line 1 of in is not a result"):
        assert words in str(run("generate", "m", "-i", "in", "-o", "in", *flags).exception)
    assert (tmp_path / "in").read_text() == '{"prompt": "a"}\n'
    full = run("generate", "m", "-i", "in", "-o", "/dev/full", "--max-tokens", 1).exception
    assert isinstance(full, MorticeError) and "No space left" in str(full)


def test_an_interrupted_run_keeps_what_it_finished_and_resumes(run, endless, tmp_path):
    """Line 1 is slow, so the results of the others wait for it. The input stays open, as a pipe's does."""
    slow, quick = '{"prompt": "a", "ignore_eos": true}\n', '{"prompt": "b", "max_tokens": 1}\n'
    command = [*COMMAND, "generate", endless, *QUICK, "-i", "-", "-o", "out", "--max-sequences", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        print(slow, quick * 8, "{}", sep="", file=process.stdin, flush=True)
        next(line for line in process.stderr if line.startswith("Line 10:"))
        process.terminate()
        assert process.wait(60) == 130
        assert "Interrupted: " in process.stderr.read()
    kept = [one["line"] for one in records((tmp_path / "out").read_text())]
    assert kept[:5] == [2, 3, 4, 5, 6]

    with (tmp_path / "out").open("a") as file:
        file.write('{"line":1,"te')
    (tmp_path / "in").write_text(quick * 10)
    assert run("generate", "m", "-i", "in", "-o", "out", "--resume").exit_code == 0
    after = [one["line"] for one in records((tmp_path / "out").read_text())]
    assert after[: len(kept)] == kept and sorted(after) == [*range(1, 11)]


def test_a_long_file_keeps_the_window_full_and_no_fuller():
    """A stand-in engine finishes one request at random, and only once it has a full window."""
    total, window, open_, shuffle = 10_000, 32, [], random.Random(0)

    def submit(prompt, params):
        future = Future()
        open_.append((future, prompt))
        assert len(open_) <= window
        while len(open_) == window or (open_ and prompt == str(total)):
            finished, text = open_.pop(shuffle.randrange(len(open_)))
            finished.set_result(Completion([1], text))
        return future

    out = io.BytesIO()
    numbered = ((n, f'{{"prompt": "{n}"}}') for n in range(1, total + 1))
    parser = lines.Parser(SamplingParams(), [], chat=False)
    batch.Run(out, total, ()).complete(SimpleNamespace(submit=submit), numbered, parser, window)
    assert [one["text"] for one in records(out.getvalue())] == [str(n) for n in range(1, total + 1)]


def test_no_text_can_steer_a_terminal(run, llm, monkeypatch):
    every = "".join(map(chr, range(0x2100)))
    assert {c for c in plain(every) if unicodedata.category(c) in ("Cc", "Zl", "Zp")} == {"\n", "\t"}
    assert json.loads(plain(json.dumps(every, ensure_ascii=False))) == every

    stream, params = llm.stream, SamplingParams(max_tokens=1, logit_bias={ESCAPE: 100})
    monkeypatch.setattr(llm, "stream", lambda prompt, _: stream(prompt, params))
    assert run("generate", "m", "a").stdout == "\\u001b\n"
    assert run("chat", "m", input="a\n").stdout.startswith("\\u001b ")


def test_chat_remembers_until_it_is_cleared(run, tiny_llama):
    typed = f"Hi\n\n{'too long ' * 30_000}\nMore\n/clear\nMore\n/exit\nUnread\n"
    done = run("chat", "m", "--temperature", 0, "--max-tokens", 5, input=typed)
    first = greedy(tiny_llama[1], [said("user", "Hi")], 5)
    second = greedy(tiny_llama[1], [said("user", "Hi"), said("assistant", first), said("user", "More")], 5)
    afresh = greedy(tiny_llama[1], [said("user", "More")], 5)
    assert second != afresh
    assert done.stdout == "".join(
        f"{plain(one)} [cut at the token limit]\n" for one in (first, second, afresh)
    )
    assert done.exit_code == 0 and "That message was left out" in done.stderr


def test_ctrl_c_ends_a_reply_and_not_the_chat(endless):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command = [*COMMAND, "chat", endless, *QUICK, "--log-level", "warning"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)

    with process, open(ours, "r+b", 0) as terminal, open(theirs, "rb"):  # noqa: PTH123

        def read_until(condition):
            shown = bytearray()
            wait_until(lambda: shown.extend(terminal.read() or b"") or condition(shown))
            return shown

        try:
            read_until(lambda shown: shown.endswith(b"\n> "))
            for _ in range(2):
                terminal.write(b"Hi\n")
                assert b"\n> " not in read_until(lambda shown: len(shown) > 40)
                os.killpg(process.pid, signal.SIGINT)  # as a terminal does: the engine gets it too
                shown = read_until(lambda shown: shown.endswith(b"\n> "))
                assert b"Traceback" not in shown and b"WARNING" not in shown
            terminal.write(b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_closing_a_stream_aborts_its_request(llm):
    stream = llm.stream("a", SamplingParams(ignore_eos=True))
    next(stream)
    (job,) = llm._frontend.supervisor._jobs.values()
    stream.close()
    wait_until(lambda: not llm._frontend.supervisor._jobs)
    assert len(job.output) < job.request.max_tokens


def test_the_manual_s_python_examples(llm, monkeypatch, capsys):
    monkeypatch.setattr("mortice.LLM", lambda name: nullcontext(llm))
    names = {}
    for code in manual.examples("api.md")[1], *manual.examples("cli.md"):
        exec(code, names)
    assert names["future"].result().text in capsys.readouterr().out


def test_bench_offline_counts_what_it_ran(run):
    load = "--requests", 5, "--prompt-tokens", 10, "--shared-prefix", 3, "--output-tokens", 7
    figures = json.loads(run("bench", "offline", "m", *load, "--vocabulary", 500, "--json").stdout)
    assert (figures["requests"], figures["prompt_tokens"], figures["output_tokens"]) == (5, 65, 35)
    assert figures["output_tokens_per_second"] == pytest.approx(35 / figures["seconds"])
    assert "outside the vocabulary" in str(run("bench", "offline", "m", *load).exception)

import json
import os
import shlex
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from mortice.errors import MorticeError

AROUND_GROUP_3 = ("--case", "group/[234]-decode/float32")


def statuses(outcome):
    return [case["status"] for case in outcome["cases"].values()]


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("plan=segfault", "it crashed (Segmentation fault) in plan or run"),
        ("create=segfault", "it crashed (Segmentation fault) in create"),
        ("plan=exit", "it ended its process with code 0 in plan or run"),
        ("plan=spin", "it hung in plan or run, with no progress for 1 s"),
        ("create=sleep", "it hung in create, with no progress for 1 s"),
        (
            "plan=poison",
            "it raised RuntimeError: CUDA error: no kernel image is available (wrong_plugins.py:",
        ),
    ],
)
def test_a_crash_or_hang_fails_its_case_alone(examine, option, reason):
    outcome = examine("unruly", *AROUND_GROUP_3, "--plugin-option", option, "--timeout", 1)
    assert statuses(outcome) == ["passed", "failed", "passed"]
    assert outcome["cases"]["group/3-decode/float32"]["reason"].startswith(reason)
    assert outcome["exit_code"] == 1


def test_a_slow_compile_is_not_a_hang(examine):
    outcome = examine("unruly", *AROUND_GROUP_3, "--plugin-option", "create=spin", "--timeout", 1)
    assert statuses(outcome) == ["passed"] * 3


def test_several_jobs_give_the_same_results(examine):
    words = "unruly", "--case", "group/*/float32", "--plugin-option", "plan=segfault"
    alone, together = examine(*words), examine(*words, "--jobs", 3)
    assert together["cases"] == alone["cases"]
    assert (together["passed"], together["failed"]) == (16, 2)


def test_cases_left_by_stop_after_are_not_run(examine):
    outcome = examine("unruly", *AROUND_GROUP_3, "--plugin-option", "plan=oops", "--stop-after", 1)
    assert statuses(outcome) == ["passed", "failed", "not_run"]


def test_the_printed_command_repeats_the_failure_alone(invoke):
    first = invoke("--plugin", "unruly", *AROUND_GROUP_3, "--plugin-option", "plan=it's wrong")
    program, command, *words = shlex.split(first.stderr.splitlines()[-1])
    assert (program, command) == ("mortice", "conformance")
    cases = json.loads(invoke(*words, "--json").stdout)["plugins"]["unruly"]["cases"]
    assert list(cases) == ["group/3-decode/float32"]
    assert "it's wrong" in cases["group/3-decode/float32"]["reason"]


def test_cases_take_a_declared_page_size_and_the_rest_is_unsupported(examine):
    outcome = examine("narrow")
    cases = outcome["cases"]
    assert (outcome["failed"], outcome["not_run"], outcome["exit_code"]) == (0, 0, 0)
    assert cases["decode/page-edges/float32"] == {"status": "passed"}
    assert cases["declared/dim-64-group-2-page-192-plain/float32"] == {"status": "passed"}
    assert cases["page-size/16-mixed/float32"]["reason"].startswith("page size 16 (offers 96")
    assert cases["sinks/decode/float32"] == {"status": "unsupported", "reason": "sinks (not offered)"}


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        ("for-a-gpu", "needs the device cuda sm90"),
        ("lacks-a-library", "needs mortice-absent-library, which is not installed"),
        ("lacks-a-tool", "needs the program mortice-absent-compiler, which is not on PATH"),
    ],
)
def test_a_named_plugin_that_ran_nothing_is_an_error(examine, plugin, reason):
    outcome = examine(plugin, "--case", "prefill/1/float16")
    assert outcome["cases"] == {"prefill/1/float16": {"status": "not_run", "reason": reason}}
    assert outcome["exit_code"] == 1


def test_unnamed_plugins_may_run_nothing_and_a_broken_one_is_listed(invoke):
    result = invoke("--case", "graphs/plain/float16", "--json")
    document = json.loads(result.stdout)
    assert result.exit_code == 0
    assert document["plugins"]["for-a-gpu"]["not_run"] == document["plugins"]["right"]["unsupported"] == 1
    assert [one["name"] for one in document["broken"]] == ["broken"]


@pytest.mark.parametrize(
    ("words", "sentence"),
    [
        (("--plugin", "nonesuch"), "There is no attention plugin 'nonesuch'"),
        (("--plugin", "broken"), "cannot be used: it failed to load"),
        (("--plugin", "right", "--case", "windoe"), "No case matches 'windoe'"),
        (("--plugin", "right", "--device", "t4"), "only for `mortice plan`"),
        (("--plugin", "right", "--html", "absent/folder/report.html"), "Cannot write"),
    ],
)
def test_bad_input_gets_a_sentence(invoke, words, sentence):
    error = invoke(*words).exception
    assert isinstance(error, MorticeError)
    assert sentence in str(error)


def test_the_report_is_self_contained_and_keeps_a_plugins_words_as_text(invoke, tmp_path):
    name, message, path = "<i>[red]marked-up", '"><script src=x></script>[/b]', tmp_path / "report.html"
    result = invoke("--plugin", name, *AROUND_GROUP_3, "--plugin-option", f"plan={message}", "--html", path)
    assert name in result.stdout
    assert message in result.stderr

    tags, links, text = set(), [], []

    class Reader(HTMLParser):
        handle_data = text.append

        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for key, value in attributes if key in ("src", "href"))

    Reader().feed(path.read_text())
    assert tags.isdisjoint({"i", "script", "link"})
    assert set(links) == {"#plugin-1"}
    assert {name, "1 failed", "1 passed"} <= set(text)
    assert any(message in piece for piece in text)


def python(*words, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [sys.executable, *words], env=environment, capture_output=True, text=True, **options
    )


def test_offering_the_command_imports_nothing_heavy():
    script = "import sys, mortice_conformance as m; m.mortice_commands(); print(*sys.modules)"
    assert {"torch", "numpy", "rich", "jinja2"}.isdisjoint(python("-c", script, check=True).stdout.split())


def test_what_a_plugin_prints_stays_out_of_the_json(wrong_plugins):
    script = "from mortice_conformance.command import conformance; conformance()"
    result = python("-u", "-c", script, "--plugin", "unruly", "--device", "cpu", "--json", *AROUND_GROUP_3)
    assert json.loads(result.stdout)["plugins"]["unruly"]["passed"] == 3
    assert "chatter from a plugin" in result.stderr


def test_one_line_runs_the_suite_under_pytest(wrong_plugins, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "from mortice_conformance.testing import conformance_tests\n"
        "test_conformance = conformance_tests(\n"
        "    'unruly', 'group/[234]-decode/float32', 'graphs/plain', device='cpu', options={'plan': 'exit'}\n"
        ")\n"
    )
    output = python("-m", "pytest", "-q", cwd=tmp_path).stdout
    assert "1 failed, 2 passed, 3 skipped" in output
    assert "mortice conformance --plugin unruly --device cpu --case group/3-decode/float32" in output

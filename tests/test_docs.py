import re
import runpy
import subprocess
from pathlib import Path

from live import serving
from manual import MODEL, examples, swapped

ROOT = Path(__file__).parents[1]
PAGES = [
    *ROOT.glob("*.md"),
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("[cp]*/README.md"),
    *ROOT.glob("plugins/*/README.md"),
]


def test_generated_tables_are_current():
    for path, page in runpy.run_path(str(ROOT / "tools/generate_docs.py"))["generated"]().items():
        assert path.read_text(encoding="utf-8") == page, f"{path} is out of date: run `make docs`"


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_readme_s_examples_run(tmp_path, tiny_llama, capsys):
    (curl,) = re.findall(r"```sh\n(curl .*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    with serving(tmp_path, tiny_llama[0]) as server:
        command = swapped(curl, {"http://127.0.0.1:8000": server.url})
        assert b'"finish_reason"' in subprocess.run(command, shell=True, capture_output=True).stdout
    (code,), names = examples("../README.md"), {}
    exec(swapped(code, {MODEL: str(tiny_llama[0])}), names)
    names["llm"].close()
    assert capsys.readouterr().out.strip()

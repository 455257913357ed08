import re
import runpy
from pathlib import Path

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

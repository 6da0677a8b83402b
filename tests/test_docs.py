import re
from pathlib import Path

import pytest

import gpudrop as gd

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# Those about runs need files and minutes, and the tests of the commands cover them.
SAMPLES = [
    pytest.param(code, id=f"{path.stem}-{number}")
    for path, text in PAGES.items()
    if path.stem in ("README", "api", "dropout")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs_and_shows_or_checks_its_result(code, capsys):
    exec(code, {})
    assert "assert" in code or capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", re.sub("`.*?`", "", PAGES[page])):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_manual_names_everything_that_is_public():
    manual = "".join(PAGES.values())
    assert [name for name in gd.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []

import re

import pytest

import gpudrop as gd
from tests.manual.pages import PAGES, ROOT

INTERNALS = ROOT / "docs" / "internals"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", re.sub("`.*?`", "", PAGES[page])):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_users_pages_name_everything_that_is_public():
    manual = "".join(text for page, text in PAGES.items() if page.parent != INTERNALS)
    assert [name for name in gd.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


def test_the_tests_that_the_promise_rests_on_exist():
    named = re.findall(r"\| `(\S+\.py)` \| `(test_\w+)` \|", PAGES[INTERNALS / "architecture.md"])
    assert named
    assert [
        name for file, name in named if f"def {name}(" not in (ROOT / "tests" / file).read_text("utf-8")
    ] == []


def test_the_users_pages_keep_clear_of_words_that_mean_nothing_to_a_newcomer():
    prose = "".join(re.sub("`.*?`", "", text) for page, text in PAGES.items() if page.parent != INTERNALS)
    assert re.findall(r"\blanes?\b|mask data|other bits|same bits", prose, re.IGNORECASE) == []

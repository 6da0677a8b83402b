"""Finding the commit that raised a revision, in a repository of the test's own."""

import pytest

from tests.released import history
from tests.released.tools import commit_all

pytestmark = pytest.mark.released


@pytest.fixture
def commit(tmp_path):
    """Makes a package of one module, which has these revisions, and returns the commit, unless told to `hold` it."""

    def commit(module, cpu, cuda, hold=False):
        for path in tmp_path.glob("gpudrop/*"):
            path.unlink()
        source = (
            f'ARITHMETIC: dict = {{\n    "cpu": {cpu},\n    "cuda": {cuda},\n}}\nUSED = ARITHMETIC["cpu"]\n'
        )
        (tmp_path / "gpudrop" / module).write_text(source)
        history.revisions.cache_clear()
        if hold:
            return None
        return commit_all(tmp_path)

    history.git("init", root=tmp_path)
    (tmp_path / "gpudrop").mkdir()
    return commit


def test_it_is_found_for_each_backend_though_the_table_moves_or_the_raise_is_not_committed(commit, tmp_path):
    def raised():
        return [history.raised_at(backend, release, tmp_path) for backend in ("cpu", "cuda")]

    release = commit("a.py", 1, 2)
    commit("a.py", 1, 2)
    assert raised() == [release, release]
    third = commit("a.py", 1, 3)
    commit("a.py", 1, 3)
    commit("b.py", 1, 3)
    assert raised() == [release, third]
    commit("c.py", 2, 3, hold=True)
    assert raised() == [None, third]
    second, fourth = commit("c.py", 2, 3), commit("c.py", 2, 4)
    commit("c.py", 2, 4)
    assert raised() == [second, fourth]


def test_a_revision_cannot_fall(commit, tmp_path):
    release = commit("a.py", 1, 2)
    commit("a.py", 1, 1)
    with pytest.raises(AssertionError, match="has fallen"):
        history.raised_at("cuda", release, tmp_path)

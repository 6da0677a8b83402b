"""Earlier code, checked out, and what it stores. Each is made once, however many workers there are."""

import traceback

import pytest
from filelock import FileLock
from matplotlib.figure import Figure

from tests.released import history, program


@pytest.fixture(scope="session")
def once(request, tmp_path_factory):
    """Gives the folder of a name, which the first worker to ask fills by `make(folder)` while any other waits."""
    shared = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        shared = shared.parent

    def folder_of(name, make):
        folder, failure = shared / name, shared / f"{name}.failure"
        with FileLock(shared / f"{name}.lock"):
            if not folder.exists():
                folder.mkdir()
                try:
                    make(folder)
                except BaseException:
                    failure.write_text(traceback.format_exc())
                    raise
        assert not failure.exists(), failure.read_text()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def package_of(once):
    """Gives the folder from which a commit's gpudrop is imported. None is the working tree."""

    def checked_out(commit):
        if commit is None:
            return history.ROOT
        return once(f"code-{commit}", lambda folder: history.extract(commit, folder, "gpudrop", "kernels"))

    return checked_out


@pytest.fixture
def _no_pictures(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", program.draw_nothing)

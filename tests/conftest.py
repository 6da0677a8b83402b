"""Every backend test takes its device from here: "cuda" is a real GPU if there is one, else the emulated one."""

import uuid
from importlib.util import find_spec

import pytest

from tests import emulator

if not emulator.real_gpu_present():
    emulator.install()

from gpudrop.backend import dtypes
from gpudrop.backend.select import select
from gpudrop.data import store
from gpudrop.model import files
from tests import optional
from tests.strictness import forget_reused_memory

if find_spec("hypothesis"):  # see optional.py
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
    settings.load_profile("seeded")

if emulator.installed():
    forget_reused_memory()


def pytest_report_header():
    return f"cuda: {'emulated ' if emulator.installed() else ''}{select('cuda').description}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not emulator.installed():  # what only the emulator can do is no test of a real card
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("emulated")])
        items[:] = [item for item in items if not item.get_closest_marker("emulated")]


def pytest_runtest_setup(item):
    if not emulator.installed() and optional.spans_gpus(item):
        optional.skip_on_one_gpu()


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture(scope="session", params=list(dtypes.FLOATS))
def dtype(request):
    if request.param == "bfloat16" and not select("cuda").card.has_bfloat16:
        pytest.skip("this card has no bfloat16")
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _no_tokens_from_an_earlier_session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "home", lambda: folder)
        yield


@pytest.fixture(autouse=True)
def _no_base_from_another_test(tmp_path_factory, monkeypatch):
    """Many tests have the same base, and one that is gone would be found where an earlier test had it."""
    notes = tmp_path_factory.getbasetemp() / "bases" / uuid.uuid4().hex
    monkeypatch.setattr(files, "_note_of", lambda base: files.kept_base(notes, base))


@pytest.fixture(autouse=True)
def _faults_fail_the_test_that_caused_them():
    yield
    if emulator.installed():
        emulator.settle()

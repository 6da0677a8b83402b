"""Every backend test takes its device from here: "cuda" is a real GPU if there is one, else the emulated one.

The emulator needs Linux. Any other machine with no GPU leaves out the tests that need CUDA, and says how many.
"""

import os
import sys
import uuid
from collections import Counter
from importlib.util import find_spec

import pytest

from tests import emulator

if sys.platform == "linux" and not emulator.real_gpu_present():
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

HAS_CUDA = emulator.installed() or emulator.real_gpu_present()
_left_out = Counter()
collect_ignore = [] if os.name == "nt" else ["windows"]


def pytest_report_header():
    if not HAS_CUDA:
        return "cuda: none"
    return f"cuda: {'emulated ' if emulator.installed() else ''}{select('cuda').description}"


def _why_left_out(item):
    if item.get_closest_marker("emulated") and not emulator.installed():
        return "they need the emulated GPU"
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    is_on_cuda = any(isinstance(value, str) and value == "cuda" for value in parameters)
    if not HAS_CUDA and (is_on_cuda or item.get_closest_marker("cuda")):
        return "they need CUDA"
    posix = item.get_closest_marker("posix")
    if posix and os.name != "posix":
        return posix.args[0]
    return None


@pytest.hookimpl(trylast=True)  # so that it counts only what was asked for
def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if _why_left_out(item)]
    items[:] = [item for item in items if not _why_left_out(item)]
    config.hook.pytest_deselected(items=left_out)
    _left_out.update(map(_why_left_out, left_out))
    if hasattr(config, "workeroutput"):
        config.workeroutput["left out"] = dict(_left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Each of xdist's workers collects the same tests."""
    if not _left_out:
        _left_out.update(getattr(node, "workeroutput", {}).get("left out"))


def pytest_terminal_summary(terminalreporter):
    for reason, count in _left_out.most_common():
        terminalreporter.write_line(f"{count:4} left out: {reason}")


def pytest_runtest_setup(item):
    if not emulator.installed() and optional.spans_gpus(item):
        optional.skip_on_one_gpu()


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture(scope="session", params=list(dtypes.FLOATS))
def dtype(request):
    if request.param == "bfloat16" and HAS_CUDA and not select("cuda").card.has_bfloat16:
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

"""Runs the tests of the affected kernels in a forked process, whose copy of the sources has one fault in it."""

import contextlib
import io
import re
from pathlib import Path

import pytest

from gpudrop.backend.cuda import compiler
from tests.backend.sizes import SIZES

BACKEND_TESTS = Path(__file__).parents[1] / "backend"
SMALL, HUGE = BACKEND_TESTS / "test_cuda_matches_numpy.py", BACKEND_TESTS / "cuda" / "test_huge_arrays.py"
# The families whose launchers start kernels from a file that is not named after them.
ALSO_LAUNCHED_BY = {"flash_attention": "attention", "reduce": "rmsnorm"}


def families_using(file):
    """The op families whose kernels are in a file, or include it."""
    if file.endswith(".cuh"):
        including = (name for name, text in compiler.sources().items() if f'#include "{file}"' in text)
        return set().union(*map(families_using, including))
    stem = file.removesuffix(".cu")
    return {stem, ALSO_LAUNCHED_BY.get(stem)} & SIZES.keys()


class _Selection:
    """A pytest plugin. One dtype with 16 bits and one without go down every path, on the default card."""

    def __init__(self, families):
        self.families, self.passed, self.failure = families, 0, None

    def pytest_collection_modifyitems(self, items):
        def wanted(item):
            given = item.callspec.params if hasattr(item, "callspec") else {}
            default = given.get("dtype") in (None, "float16", "float32") and "half" not in given
            return default and given.get("family") in self.families and "order" not in item.name

        items[:] = sorted(filter(wanted, items), key=lambda item: "float32" in item.name)

    def pytest_runtest_makereport(self, item, call):
        if call.excinfo:
            self.failure = self.failure or f"{item.name}: {call.excinfo.exconly().splitlines()[0]}"
        else:
            self.passed += call.when == "call"


def first_failure(files, families):
    """The test that fails and how, or None if all pass."""
    selection = _Selection(families)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        options = ["-x", "--tb=no", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
        status = pytest.main([*map(str, files), *options], plugins=[selection])
    if selection.failure is None and (status != pytest.ExitCode.OK or not selection.passed):
        raise RuntimeError(f"the tests did not run:\n{output.getvalue()}")
    return selection.failure


def files_for(kind):
    """Only huge arrays can show that an index was narrowed."""
    return HUGE if kind == "index" else SMALL


def catch(fault):
    """How the tests caught a fault, or None. The process is of no further use."""
    compiler.sources()[fault.file] = fault.source
    failure = first_failure([files_for(fault.kind)], families_using(fault.file))
    if failure and re.search("NVRTC cannot compile|unknown instruction", failure):
        raise RuntimeError(f"`{fault.name}` cannot be tried: {failure}")
    return failure

import shutil

import pytest

from gpudrop.backend.cuda import compiler
from gpudrop.backend.select import select
from gpudrop.selfcheck.check import Checker


@pytest.fixture
def new_card(tmp_path, monkeypatch):
    """The card as a new process meets it, before anything has passed. The compiled kernels stay cached."""
    monkeypatch.setattr(select("cuda").gpu, "_loaded", {})
    monkeypatch.setitem(compiler.sources(), "common/unused.cuh", f"// {tmp_path}")
    folder = Checker(select("cuda"))._folder
    yield select("cuda")
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def break_kernel(new_card, monkeypatch):
    def plant(file, right, wrong):
        assert right in compiler.sources()[file]
        monkeypatch.setitem(compiler.sources(), file, compiler.sources()[file].replace(right, wrong))
        new_card.gpu._loaded.clear()

    return plant

import pytest

from gpudrop.backend import dtypes
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from profiling import benchmark

pytestmark = pytest.mark.peers


def rows(dtype):
    return list(benchmark.kernels(select("cpu"), dtypes.parse(dtype), benchmark.SIZES["toy"]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_family_but_the_fingerprint_is_set_against_pytorch_and_agrees(dtype):
    compared = {TABLE[row["name"].partition("(")[0]].family for row in rows(dtype) if "torch" in row}
    assert compared == {op.family for op in TABLE.values()} - {"fingerprint"}


def test_an_equivalent_that_computes_something_else_ends_the_benchmark(monkeypatch):
    monkeypatch.setattr("profiling.torch_ops.rotate", lambda x, turns: x)
    with pytest.raises(SystemExit, match=r"rope.*`out`"):
        rows("float32")

import pytest

from gpudrop.backend import dtypes
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from profiling import benchmark

pytestmark = pytest.mark.peers


def rows(dtype):
    return list(benchmark.kernels(select("cpu"), dtypes.parse(dtype), benchmark.SIZES["toy"]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_main_ops_of_every_family_are_set_against_pytorch_and_agree(dtype):
    compared = {row["name"].partition("(")[0] for row in rows(dtype) if "torch" in row}
    assert {TABLE[name].family for name in compared} == {op.family for op in TABLE.values()}
    assert {name for name in TABLE if not name.endswith("_backward")} - compared == {
        *("cache_store", "document_marks", "document_sums", "dropout_mask", "flag_nonfinite", "nf4_matmul"),
        *("log_probabilities", "mean_loss", "softmax_merge", "softmax_read", "softmax_step"),
        *("clip_factor", "fingerprint", "muon_momentum", "muon_step", "sgd", "tally"),
    }


def test_an_equivalent_that_computes_something_else_ends_the_benchmark(monkeypatch):
    monkeypatch.setattr("profiling.torch_ops.rotate", lambda x, turns: x)
    with pytest.raises(SystemExit, match=r"rope.*`out`"):
        rows("float32")

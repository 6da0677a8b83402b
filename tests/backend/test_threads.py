import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import gpudrop as gd
from gpudrop.backend.cpu import threads
from tests.support import random_batch


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_the_number_of_threads_changes_no_bit():
    config = gd.DecoderConfig.preset("laptop", layers=1, vocab_size=1000)

    def run(count):
        with threadpool_limits(count):
            model = gd.Decoder(config, device="cpu")
            trainer = gd.Trainer(model, gd.AdamW(model.parameters()), dropout=gd.Dropout(0.1, seed=1), clip=1)
            losses = [float(trainer.step(random_batch(seed, 2, 300, 1000)).loss) for seed in range(2)]
            return losses, trainer.fingerprint()

    assert run(1) == run(2) == run(5)


def test_an_op_holds_blas_to_one_thread_and_uses_as_many_of_its_own():
    together, seen = threading.Barrier(3, timeout=30), []

    def work(piece):
        together.wait()
        seen.append(piece)

    with threadpool_limits(3):
        with threads.owning_blas():
            threads.spread(work, range(3))
            assert blas_threads() == {1}
        assert blas_threads() == {3}
    assert sorted(seen) == [0, 1, 2]


def test_a_failure_in_any_thread_reaches_the_caller():
    together = threading.Barrier(2, timeout=30)

    def work(piece):
        together.wait()
        if threading.current_thread().name.startswith("gpudrop"):
            raise KeyError(piece)

    with threadpool_limits(2), threads.owning_blas(), pytest.raises(KeyError):
        threads.spread(work, range(2))

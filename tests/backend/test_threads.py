import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import gpudrop as gd
from gpudrop.backend.cpu import threads
from tests.support import random_batch


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def short_run(lora=None):
    model = gd.Decoder(gd.DecoderConfig.preset("laptop", layers=1, vocab_size=1000), device="cpu", lora=lora)
    trainer = gd.Trainer(model, gd.AdamW(model.parameters()), dropout=gd.Dropout(0.1, seed=1), clip=1)
    losses = [float(trainer.step(random_batch(seed, 2, 300, 1000)).loss) for seed in range(2)]
    return losses, trainer.fingerprint()


@pytest.mark.parametrize("lora", [None, gd.LoRA(16)], ids=["whole", "lora"])
def test_the_number_of_threads_changes_no_bit(lora):
    def run(count):
        with threadpool_limits(count):
            return short_run(lora)

    assert run(1) == run(2) == run(5)


def test_a_run_has_the_same_bits_on_another_of_the_program_s_threads():
    with threadpool_limits(2), ThreadPoolExecutor(1) as elsewhere:
        assert short_run() == elsewhere.submit(short_run).result()


def test_blas_is_held_and_given_back_whichever_thread_set_its_count():
    def during_an_op():
        with threads.owning_blas():
            return blas_threads()

    with threadpool_limits(2), ThreadPoolExecutor(1) as elsewhere:
        assert (elsewhere.submit(during_an_op).result(), blas_threads()) == ({1}, {2})
        with threadpool_limits(3):
            assert blas_threads() == {3}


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


def test_an_op_does_not_wait_for_a_helper_that_has_not_begun(monkeypatch):
    helpers, seen, late = threads._Helpers(), [], []
    monkeypatch.setattr(threads, "_helpers", lambda process: helpers)
    held, freed, drained = threading.Event(), threading.Event(), threading.Event()
    with threadpool_limits(2), threads.owning_blas():
        helpers.offer(lambda: (held.set(), late.append(freed.wait(30))), [threading.RLock()])
        assert held.wait(30)
        threads.spread(seen.append, range(4))
        freed.set()
        helpers.offer(drained.set, [threading.RLock()])
        assert drained.wait(30)
    assert (seen, late) == ([0, 1, 2, 3], [True])


@pytest.mark.skipif(os.name != "posix", reason="a signal cannot be sent to one thread on Windows")
@pytest.mark.parametrize("caller", ["working", "waiting"])
def test_ctrl_c_waits_for_a_helper_that_is_at_work(caller):
    together, finished = threading.Barrier(2, timeout=30), []

    def work(piece):
        together.wait()
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.05)
            if caller == "waiting":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.05)
            finished.append(piece)
        elif caller == "working":
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        with threadpool_limits(2), threads.owning_blas(), pytest.raises(KeyboardInterrupt):
            threads.spread(work, range(2))
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(finished) == 1


def test_a_blas_with_a_count_for_each_thread_is_held_in_the_helpers_too(monkeypatch):
    class Blas(threading.local):
        count = 2

        def get_num_threads(self):
            return self.count

        def set_num_threads(self, count):
            self.count = count

    blas, helpers, together, seen = Blas(), threads._Helpers(), threading.Barrier(2, timeout=30), []
    monkeypatch.setattr(threads, "_blas_libraries", lambda: [blas])
    monkeypatch.setattr(threads, "_helpers", lambda process: helpers)
    for _ in range(2):
        with threads.owning_blas():
            threads.spread(lambda piece: (together.wait(), seen.append(blas.count)), range(2))
    assert (seen, blas.count) == ([1] * 4, 2)

import dataclasses
import itertools
import logging
from functools import cache, partial

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.offload.parts import PARTS
from gpudrop.backend.select import select
from gpudrop.dropout.policy import Policy
from gpudrop.model.code import as_code
from gpudrop.model.lora import Adapter
from gpudrop.model.quantized import Quantization
from tests import emulator
from tests.offload.tools import FULL, ODD, QLORA, history, job, trainer_of, untied, update
from tests.support import EXAMPLES, TENSOR_CORE, backward, bits, gradients, random_batch, state, weights

MODELS = {"full": FULL, "qlora": QLORA}
plain_history = cache(lambda spec: history(spec))


def check(spec):
    assert history(spec) == plain_history(dataclasses.replace(spec, offload=frozenset()))


def test_the_job_clips_skips_an_update_and_changes_its_weights():
    (first, after_one), (second, after_two), (_, after_three), *_ = plain_history(job())
    assert float(first.split("grad_norm=")[1].partition(",")[0]) > job().clip
    assert "skipped=True" in second
    assert after_one == after_two != after_three


@pytest.mark.parametrize("offload", ["inputs,moments", "weights", "masters", "gradients", "all"])
def test_offload_leaves_the_bits_of_full_training(offload):
    check(job(FULL, offload))


@pytest.mark.parametrize("offload", ["all", "weights", "masters", "moments", "gradients"])
def test_offload_leaves_the_bits_of_muon(offload):
    check(job(FULL, offload, optimizer=gd.Muon, every=2))


@pytest.mark.parametrize("offload", ["embedding,inputs", pytest.param("all", marks=pytest.mark.slow)])
def test_offload_leaves_the_bits_of_qlora(offload):
    check(job(QLORA, offload))


@pytest.mark.slow
def test_offload_leaves_the_bits_of_int8():
    """Its query, key and value share their memory, and its gate and up do not."""
    config = dataclasses.replace(ODD, layers=3, heads=1, head_size=64)
    check(
        job(dataclasses.replace(QLORA, config=config, quantization=Quantization.of("int8")), "all", every=2)
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "count"), [*(("full", n) for n in range(1, 6)), *(("qlora", n) for n in range(1, 7))]
)
def test_every_combination_of_parts_leaves_the_bits(name, count):
    """The cache has no part in training, so it joins every other one. A trained table is among the weights."""
    for parts in itertools.combinations(PARTS[1 if name == "qlora" else 2 :], count):
        check(job(MODELS[name], parts + PARTS[: count % 2]))


EVERYWHERE = Policy.of("1:0,3:0.3", 0, attention=0.2, embedding="1:0.4,3:0.1")
OTHERS = {
    "dropout everywhere": job(QLORA, dropout=EVERYWHERE, every=2),
    "untied, in three lanes": job(untied(FULL), every=5, lanes=3, dtype="float32"),
    "SGD, keeping all": job(
        optimizer=partial(gd.SGD, lr=0.1, momentum=0.9), recompute="none", every=1, lanes=1
    ),
    "Muon on adapters": job(QLORA, optimizer=gd.Muon, every=2),
    "partly frozen": job(dataclasses.replace(FULL, freeze=("embedding", "blocks.[02]")), recompute="cheap"),
    "new tokens": job(dataclasses.replace(QLORA, adapter=Adapter(2, 2.0, 0.0, (), (30, 37))), every=2),
    "own block": job(dataclasses.replace(FULL, code=as_code(EXAMPLES / "own_block.py")), every=2),
    "own kernel": job(dataclasses.replace(FULL, code=as_code(EXAMPLES / "own_kernel.py")), every=2),
    "tensor cores": job(dataclasses.replace(FULL, config=TENSOR_CORE), every=2),
    "tensors of several chunks": job(
        dataclasses.replace(FULL, config=dataclasses.replace(ODD, vocab_size=7001, layers=1)), every=2
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_of_job_keep_their_bits(name):
    check(dataclasses.replace(OTHERS[name], offload=frozenset(PARTS)))


@pytest.mark.emulated
@pytest.mark.parametrize("order", ["early", pytest.param(1, marks=pytest.mark.thorough)])
def test_the_bits_do_not_depend_on_when_the_copies_run(order):
    with emulator.copy_order(order):
        check(job(FULL, "all"))


def test_a_snapshot_goes_on_under_another_offload():
    specs = [job(FULL, offload) for offload in ("masters,gradients", "none", "weights,moments")]
    unbroken, snapshot = trainer_of(job()), None
    for number, spec in enumerate(specs):
        trainer = trainer_of(spec)
        if snapshot is not None:
            trainer.restore(snapshot)
        assert update(trainer, spec, number) == update(unbroken, spec, number)
        snapshot = trainer.snapshot()
    assert state(trainer) == state(unbroken)


def test_a_loop_written_by_hand_keeps_its_bits():
    def by_hand(offload):
        model = gd.Decoder(ODD, device="cuda", dtype="float16", offload=offload)
        optimizer = gd.AdamW(model.parameters())
        for seed in range(2):
            backward(model, random_batch(seed), gd.Dropout(0.1, seed=seed))
        found = [gd.clip_grad_norm(model.parameters(), 0.1), bits(gradients(model))]
        optimizer.step()
        shared = np.asarray(gd.from_dlpack(model.parameters()["final_gain"]))
        return [*found, bits(weights(model)), gd.fingerprint(model.parameters()), bits(shared)]

    assert by_hand("all") == by_hand("none")


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["full", pytest.param("qlora", marks=pytest.mark.thorough)])
def test_if_pinning_fails_it_goes_on_without_graphs_and_says_so_once(name, caplog, monkeypatch):
    spec = job(MODELS[name], "all", every=2, dropout=EVERYWHERE)
    plain_history(dataclasses.replace(spec, offload=frozenset()))
    select("cuda").gpu._uploads.clear()
    select("cuda").gpu.cupy.get_default_pinned_memory_pool().free_all_blocks()  # so small uploads fail too
    monkeypatch.setattr(select("cuda")._transfers, "_has_warned", False)
    launches = emulator.stats.graph_launches
    with emulator.pinned_limit(emulator.stats.pinned_bytes), caplog.at_level(logging.WARNING):
        check(spec)
    assert emulator.stats.graph_launches == launches
    assert caplog.text.count("will not pin") == 1


def test_the_cpu_has_no_other_memory_and_so_ignores_it():
    model = gd.Decoder(ODD, device="cpu", offload="all")
    assert bits(weights(model)) == bits(weights(gd.Decoder(ODD, device="cpu")))


@pytest.mark.parametrize("given", ["auto", "weight", "all,weights", 3, [3], None])
def test_what_names_no_parts_is_refused(given):
    with pytest.raises(gd.InputError, match="some of kv_cache,embedding,"):
        gd.Decoder(ODD, device="cpu", offload=given)

"""The model of an update's time, against sums made by hand."""

import math

import pytest

from gpudrop.backend import ops
from gpudrop.backend.dtypes import BFLOAT16, FLOAT32, INT8
from gpudrop.backend.select import select
from gpudrop.base import rng
from gpudrop.selfcheck.samples import Samples, runs
from profiling import modelled, recurrent
from profiling.memory import markdown
from profiling.shapes import spec_of
from tests import emulator
from tests.backend.cuda.forms import launches
from tests.backend.cuda.machine_code import machine_code

WIDTH, FFN, VOCAB, LAYERS, TOKENS = 256, 512, 1024, 2, 128
SHAPE = {"width": WIDTH, "ffn_width": FFN, "vocab_size": VOCAB, "layers": LAYERS, "heads": 4, "kv_heads": 4}
BLOCK = 4 * WIDTH * WIDTH + 3 * WIDTH * FFN  # weights


def seconds(rates, monkeypatch, **flags):
    monkeypatch.setattr(modelled, "LAUNCH_SECONDS", 0)
    return modelled.update_seconds(spec_of(model="laptop", shape=SHAPE, context=TOKENS, **flags), rates)


def test_with_bytes_for_free_each_kind_takes_the_time_of_its_products(monkeypatch):
    found = seconds(modelled.Rates(1, math.inf), monkeypatch, every=3)
    scores = TOKENS * (TOKENS + 1) // 2
    assert found["Blocks' products"] == pytest.approx(3 * 6 * TOKENS * LAYERS * BLOCK / 0.92)
    assert found["Head"] == pytest.approx(3 * 6 * TOKENS * VOCAB * WIDTH / 0.92)
    assert found["Attention"] == pytest.approx(3 * 18 * LAYERS * scores * WIDTH / 0.75)
    assert found["Recurrence"] == found["Adapters"] == found["Converting"] == found["The rest"] == 0


def test_with_products_for_free_dequantizing_takes_the_time_of_its_bytes(monkeypatch):
    found = seconds(modelled.Rates(math.inf, 1), monkeypatch, lora=8, quantize="nf4")
    made = 2 * LAYERS * BLOCK - 3 * WIDTH * WIDTH  # backward stops short of the first query, key and value
    assert found["Converting"] == pytest.approx(made * (2 + 4.13 / 8) / 0.85, rel=0.01)
    assert found["Adapters"] > 0


def test_int8_takes_the_time_of_its_products_and_of_every_byte_of_its_passes(monkeypatch):
    found = seconds(modelled.Rates(math.inf, math.inf, int8=1), monkeypatch, lora=8, quantize="int8")
    made = 2 * LAYERS * BLOCK - 3 * WIDTH * WIDTH
    assert found["Blocks' products"] == pytest.approx(2 * TOKENS * made / 0.70)
    card = modelled._Clocked(spec_of(model="laptop", shape=SHAPE), modelled.Rates(math.inf, 1 / 0.85))
    dy, dx = card.empty((256, 512), BFLOAT16), card.empty((256, 128), BFLOAT16)
    codes, factors = card.empty((512, 128), INT8), card.empty((512,), FLOAT32)
    ops.int8_matmul_backward(dy, codes, factors, dx, add=True)
    steps = 2 * 4 * 256
    passes = 2 * codes.size + (2 + 1) * dy.size + (4 + 2 + 2) * dx.size + factors.nbytes + steps
    assert card.seconds == pytest.approx(
        {"Converting": passes, "Blocks' products": dy.size + codes.size + 4 * dx.size}
    )


def test_dropped_adapters_count_their_partial_sums_and_what_they_read_again():
    card = modelled._Clocked(
        spec_of(model="laptop", shape=SHAPE, lora=16), modelled.Rates(math.inf, 1 / 0.85)
    )
    x, a, low = (card.empty(shape, BFLOAT16) for shape in ((256, 512), (48, 512), (48, 256)))
    da, cursor = a.like(dtype=FLOAT32), card.upload(rng.cursor_at(0, 0.5))
    # Each sum has two parts in float32, written and read. There are 4 blocks of tokens, and 8 strips of columns.
    ops.dropped_matmul(x, a, low, 3, cursor, ops.Mask(0, 0))
    forward = x.nbytes + 4 * a.nbytes + (8 + 1) * low.nbytes + cursor.nbytes
    assert card.seconds.pop("Adapters") == pytest.approx(forward)
    ops.dropped_matmul_backward(low, x, a, da, x.like(), 3, cursor, ops.Mask(0, 0), add=True)
    backward = 2 * x.nbytes + 2 * a.nbytes + 8 * low.nbytes + (4 + 2) * da.nbytes + cursor.nbytes
    assert card.seconds.pop("Adapters") == pytest.approx(backward)


def test_dropped_adapters_count_the_making_of_each_one_s_mask():
    rates = modelled.Rates(math.inf, math.inf, 1)
    card = modelled._Clocked(spec_of(model="laptop", shape=SHAPE, lora=16), rates)
    x, a, low = (card.empty(shape, BFLOAT16) for shape in ((256, 512), (48, 512), (48, 256)))
    cursor = card.upload(rng.cursor_at(0, 0.5))
    ops.dropped_matmul(x, a, low, 3, cursor, ops.Mask(0, 0))
    ops.dropped_matmul_backward(low, x, a, a.like(dtype=FLOAT32), x.like(), 3, cursor, ops.Mask(0, 0))
    both_ways = sum(small for small, _ in modelled.MASK_INSTRUCTIONS.values())
    assert card.seconds["Adapters"] == pytest.approx(3 * x.size * both_ways)


@pytest.mark.parametrize("arch", [75, 86])
def test_the_masks_take_no_more_instructions_than_are_modelled(arch):
    """In a turn of its loop a thread masks 16 elements, or 32 in the backward. No branch is left out."""
    kernels = [kernel for kernel in launches(arch) if kernel.name.startswith("dropped_matmul")]
    assert kernels
    for kernel, code in machine_code(kernels, arch).items():
        function = kernel.name.partition("<")[0]
        turn = max(at - each.target for at, each in enumerate(code.instructions) if each.target is not None)
        most = modelled.MASK_INSTRUCTIONS[function][not kernel.name.endswith(" 16>")]
        assert most / 2 < turn / (32 if "backward" in function else 16) <= most, kernel.name


@pytest.mark.emulated
def test_the_recurrence_is_charged_the_products_and_the_bytes_that_the_emulator_counts(monkeypatch):
    samples, backend, costs = Samples(BFLOAT16), select("cuda"), modelled._Itemized(select("cuda").card)
    launch = backend.gpu.launch
    monkeypatch.setattr(backend.gpu, "launch", lambda *given: (costs.launch(*given), launch(*given)))
    cases = list(samples.delta(runs([64]), ops.DeltaHeads(1, 2, 128, 128)))[:2]
    cases += list(samples.convolution(runs([1024]), 128, 4))[::3]
    with emulator.counting() as counted:
        for case in cases:
            case.run(backend)
    assert len(counted) == 8
    for (flops, nbytes, _), one in zip(costs.costs, counted, strict=True):
        assert flops == one.traffic.products * 2 * 16 * 8 * 16, one.kernel
        assert nbytes == pytest.approx(one.traffic.used_bytes, rel=0.1), one.kernel


def test_the_recurrence_s_loops_have_no_more_instructions_than_are_modelled():
    """A turn of the other two has loops within it."""
    names = (
        "convolution<bf16, 4>",
        "convolution_backward<bf16, 4>",
        "delta_scan<bf16, 0>",
        "delta_scan<bf16, 1>",
    )
    kernels = [kernel for kernel in launches(86) if kernel.name in names]
    assert len(kernels) == len(names)
    for kernel, code in machine_code(kernels, 86).items():
        turn = max(at - each.target for at, each in enumerate(code.instructions) if each.target is not None)
        most = recurrent.INSTRUCTIONS[kernel.name.partition("<")[0]]
        assert most / 2 < turn <= most, kernel.name


def test_int8_s_passes_take_no_more_instructions_than_are_modelled():
    """A thread has 32 elements, or 16 to transpose. Every branch is counted, and one turn of 16 ranks."""
    kernels = [kernel for kernel in launches(86) if kernel.file == "int8" and "double" not in kernel.name]
    assert kernels
    for kernel, code in machine_code(kernels, 86).items():
        function = kernel.name.partition("<")[0]
        each = len(code.instructions) / (16 if function == "int8_transpose" else 32)
        assert each <= modelled.INT8_INSTRUCTIONS[function], kernel.name


def test_a_card_is_known_by_the_driver_s_name():
    assert modelled.rates_of("NVIDIA GeForce RTX 4060") == pytest.approx(
        (30.2e12, 272e9, 24 * 64 * 2.46e9, 121e12), rel=0.01
    )
    assert all(3e12 < modelled.rates_of(card).integers < 30e12 for card in modelled._BANDWIDTHS)
    assert modelled.rates_of("Emulated sm_86") is None
    assert all(map(modelled.rates_of, modelled._BANDWIDTHS))


@pytest.mark.slow
def test_the_manual_s_table_is_the_model_s(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/internals/performance.md").read_text("utf-8")
    assert markdown(modelled.table(modelled.rates_of(modelled.USUAL_CARD))) in manual

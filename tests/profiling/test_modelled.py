"""The model of an update's time, against sums made by hand."""

import math

import pytest

from profiling import modelled
from profiling.shapes import spec_of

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
    assert found["Adapters"] == found["Dequantizing"] == found["The rest"] == 0


def test_with_products_for_free_dequantizing_takes_the_time_of_its_bytes(monkeypatch):
    found = seconds(modelled.Rates(math.inf, 1), monkeypatch, lora=8, quantize="nf4")
    made = 2 * LAYERS * BLOCK - 3 * WIDTH * WIDTH  # backward stops short of the first query, key and value
    assert found["Dequantizing"] == pytest.approx(made * (2 + 4.13 / 8) / 0.85, rel=0.01)
    assert found["Adapters"] > 0


def test_a_card_is_known_by_the_driver_s_name():
    assert modelled.rates_of("NVIDIA GeForce RTX 4060") == (30.2e12, 272e9)
    assert modelled.rates_of("Emulated sm_86") is None
    assert all(map(modelled.rates_of, modelled._BANDWIDTHS))

"""The online softmax: NumPy's directly, and the device's through the ops that share it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpudrop.backend import dtypes
from gpudrop.backend.cpu.softmax import OnlineSoftmax, masked, probabilities
from gpudrop.backend.ops import Heads
from gpudrop.backend.select import select
from gpudrop.selfcheck.case import Case
from gpudrop.selfcheck.samples import Samples

MASKED = masked(dtypes.FLOAT64)


def plain_softmax(scores, visible):
    weights = np.where(visible, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    total = weights.sum(-1, keepdims=True)
    return weights / np.where(total == 0, 1, total)


@given(st.integers(0, 1000), st.lists(st.integers(1, 9), min_size=1, max_size=5), st.booleans())
def test_steps_and_merges_give_the_plain_softmax(seed, widths, merging):
    random = np.random.default_rng(seed)
    scores, values = random.normal(0, 30, (6, sum(widths))), random.normal(size=(sum(widths), 3))
    visible = random.random(scores.shape) < np.linspace(0, 1, 6)[:, None]
    bias = np.where(visible, random.normal(size=scores.shape), MASKED)
    state, mixed = OnlineSoftmax((6,), scores.dtype), np.zeros((6, 3))
    for cells in np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1]):
        block = scores[:, cells]
        if merging:
            part = OnlineSoftmax((6,), scores.dtype)
            part.step(block, bias[:, cells])
            ours, theirs = state.merge(part)
        else:
            ours, theirs = state.step(block, bias[:, cells]), 1
        assert not block[~visible[:, cells]].any()
        mixed = mixed * ours + block @ values[cells] * theirs
    expected = plain_softmax(scores + np.where(visible, bias, 0), visible)
    np.testing.assert_allclose(mixed * state.reciprocal(), expected @ values, atol=1e-12)
    probabilities(scores, state.log_sum_exp(), bias)
    np.testing.assert_allclose(scores, expected, atol=1e-12)


def test_a_row_is_empty_until_it_meets_an_unmasked_cell():
    state, block = OnlineSoftmax((1,), dtypes.FLOAT64), np.array([[5.0, -5.0]])
    state.step(block, bias=np.full((1, 2), MASKED))
    assert block.tolist() == [[0, 0]]
    assert (state.total, state.reciprocal(), state.log_sum_exp()) == (0, 0, MASKED)
    state.step(np.array([[-900.0, 7.0]]), bias=np.array([[0, MASKED]]))
    assert (state.maximum, state.total, state.reciprocal(), state.log_sum_exp()) == (-900, 1, 1, -900)


def test_split_decoding_gives_the_plain_softmax(device):
    _, case = Samples(dtypes.FLOAT64).decode(1, 2, 1098, 1100, Heads(1, 1, 8))
    query, new = np.split(case.arguments["qkv"][0], [8], axis=1)
    keys, values = np.split(np.concatenate([case.arguments["cache"][0, :1098], new]), 2, axis=1)
    expected = plain_softmax(query @ keys.T / 8**0.5, np.tri(2, 1100, 1098, bool)) @ values
    np.testing.assert_allclose(case.run(select(device))["out"][0], expected, atol=1e-13)


@pytest.mark.parametrize("size", [6, 64])
def test_attention_gives_the_plain_softmax_within_each_document(device, size):
    documents = np.repeat([0, 1, -1, 2], [3, 600 if device == "cpu" else 70, 4, 30])
    case, _ = Samples(dtypes.FLOAT64).attention(documents[None], Heads(4, 2, size))
    q, k, v = np.split(case.arguments["qkv"][0].reshape(-1, 8, size).transpose(1, 0, 2), [4, 6])
    visible = np.tri(len(documents), dtype=bool) & (documents == documents[:, None]) & (documents >= 0)
    expected = plain_softmax(q @ k.repeat(2, 0).mT / size**0.5, visible) @ v.repeat(2, 0)
    found = case.run(select(device))["out"][0].reshape(-1, 4, size).transpose(1, 0, 2)
    np.testing.assert_allclose(found, expected, atol=1e-13)


def test_padding_and_a_masked_first_tile_give_zeros_and_no_nan(device, dtype):
    documents = np.array([[-1] * 140, [0] * 70 + [1] * 70])
    forward, backward = Samples(dtypes.parse(dtype)).attention(documents, Heads(2, 1, 32))
    results = forward.run(select(device)) | backward.run(select(device))
    assert all(np.isfinite(values).all() for values in results.values())
    assert not results["out"][0].any()
    assert not results["dqkv"][0].any()
    assert (results["lse"][0] == masked(results["lse"].dtype)).all()
    first_of_its_document = forward.arguments["qkv"][1, 70, 96:]
    assert np.array_equal(results["out"][1, 70], np.tile(first_of_its_document, 2))


def test_the_vocabulary_s_padding_never_enters_the_softmax(device, dtype):
    element = dtypes.parse(dtype)
    logits = np.where(np.arange(264) < 257, -30, 0).astype(element)[None]
    arguments = {
        "logits": logits,
        "targets": np.array([256], np.int32),
        "count": np.ones(1, np.int32),
        "vocab": 257,
    }
    arguments |= {"losses": np.zeros(1, dtypes.wide(element)), "upstream": np.ones((), dtypes.wide(element))}
    results = Case("cross_entropy", element, arguments).run(select(device))
    assert results["losses"][0] == pytest.approx(np.log(257), rel=1e-6)
    expected = np.append(np.full(256, 1 / 257), [1 / 257 - 1, *[0] * 7])
    np.testing.assert_allclose(results["logits"][0].astype(float), expected, rtol=2**-8)


@pytest.mark.parametrize("tiles_a_piece", [1, 2, 3, 6, 12])
def test_attention_on_the_cpu_is_the_same_however_its_rows_heads_and_keys_are_cut(tiles_a_piece, monkeypatch):
    documents = np.array([[0] * 13, [0] * 2 + [1] * 9 + [-1] * 2, [0] * 9 + [1] * 4])
    cases = list(Samples(dtypes.FLOAT64).attention(documents, Heads(6, 2, 4)))
    uncut = [case.run(select("cpu")) for case in cases]
    monkeypatch.setattr("gpudrop.backend.cpu.attention._QUERY_TILE", 3)
    monkeypatch.setattr("gpudrop.backend.cpu.attention._KEY_TILE", 4)
    monkeypatch.setattr("gpudrop.backend.cpu.attention.piece_size", lambda total: 3 * 4 * tiles_a_piece)
    for case, expected in zip(cases, uncut, strict=True):
        assert case.mismatch(case.run(select("cpu")), expected) is None

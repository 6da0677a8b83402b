import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.model.decoding import Sampling
from tests.model.drawing import drawn
from tests.support import GROUPED, TENSOR_CORE, bits, bridge_model, random_batch


def test_cached_decoding_gives_the_logits_of_the_whole_forward(device, dtype):
    model, tokens = gd.Decoder(TENSOR_CORE, device=device, dtype=dtype), random_batch(0, length=9).inputs
    whole, cache = model.logits(tokens).numpy(), model.cache(rows=2)
    tolerance = {"float64": 1e-13, "float32": 1e-5, "float16": 0.01, "bfloat16": 0.08}[dtype]
    for start, end in ((0, 4), (4, 5), (5, 6), (6, 9)):
        np.testing.assert_allclose(
            model.decode(tokens[:, start:end], cache).numpy(), whole[:, end - 1], atol=tolerance
        )
    assert cache.length == 9


def test_a_refused_decode_leaves_the_cache_as_it_was(device):
    model = bridge_model(device)
    cache, untouched = model.cache(capacity=3), model.cache(capacity=3)
    for each in (cache, untouched):
        model.decode([[1, 2]], each)
    for call, cause in [
        (lambda: model.decode([[3]], cache, mode="train"), "eval mode only"),
        (lambda: model.decode([[3, 4]], cache), "do not fit"),
        (lambda: model.decode([[3], [4]], cache), "has 1 rows"),
        (lambda: model.decode([[266]], cache), "ids are 0 to 265"),
        (lambda: bridge_model(device).decode([[3]], cache), "another model"),
    ]:
        with pytest.raises(gd.InputError, match=cause):
            call()
    assert bits(model.decode([[3]], cache)) == bits(model.decode([[3]], untouched))
    model.parameters()["final_gain"].assign(np.zeros(16))
    with pytest.raises(gd.StateError, match="weights changed"):
        model.decode([[3]], cache)


def test_greedy_text_follows_the_largest_logit_and_ends_before_the_stop_token(device):
    model, text = gd.Decoder(GROUPED, seed=3, device=device, dtype="float64"), [1, 2, 3]
    for _ in range(8):
        text.append(int(model.logits([text]).numpy()[0, -1].argmax()))
    assert list(model.generate(text[:3], max_tokens=8, temperature=0)) == text[3:]
    assert (
        list(model.generate(text[:3], max_tokens=8, top_k=1, stop=text[-1]))
        == text[3 : text.index(text[-1], 3)]
    )


def test_under_a_dropout_each_token_takes_a_whole_forward_with_new_masks(device):
    model, text = bridge_model(device), [1, 2]
    ours, by_hand = gd.Dropout(0.5, seed=1), gd.Dropout(0.5, seed=1)
    for token in model.generate(text, max_tokens=4, temperature=0, dropout=ours):
        text.append(int(model.logits([text], dropout=by_hand).numpy()[0, -1].argmax()))
        assert (token, ours.cursor) == (text[-1], by_hand.cursor)
    assert len(text) == 6


def test_a_seed_gives_the_same_text_on_both_devices_and_past_the_context():
    def text(device, seed):
        return list(bridge_model(device).generate(list(range(20)), max_tokens=30, seed=seed))

    assert text("cpu", 1) == text("cuda", 1) != text("cpu", 2)
    assert len(text("cpu", 1)) == 30


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, None, None, [1, 4, 2, 3]),
        (0.5, None, None, [1, 16, 4, 9]),
        (1, 3, None, [0, 4, 2, 3]),
        (1, None, 0.65, [0, 4, 0, 3]),
        (1e-320, None, None, [0, 1, 0, 0]),
    ],
)
def test_tokens_come_with_their_probabilities(temperature, top_k, top_p, expected):
    sampling, shares = (
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p),
        np.divide(expected, sum(expected)),
    )
    tokens, log_probabilities = drawn(np.log([1, 4, 2, 3]), sampling, 3000)
    counts = np.bincount(tokens, minlength=4)
    np.testing.assert_allclose(counts / 3000, shares, atol=0.03)
    assert np.array_equal(counts > 0, shares > 0)
    np.testing.assert_allclose(np.exp(log_probabilities), shares[tokens], rtol=1e-6)


@given(st.lists(st.sampled_from([-1, -0.0, 0, 0.5, 1]), min_size=1, max_size=300), st.integers(1, 310))
def test_top_k_breaks_ties_for_the_lower_id_at_its_edge(values, top_k):
    logits = np.array(values, np.float32)
    kept = np.sort(sorted(range(len(values)), key=lambda token: (-values[token], token))[:top_k])
    of_the_kept, _ = drawn(logits[kept], Sampling(temperature=2), 20)
    assert np.array_equal(drawn(logits, Sampling(temperature=2, top_k=top_k), 20)[0], kept[of_the_kept])


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 2},
        {"top_p": 0.5},
        {"top_p": 1e-300, "repetition_penalty": 1e-300},
        {"temperature": 1e300, "repetition_penalty": 1e300},
        {"temperature": 1e-300, "min_p": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "logits", [[-0.0, 0, -0.0, 0], [3e38, -3e38, 3e38, 1e-40]], ids=["zeros", "extremes"]
)
def test_both_devices_choose_alike_at_the_edges(logits, settings):
    ours, theirs = (drawn(logits, Sampling(**settings), 6, [1, 2], device) for device in ("cpu", "cuda"))
    assert np.array_equal(ours[0], theirs[0])
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    "options",
    [
        *({"prompt": []}, {"prompt": [266]}, {"max_tokens": -1}, {"temperature": -1}),
        *({"top_k": -1}, {"top_p": 0}, {"min_p": 2}, {"repetition_penalty": 0}),
    ],
)
def test_bad_settings_are_refused_at_the_call_and_not_at_the_first_token(options):
    with pytest.raises(gd.InputError, match=next(iter(options))):
        bridge_model("cpu").generate(**{"prompt": [1], "max_tokens": 1} | options)

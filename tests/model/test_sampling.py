import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.model.decoding import Sampler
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
    sampler, shares = Sampler(temperature, top_k, top_p, seed=0), np.divide(expected, sum(expected))
    counts = np.bincount([sampler.choose(np.log([1, 4, 2, 3])) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, shares, atol=0.03)
    assert np.array_equal(counts > 0, shares > 0)


@given(st.lists(st.sampled_from([-1, -0.0, 0, 0.5, 1]), min_size=1, max_size=300), st.integers(1, 310))
def test_top_k_breaks_ties_for_the_lower_id_at_its_edge_and_within(values, top_k):
    logits = np.array(values, np.float32)
    kept = sorted(range(len(values)), key=lambda token: (-values[token], token))[:top_k]
    sampler, of_the_kept = Sampler(2, top_k, None, seed=1), Sampler(2, None, None, seed=1)
    for _ in range(20):
        assert sampler.choose(logits) == kept[of_the_kept.choose(logits[kept])]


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

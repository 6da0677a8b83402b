import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import gpudrop as gd
from gpudrop.backend import dtypes
from gpudrop.base import rng
from tests.support import VECTORS, bits, reference_key, reference_word

HALF = VECTORS["half_drop_masks"]
FORMS = ("fused", "explicit")


def hexes(values):
    return [f"{word:016x}" for word in np.ravel(values).view(np.uint64)]


def published_input(device):
    return gd.tensor(np.reshape(HALF["input"], HALF["shape"]), device=device, requires_grad=True)


def cursor_of_word(seed, word):
    """Where the stream holds this word: SplitMix64 run backward."""
    for shift, multiplier in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 0x9E3779B97F4A7C15)):
        word = word ^ word >> shift ^ word >> 2 * shift
        word = (word - reference_key(seed, 4) * (shift == 30)) * pow(multiplier, -1, 2**64) % 2**64
    return word - 1


@pytest.mark.parametrize("form", FORMS)
def test_masks_outputs_and_gradients_have_the_published_bits(form, device):
    for row in HALF["rows"]:
        x, dropout = published_input(device), gd.Dropout(HALF["p"], seed=row["seed"], form=form)
        with gd.Tape() as tape:
            y, ticket = dropout.apply(x, mode="train")
        dropout.cursor += 1000  # backward must not care
        tape.backward(y, np.reshape(HALF["upstream"], HALF["shape"]))
        assert "".join(str(int(kept)) for kept in ticket.mask().ravel()) == row["mask"]
        assert (hexes(y), hexes(x.grad)) == (row["output_bits"], row["gradient_bits"])
        assert dropout.cursor == HALF["end_cursor"] + 1000


def test_a_supplied_multiplier_has_the_published_bits(device):
    figures, x = VECTORS["supplied_mask"], published_input(device)
    with gd.Tape() as tape:
        y = gd.mul(x, gd.tensor(np.array(figures["mask"]) / (1 - figures["p"]), device=device))
    tape.backward(y, np.reshape(HALF["upstream"], HALF["shape"]))
    assert hexes(y) == figures["output_bits"]
    assert hexes(x.grad) == hexes(np.array(figures["gradient"], float))


@given(
    seed=st.integers(0, 2**64 - 1),
    p=st.floats(0, 0.99, exclude_min=True),
    shape=array_shapes(min_dims=0, max_dims=3, max_side=9),
    place=st.sampled_from(["start", "across 2^32", "across 2^63", "end"]) | st.integers(0, 2**64 - 1000),
)
def test_both_backends_and_both_forms_follow_the_definition(seed, p, shape, place, dtype):
    size, element = math.prod(shape), dtypes.parse(dtype)
    places = {
        "start": 0,
        "across 2^32": 2**32 - size // 2,
        "across 2^63": 2**63 - size // 2,
        "end": 2**64 - 1 - size,
    }
    cursor, key, wide = places.get(place, place), reference_key(seed, 4), dtypes.wide(element)
    kept = np.reshape(
        [Fraction(reference_word(key, cursor + i) >> 11, 2**53) >= p for i in range(size)], shape
    )
    values = np.random.default_rng(0).normal(size=shape).astype(element)
    expected = (values.astype(wide) * np.where(kept, 1 / (1 - p), 0).astype(wide)).astype(element)
    for device in ("cpu", "cuda"):
        for form in FORMS:
            x = gd.tensor(values, device=device, requires_grad=True)
            dropout = gd.Dropout(p, seed=seed, cursor=cursor, form=form)
            with gd.Tape() as tape:
                y, ticket = dropout.apply(x, mode="train")
            tape.backward(y, values)
            assert bits(y) == bits(expected)
            assert bits(x.grad) == bits(expected.astype(wide) + wide.type(0))
            assert np.array_equal(ticket.mask(), kept)
            assert dropout.cursor == cursor + size


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("p", "word", "kept"),
    [(0.5, 2**63, True), (0.5, 2**63 - 1, False), (2**-54, 2**11 - 1, False), (2**-54, 2**11, True)],
    ids=["half", "just under half", "grid point 0", "grid point 1"],
)
def test_equality_keeps(p, word, kept, form, device):
    cursor = cursor_of_word(3, word)
    assert reference_word(reference_key(3, 4), cursor) == word
    y, ticket = gd.Dropout(p, seed=3, cursor=cursor, form=form).apply(
        gd.tensor([1.0], device=device), mode="train"
    )
    assert (bool(y), ticket.mask().item()) == (kept, kept)


def test_the_probability_is_kept_exactly():
    dropout = gd.Dropout(2**-54, seed=0)
    assert (dropout.p, dropout.effective_p, dropout.scale) == (2**-54, 2**-53, 1)
    assert (gd.Dropout(0.1, seed=0).keep_probability, gd.Dropout(0.1, seed=0).scale) == (
        1 - 0.1,
        1 / (1 - 0.1),
    )
    assert math.copysign(1, gd.Dropout(-0.0, seed=0).p) == -1


@pytest.mark.parametrize("p", [math.nan, math.inf, -math.inf, -1e-300, 1, 1.5, "0.5", None, True])
def test_an_impossible_probability_is_refused(p):
    with pytest.raises(gd.InputError, match="dropout probability"):
        gd.Dropout(p, seed=0)


def test_mode_is_apart_from_recording(device):
    x, dropout = published_input(device), gd.Dropout(0.5, seed=0)
    assert not dropout.apply(x, mode="train")[0].requires_grad
    with gd.Tape():
        assert dropout.apply(x, mode="train")[0].requires_grad
        y, ticket = dropout.apply(x, mode="eval")
    assert (y is x, ticket, dropout.cursor) == (True, None, 8)
    with pytest.raises(gd.InputError, match="mode must be one of"):
        dropout.apply(x, mode=True)


@pytest.mark.parametrize(("p", "shape"), [(0.0, (4,)), (-0.0, (4,)), (0.5, (3, 0))])
def test_nothing_to_drop_behaves_as_eval(p, shape, device, monkeypatch):
    monkeypatch.delattr(rng, "key")
    x, dropout = gd.tensor(np.full(shape, np.nan), device=device), gd.Dropout(p, seed=0, cursor=2**64 - 1)
    y, ticket = dropout.apply(x, mode="train")
    assert (y is x, ticket, dropout.cursor) == (True, None, 2**64 - 1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("values", "dtype"),
    [([np.inf, 1], "float64"), ([1, np.nan], "float32"), ([1, 1e308], "float64"), ([1, 40_000], "float16")],
)
def test_a_value_that_is_not_finite_is_an_error_even_where_it_is_dropped(values, dtype, form, device):
    dropout = gd.Dropout(0.5, seed=0, form=form)  # drops the first element, and keeps the second
    with pytest.raises(gd.NonFiniteError):
        dropout.apply(gd.tensor(values, dtype=dtype, device=device), mode="train")
    assert dropout.cursor == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cursor": 2**64 - 4}, "stream ends"),
        ({"max_entries": 3}, "4 mask entries, but max_entries is 3"),
        ({"max_bytes": 31, "form": "explicit"}, "32 bytes of masks, but max_bytes is 31"),
    ],
)
def test_a_demand_beyond_a_limit_is_refused_with_nothing_drawn(options, cause, device):
    dropout = gd.Dropout(0.5, seed=0, **options)
    with pytest.raises(gd.InputError, match=cause):
        dropout.apply(published_input(device), mode="train")
    assert dropout.cursor == options.get("cursor", 0)


def test_the_fused_form_holds_no_mask_bytes():
    dropout = gd.Dropout(0.5, seed=0, max_entries=4, max_bytes=0)
    assert dropout.apply(published_input("cpu"), mode="train")[1].end == 4


def test_a_transaction_publishes_all_its_draws_or_none(device):
    x, dropout = published_input(device), gd.Dropout(0.5, seed=0)

    def forward(last):
        with dropout.transaction():
            tickets = [dropout.apply(values, mode="train")[1] for values in (x, last)]
            assert dropout.cursor == 0
        return [(ticket.start, ticket.end) for ticket in tickets]

    with pytest.raises(gd.NonFiniteError):
        forward(x / 0)
    with pytest.raises(gd.InputError):
        forward("not a tensor")
    assert forward(x) == [(0, 4), (4, 8)]
    assert dropout.cursor == 8

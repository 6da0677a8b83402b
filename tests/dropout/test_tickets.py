import dataclasses
import pickle

import numpy as np
import pytest

import gpudrop as gd
from tests.support import bits, reference_key


@pytest.fixture
def drawn():
    x = gd.tensor(np.arange(-6.0, 6).reshape(3, 4), device="cpu")
    return x, *gd.Dropout(0.25, seed=2**64 - 1, cursor=2**63).apply(x, mode="train")


def test_a_ticket_holds_the_whole_draw(drawn):
    ticket = drawn[2]
    assert (ticket.mapping, ticket.placement) == (
        "course-dropout-counter-v1",
        "residual-output-element-dropout-v1",
    )
    assert (ticket.purpose, ticket.seed, ticket.key) == (4, 2**64 - 1, reference_key(2**64 - 1, 4))
    assert (ticket.start, ticket.end, ticket.shape) == (2**63, 2**63 + 12, (3, 4))
    assert (ticket.p_bits, ticket.scale_bits) == ("3fd0000000000000", "3ff5555555555555")
    assert (ticket.p, ticket.scale) == (0.25, 4 / 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        ticket.start = 0


def test_a_site_replays_anywhere_from_its_ticket_alone(drawn, device):
    x, y, ticket = drawn
    travelled = gd.Ticket.from_json(ticket.to_json())
    assert travelled == ticket == pickle.loads(pickle.dumps(ticket))
    again = gd.tensor(x, device=device, requires_grad=True)
    with gd.Tape() as tape:
        replayed = travelled.apply(again)
    tape.backward(replayed, np.ones((3, 4)))
    assert bits(replayed) == bits(y)
    assert bits(again.grad) == bits(ticket.mask() * ticket.scale)


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(gd.Ticket)])
def test_a_ticket_with_any_field_altered_is_refused(field, drawn):
    x, _, ticket = drawn
    altered = dataclasses.replace(ticket, **{field: (4, 3) if field == "shape" else 1})
    for use in (altered.mask, lambda: altered.apply(x)):
        with pytest.raises(gd.ReplayError, match="altered"):
            use()


def test_other_text_and_other_shapes_are_refused(drawn):
    x, _, ticket = drawn
    with pytest.raises(gd.ReplayError, match=r"for shape \(3, 4\)"):
        ticket.apply(x.reshape(4, 3))
    for text in ("", "{}", ticket.to_json()[:-1]):
        with pytest.raises(gd.ReplayError, match="not a ticket"):
            gd.Ticket.from_json(text)
    with pytest.raises(gd.ReplayError, match="altered"):
        gd.Ticket.from_json(ticket.to_json().replace("3fd0", "3fe0"))


def test_a_replayed_site_refuses_values_that_are_not_finite(drawn):
    x, _, ticket = drawn
    with pytest.raises(gd.NonFiniteError):
        ticket.apply(x / 0)

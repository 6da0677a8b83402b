import weakref

import numpy as np
import pytest

import gpudrop as gd
from tests.support import GROUPED, gradients, random_batch


@pytest.fixture
def x(device):
    return gd.tensor([1.0, -2.0], device=device, requires_grad=True)


def test_only_what_comes_from_a_parameter_on_a_tape_is_tracked(x):
    assert not (x * 2).requires_grad
    with gd.Tape():
        assert (x * 2).requires_grad
        assert not (x.detach() * 2).requires_grad


def test_gradients_add_over_uses_and_over_backwards(x):
    for expected in ([3, -3], [6, -6]):
        with gd.Tape() as tape:
            y = x * x
            loss = (y + x).sum()
        tape.backward(loss)
        assert x.grad.numpy().tolist() == expected
    assert y.grad is None


def test_a_result_of_another_tape_is_a_constant(x):
    with gd.Tape():
        earlier = x * 3
    with gd.Tape() as tape:
        loss = (earlier * x).sum()
    tape.backward(loss)
    assert x.grad.numpy().tolist() == [3, -6]


def test_backward_frees_what_was_kept_with_no_garbage_collector():
    x = gd.tensor([1.0], device="cpu", requires_grad=True)
    with gd.Tape() as tape:
        unkept, kept = x + 1, x + 2
        loss = (gd.tanh(kept) + unkept).sum()
    unkept, kept = (weakref.ref(tensor.data.memory) for tensor in (unkept, kept))
    assert (unkept() is None, kept() is None) == (True, False)
    tape.backward(loss)
    assert kept() is None


def test_a_backward_that_would_be_wrong_is_refused(x):
    with gd.Tape() as tape:
        y = x * x
    with pytest.raises(gd.InputError, match="needs its upstream gradient"):
        tape.backward(y)
    with pytest.raises(gd.InputError, match=r"has shape \(3,\)"):
        tape.backward(y, [1, 1, 1])
    with pytest.raises(gd.StateError, match="computed from a parameter on this tape"):
        tape.backward(y.sum())
    x.assign([5, 5])
    with pytest.raises(gd.StateError, match="weights changed"):
        tape.backward(y, [1, 1])
    assert not x.grad.numpy().any()


def test_a_tape_serves_one_backward(x):
    with gd.Tape() as tape:
        loss = x.sum()
    tape.backward(loss)
    with pytest.raises(gd.StateError, match="has run its backward"):
        tape.backward(loss)


def test_no_result_views_a_parameter(x):
    results = x.reshape(2, 1), x.sum(()), x.detach()
    x.assign([7, 7])
    assert [result.numpy().ravel().tolist() for result in results] == [[1, -2]] * 3


def test_a_decoder_s_fused_parameters_work_in_the_toolkit(device):
    model = gd.Decoder(GROUPED, device=device, dtype="float64")
    key, rows = model.parameters()["blocks.1.key"], np.arange(24.0).reshape(2, 12)
    with gd.Tape() as tape:
        product = rows @ key
        loss = product.sum() + (key * key).sum()
    tape.backward(loss)
    np.testing.assert_allclose(product.numpy(), rows @ key.numpy())
    np.testing.assert_allclose(key.grad.numpy(), rows.sum(0)[:, None] + 2 * key.numpy())
    assert np.count_nonzero(gradients(model)) == key.size


def test_no_forward_writes_a_gradient(device):
    model = gd.Decoder(GROUPED, device=device, dtype="float32")
    with gd.Tape():
        assert float(model.forward(random_batch(0), mode="train").loss) > 0
    assert not gradients(model).any()

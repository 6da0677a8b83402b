import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

import gpudrop as gd
from gpudrop.backend.arena import Arena
from gpudrop.backend.program import Programs
from gpudrop.backend.select import select
from tests import emulator
from tests.autograd.tools import differentiate, parameter, x
from tests.support import VECTORS, bits, reference_word

TOOLKIT = VECTORS["toolkit"]


def test_a_drawn_mask_is_the_published_one_and_is_its_own_gradient(device):
    figures = TOOLKIT["mask"]
    generator = gd.Generator(figures["seed"])
    mask = gd.dropout_mask(4, figures["p"], generator, dtype="float64", device=device)
    assert mask.numpy().tolist() == figures["value"]
    assert generator.cursor == 4
    assert repr(mask) == f"tensor([2., 0., 0., 0.], dtype='float64', device={device!r})"
    _, gradient = differentiate(lambda x: gd.sum(x * mask), parameter([1, -2, 3, 4], device))
    assert gradient.tolist() == figures["value"]


def test_a_drawn_mask_goes_on_from_the_generator_s_cursor_in_row_major_order(device):
    mask = gd.dropout_mask((3, 5), 0.3, gd.Generator(9, cursor=100), device=device).numpy()
    kept = [(reference_word(9, 100 + i) >> 11) / 2**53 >= 0.3 for i in range(15)]
    assert bits(mask) == bits(np.where(kept, np.float32(1 / 0.7), np.float32(0)).reshape(3, 5))


def test_xavier_and_he_start_from_the_published_weights(device):
    figures = TOOLKIT["starts"]
    generator = gd.Generator(figures["seed"])
    for start in (gd.xavier, gd.he):
        drawn = start(figures["shape"], generator, dtype="float64", device=device)
        assert drawn.requires_grad
        assert drawn.numpy().ravel().round(6).tolist() == figures[start.__name__]


def test_he_s_bound_is_set_by_the_rows():
    assert np.abs(gd.he((6, 600), gd.Generator(0), device="cpu").numpy()).max() == pytest.approx(1, abs=0.01)


def test_mse_has_the_published_loss_and_opposite_gradients(device):
    figures = TOOLKIT["mse"]
    loss, da, db = differentiate(
        gd.mse, parameter(np.add(figures["a_minus_b"], 3), device), parameter([3, 3], device)
    )
    assert (loss, da.tolist(), (-db).tolist()) == (
        figures["loss"],
        figures["gradient_a"],
        figures["gradient_a"],
    )


@pytest.mark.parametrize("name", TOOLKIT["slope_at_zero"])
def test_the_slope_at_zero_is_the_published_one(name, device):
    assert differentiate(getattr(gd, name), parameter(0, device)) == (0, TOOLKIT["slope_at_zero"][name])


def test_activations_follow_their_formulas(device):
    x = np.array([-800, -3, -0.5, 0.25, 2, 800])
    with np.errstate(over="ignore"):
        expected = {
            gd.relu: np.maximum(x, 0),
            gd.gelu: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
            gd.silu: x / (1 + np.exp(-x)),
            gd.tanh: np.tanh(x),
            gd.sigmoid: 1 / (1 + np.exp(-x)),
        }
    for function, values in expected.items():
        found, gradient = differentiate(function, parameter(x, device), upstream=np.ones(6))
        np.testing.assert_allclose(found, values, atol=1e-15)
        assert np.isfinite(gradient).all()


def test_exp_and_log_are_numpy_s_to_their_very_ends(device):
    values = np.array([-np.inf, -800, -1, 0, 1e-300, 2, 800, np.inf])
    for ours, theirs in ((gd.exp, np.exp), (gd.log, np.log)):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(
                ours(gd.tensor(values, device=device)).numpy(), theirs(values), rtol=1e-15
            )


def test_the_sigmoid_s_slope_survives_far_from_zero(device):
    _, slope = differentiate(gd.sigmoid, parameter([-40, 40], device, "float32"), upstream=[1, 1])
    np.testing.assert_allclose(slope, np.exp([-40, -40]), rtol=1e-6)


def test_masked_dropout_divides_and_gives_positive_zeros(device):
    values, mask = np.array([-1.1, 5.3, -np.inf, -4.0]), np.array([True, True, False, False])
    for p, divisor in ((0.3, 0.7), (1, 1e-6), (0, 1)):
        found = differentiate(
            lambda x, p=p: gd.masked_dropout(x, mask, p), parameter(values, device), upstream=values
        )
        assert bits(found[0]) == bits(found[1]) == bits(np.where(mask, values / divisor, 0))


def test_inference_scaling_is_not_eval_mode(device):
    y, gradient = differentiate(
        lambda x: gd.inference_scale(x, 0.25), parameter([4, -8], device), upstream=[1, 2]
    )
    assert (y.tolist(), gradient.tolist()) == ([3, -6], [0.75, 1.5])


@given(shapes=mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=5))
def test_arithmetic_broadcasts_as_numpy_does(shapes, device):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape) for shape in shapes.input_shapes)
    for ours, theirs in ((gd.add, np.add), (gd.sub, np.subtract), (gd.mul, np.multiply), (gd.div, np.divide)):
        assert bits(ours(gd.tensor(a, device=device), gd.tensor(b, device=device))) == bits(theirs(a, b))
    _, da, _ = differentiate(lambda x, y: (x + y).sum(), parameter(a, device), parameter(b, device))
    assert da.shape == a.shape
    assert da.sum() == np.prod(shapes.result_shape)


@given(
    shapes=mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=3, max_dims=3)
)
def test_products_broadcast_as_numpy_s_do(shapes, device, dtype):
    random = np.random.default_rng(0)  # small whole numbers, whose sums are exact in any dtype and order
    a, b = (random.integers(-2, 3, shape) for shape in shapes.input_shapes)
    found, da, db = differentiate(
        gd.matmul, parameter(a, device, dtype), parameter(b, device, dtype), upstream=a @ b % 2
    )
    assert (found.dtype.name, found.shape, found.tolist()) == (dtype, shapes.result_shape, (a @ b).tolist())
    assert np.sum(da * a) == np.sum(db * b) == np.sum(a @ b * (a @ b % 2))


@pytest.mark.emulated
def test_a_stack_of_products_is_one_call_of_cublas():
    a, b = x(2, 3, 4, 5, device="cuda"), x(2, 3, 5, 6, device="cuda")
    emulator.settle()
    emulator.stats.reset()
    assert ((a @ b).numpy() == 5).all()
    assert (emulator.stats.gemms, emulator.stats.launches.total()) == (1, 0)


@given(shape=array_shapes(min_side=0, max_side=4, max_dims=4), data=st.data(), keepdims=st.booleans())
def test_sums_take_any_axes(shape, data, keepdims, device):
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    x = np.random.default_rng(0).normal(size=shape)
    found = gd.sum(gd.tensor(x, device=device), axes, keepdims=keepdims).numpy()
    np.testing.assert_allclose(found, x.sum(axes, keepdims=keepdims), atol=1e-13, strict=True)


def test_transposed_stepped_and_broadcast_inputs_are_their_contiguous_copies(device):
    base = np.arange(24.0).reshape(4, 6)
    for view in (base.T, base[::2, ::-3], np.broadcast_to(base[0], (3, 6))):
        assert bits(gd.rms_norm(gd.tensor(view, device=device))) == bits(
            gd.rms_norm(gd.tensor(view.copy(), device=device))
        )
        assert bits(parameter(view, device)) == bits(view.copy())


def test_norms_take_their_statistics_in_float32_or_better(device, dtype):
    assert gd.rms_norm(gd.tensor([300] * 64, dtype=dtype, device=device)).numpy().astype(
        float
    ) == pytest.approx(1)
    found = gd.layer_norm(gd.tensor([200, 800] * 32, dtype=dtype, device=device))
    assert (found.dtype, found.numpy().astype(float)) == (dtype, pytest.approx([-1, 1] * 32))


def test_a_16_bit_model_of_one_s_own_gets_float32_gradients_near_the_true_ones(device, dtype):
    def found(dtype):
        generator = gd.Generator(1)
        table, weight = (
            gd.xavier(shape, generator, dtype=dtype, device=device) for shape in ((9, 16), (16, 9))
        )

        def loss(table, weight, gain, bias):
            hidden = gd.layer_norm(gd.gelu(gd.embedding(table, [[1, 2, 1, 8]])) * 0.5, gain, bias)
            return gd.cross_entropy(gd.rms_norm(hidden, gain) @ weight, [[2, 1, -100, 0]]) + hidden.mean()

        return differentiate(loss, table, weight, *(parameter([v] * 16, device, dtype) for v in (1.5, 0.1)))

    for ours, exact in zip(found(dtype), found("float64"), strict=True):
        assert ours.dtype == (np.float64 if dtype == "float64" else np.float32)
        assert np.linalg.norm(ours - exact) <= 0.03 * np.linalg.norm(exact)


def test_the_toolkit_uploads_nothing_and_has_the_same_bits_in_a_graph(device, dtype):
    random, programs = np.random.default_rng(0), Programs(Arena(select(device)))
    weight = parameter(random.normal(size=(2, 6, 6)), device, dtype)

    def work(values):
        with gd.Tape() as tape:
            h = gd.Tensor(values) @ weight
            h = gd.concatenate([gd.swiglu(h), gd.exp(gd.log(gd.sigmoid(h[..., ::-2])))], -1)
            first, second = gd.OnlineSoftmax(), gd.OnlineSoftmax()
            weights, _ = second.step(gd.softmax(h, 1) @ gd.log_softmax(h).transpose(0, 2, 1))
            first.merge(second)
            out = weights * first.reciprocal() + first.log_sum_exp()
        tape.backward(out, out.detach())
        return out.data

    for _ in range(3):
        values, found = random.normal(size=(5, 6)).astype(weight.element), []
        graphed = programs.prepare("toolkit", work, [values], [weight.store.gradient])
        for run in (graphed, lambda values=values: work(select(device).upload(values))):
            gd.SGD([weight]).zero_grad()
            found.append((bits(run().read()), bits(weight.grad)))
        assert found[0] == found[1]
    assert (len(programs.arena.graphs), programs.arena.constants) == (1, {})


def test_cross_entropy_of_no_targets_is_zero(device):
    loss, gradient = differentiate(lambda x: gd.cross_entropy(x, [-100]), parameter([[1, 2]], device))
    assert (loss, gradient.tolist()) == (0, [[0, 0]])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: x(2, 3) + x(2), r"add: shapes \(2, 3\) and \(2,\)"),
        (lambda: x(2, 3) @ x(2, 3), r"matmul: .* \(2, 3\) and \(2, 3\)"),
        (lambda: x(2, 1, 1) @ x(3, 1, 1), "leading axes .* do not broadcast"),
        (lambda: x(1) @ x(), "matmul: needs shapes"),
        (lambda: x(2) * x(2, dtype="float64"), "cannot mix float32 and float64"),
        (lambda: x(2, dtype="float16") * x(2, dtype="bfloat16"), "cannot mix bfloat16 and float16"),
        (lambda: x(2) - x(2, device="cuda"), "different devices"),
        (lambda: gd.relu([1.0]), "needs a tensor, not a list"),
        (lambda: x(6).reshape(4, -1), "cannot give shape"),
        (lambda: gd.swiglu(x(2, 3)), "two equal halves"),
        (lambda: gd.swiglu(np.ones(2)), "swiglu: needs a tensor"),
        (lambda: x(6).sum(1), "does not name axes"),
        (lambda: gd.rms_norm(x(2, 3), x(2)), "gain has shape"),
        (lambda: gd.mse(x(2, 1), x(2)), "shapes differ"),
        (lambda: gd.cross_entropy(x(2, 3), [0, 3]), r"targets\[1\] is 3"),
        (lambda: gd.cross_entropy(x(2, 3), [0]), "do not go with"),
        (lambda: gd.embedding(x(2, 3), [0.5]), "whole numbers"),
        (lambda: gd.masked_dropout(x(2), [1, 0], 0.5), "must be boolean"),
        (lambda: gd.masked_dropout(x(1), [True], 1.5), "at most 1"),
        (lambda: gd.dropout_mask(2, 1, gd.Generator(0)), "below 1"),
        (lambda: gd.tensor([[1], [1, 2]]), "rectangular"),
        (lambda: gd.tensor(["1"]), "real numbers"),
        (lambda: gd.tensor(1, dtype="int8"), "dtype must be one of"),
        (lambda: gd.tensor(1, device="gpu"), "device must be one of"),
        (lambda: gd.xavier((2, 2, 2), gd.Generator(0)), r"\(in, out\)"),
        (lambda: gd.xavier((2, 2), np.random.default_rng()), "must be a gpudrop.Generator, not a numpy"),
        (lambda: gd.layer_norm(x(2), None, x(3, 1)), "bias has shape"),
        (lambda: x(2) != 0, "not compared element by element"),
        (lambda: parameter([1, 2], "cpu").assign([None, None]), "real numbers"),
        (lambda: float(x(2)), "one element"),
    ],
)
def test_bad_input_is_refused_by_name(call, cause):
    with pytest.raises(gd.InputError, match=cause):
        call()


def test_choices_are_numpy_s_even_at_ties_and_with_nan(device):
    a, b = np.array([[-1.0], [2.0], [np.nan]]), np.array([2.0, np.nan, -np.inf, 0.0])
    x, y = gd.tensor(a, device=device), gd.tensor(b, device=device)
    pairs = [
        (gd.minimum(x, y), np.minimum(a, b)),
        (gd.maximum(x, y), np.maximum(a, b)),
        (gd.clip(y, -1, 1), np.clip(b, -1, 1)),
        (gd.where(y > 0, y, x), np.where(b > 0, b, a)),
        (gd.where(a > 0, 3, y), np.where(a > 0, 3, b)),
        *zip([x < y, x <= y, x > y, x >= y, a < y], [a < b, a <= b, a > b, a >= b, a < b], strict=True),
    ]
    for ours, theirs in pairs:
        np.testing.assert_array_equal(ours.numpy(), theirs)
    w = gd.tensor([-2.0, -1.0, 0.0, 1.0, 2.0], device=device, requires_grad=True)
    with gd.Tape() as tape:
        loss = gd.clip(w, -1, 1).sum()
    tape.backward(loss)
    assert w.grad.numpy().tolist() == [0, 1, 1, 1, 0]


def test_log_sigmoid_keeps_its_precision_at_both_ends(device):
    points = np.array([-200, -3, 0, 3, 30], np.float32)
    found = gd.log_sigmoid(gd.tensor(points, device=device)).numpy()
    np.testing.assert_allclose(found, -np.logaddexp(0, -points.astype(float)), rtol=1e-6)


def test_each_token_gets_the_sum_of_its_document_and_padding_gets_0(device):
    x = gd.tensor([[1, 2, 4, 8, 16], [32, np.nan, 64, 128, 256]], device=device)
    found = gd.document_sums(x, [[5, 5, 3, 5, -1], [0, -1, 0, 0, 0]])
    assert found.numpy().tolist() == [[3, 3, 4, 8, 0], [32, 0, 448, 448, 448]]
    with pytest.raises(gd.InputError, match=r"documents of shape \(1, 2\)"):
        gd.document_sums(x, [[0, 0]])

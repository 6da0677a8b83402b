import math

import numpy as np
import pytest

import gpudrop as gd
from tests.support import GROUPED, VECTORS, backward, bits, ctrl_c, random_batch, weights

TOOLKIT = VECTORS["toolkit"]


def with_gradient(values, gradient, device, dtype="float64"):
    parameter = gd.tensor(values, dtype=dtype, device=device, requires_grad=True)
    add_gradient(parameter, gradient)
    return parameter


def add_gradient(parameter, gradient):
    with gd.Tape() as tape:
        same = parameter * 1
    tape.backward(same, gradient)


def test_sgd_takes_the_published_step_and_keeps_its_momentum(device):
    figures = TOOLKIT["sgd"]
    w = with_gradient(figures["w"], figures["g"], device)
    optimizer = gd.SGD({"w": w}, figures["lr"], momentum=figures["momentum"])
    optimizer.step()
    assert w.numpy().tolist() == figures["w_after"]
    assert optimizer.state().buffers["velocity"]["w"].tolist() == figures["v_after"]
    optimizer.step()
    assert w.numpy() == pytest.approx([0.875, 1.75])


def test_clipping_returns_the_published_norm_and_adds_no_epsilon(device):
    figures = TOOLKIT["clip"]
    parameters = [with_gradient([0], [g], device) for g in figures["g"]]
    assert (
        gd.clip_grad_norm(parameters, 5.0001)
        == gd.clip_grad_norm(parameters, figures["ceiling"])
        == figures["returns"]
    )
    assert [float(parameter.grad) for parameter in parameters] == figures["g_after"]


def test_clipping_refuses_a_gradient_that_is_not_finite(device):
    w = with_gradient([0, 0], [math.inf, 1], device)
    with pytest.raises(gd.NonFiniteError):
        gd.clip_grad_norm([w], 1)
    assert w.grad.numpy().tolist() == [math.inf, 1]


def test_the_cosine_schedule_has_the_published_values():
    figures = TOOLKIT["cosine"]
    settings = figures["warmup"], figures["total"], figures["peak"]
    assert [gd.cosine_schedule(step, *settings) for step in figures["steps"]] == figures["values"]
    assert [gd.CosineSchedule(10, 100, 3, 1)(step) for step in (40, 55, 101)] == pytest.approx([2.5, 2, 1])
    assert gd.cosine_schedule(0, 0, 10, 1) == gd.cosine_schedule(10, 10, 10, 1) == 1


def test_adamw_follows_its_formula_and_spares_what_it_is_told_to(device):
    random = np.random.default_rng(0)
    w, m, v = random.normal(size=(2, 5)), 0, 0
    parameters = {
        name: gd.tensor(row, device=device, requires_grad=True) for name, row in zip("ab", w, strict=True)
    }
    optimizer = gd.AdamW(parameters, 0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.3, no_decay=["b"])
    for t, g in enumerate(random.normal(size=(4, 2, 5)), 1):
        for parameter, row in zip(parameters.values(), g, strict=True):
            add_gradient(parameter, row)
        optimizer.step()
        optimizer.zero_grad()
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2
        w = w - 0.1 * np.array([[0.3], [0]]) * w - 0.1 * m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 0.01)
    np.testing.assert_allclose([parameter.numpy() for parameter in parameters.values()], w, atol=1e-14)


def test_steps_have_the_same_bits_on_both_backends_and_adamw_without_decay_is_adam(dtype):
    def run(make, device):
        values, *steps = np.random.default_rng(0).normal(size=(4, 333)) * np.logspace(-22, 2, 333)
        w = gd.tensor(values, dtype=dtype, device=device, requires_grad=True)
        optimizer = make([w])
        for gradient in steps:
            add_gradient(w, gradient)
            optimizer.step()
        return bits(w), bits(w * 1), gd.fingerprint([w])

    for make in (gd.Adam, gd.AdamW, lambda parameters: gd.SGD(parameters, momentum=0.9)):
        assert run(make, "cpu") == run(make, "cuda")
    assert run(gd.Adam, "cpu") == run(lambda p: gd.AdamW(p, weight_decay=0), "cpu") != run(gd.AdamW, "cpu")


def test_small_updates_add_up_in_bfloat16(device):
    w = with_gradient([1], [1], device, "bfloat16")
    optimizer = gd.SGD([w], 1e-4)
    for _ in range(100):
        optimizer.step()
    assert (float(w), float(w * 1)) == (pytest.approx(0.99, abs=1e-5), pytest.approx(0.99, abs=2**-9))


def test_an_optimizer_moves_only_its_own_parameters(device):
    model = gd.Decoder(GROUPED, device=device, dtype="float32")
    before = {name: bits(parameter) for name, parameter in model.parameters().items()}
    chosen = {name: p for name, p in model.parameters().items() if name.endswith(("key", "value", "up"))}
    backward(model, random_batch(0))
    gd.AdamW(chosen).step()
    assert [name for name, p in model.parameters().items() if bits(p) != before[name]] == list(chosen)


def test_a_fingerprint_shows_any_changed_bit_and_any_swap(device):
    values = np.random.default_rng(0).normal(size=70_000).astype(np.float32)
    variants = [values, values[[1, 0, *range(2, 70_000)]], -values]
    for index, bit in ((0, 0), (32_768, 31), (69_999, 7)):
        variants.append(values.copy())
        variants[-1].view(np.uint32)[index] ^= 1 << bit
    assert len({gd.fingerprint([gd.tensor(v, device=device, requires_grad=True)]) for v in variants}) == 6


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: gd.AdamW(p, lr=-1), "lr must be"),
        (lambda p: gd.AdamW(p, betas=(0.9, 1)), "beta2 must be"),
        (lambda p: gd.AdamW(p, no_decay=["gains"]), "'gains' is not one"),
        (lambda p: gd.AdamW({}), "no parameters"),
        (lambda p: gd.AdamW([p["embedding"], p["embedding"]]), "same parameter"),
        (lambda p: gd.SGD([p["embedding"] * 2]), "not a parameter"),
        (lambda p: gd.AdamW([{"params": list(p.values())}]), "no parameter groups; use no_decay"),
        (lambda p: gd.clip_grad_norm(p, 0), "max_norm"),
        (lambda p: gd.CosineSchedule(11, 10, 1), "warmup"),
        (lambda p: p["final_gain"].assign([1, 2]), r"shape \(2,\)"),
    ],
)
def test_bad_settings_are_refused_before_any_change(make, cause):
    model = gd.Decoder(GROUPED, device="cpu")
    before = bits(weights(model))
    with pytest.raises(gd.InputError, match=cause):
        make(model.parameters())
    assert bits(weights(model)) == before


def test_ctrl_c_inside_a_step_waits_for_its_end(monkeypatch):
    parameters = [with_gradient([1], [1], "cpu") for _ in range(2)]
    optimizer, op = gd.SGD(parameters, 0.5), gd.SGD._op
    with ctrl_c() as press:
        monkeypatch.setattr(gd.SGD, "_op", lambda *arguments: (op(*arguments), press()))
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    assert ([float(parameter) for parameter in parameters], optimizer.steps) == ([0.5, 0.5], 1)

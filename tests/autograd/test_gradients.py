"""Every differentiable function against central differences, in float64, along random directions."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.autograd import losses
from gpudrop.autograd.adapted import adapted
from gpudrop.autograd.arithmetic import product
from gpudrop.autograd.frozen import Dense
from gpudrop.autograd.masks import Draw, upload_cursor
from gpudrop.autograd.norms import Branch, Norm, drop_add_norm
from gpudrop.backend.ops import Heads
from gpudrop.dropout.policy import Policy
from tests.support import GROUPED, backward, gradients, weights

HEADS = Heads(4, 2, 6)
PACKED = gd.Batch(
    inputs=[[3, 1, 3, 3, 0], [2, 2, 4, 1, 1]],
    targets=[[1, -100, 4, 0, -100], [2, 4, 1, 1, 0]],
    documents=[[0, 0, 1, 1, -1], [0, 0, 0, 0, 0]],
)


def dropped(form):
    return lambda x: gd.Dropout(0.4, seed=1, form=form).apply(x, mode="train")[0]


def fused_norm(x, branch, gain, bias=None, branch_bias=None):
    draw = Draw(upload_cursor(x.backend, 5, 0.4), Policy(0.4, 1).mask(3))
    total, y = drop_add_norm(x, Branch(branch, branch_bias, draw), Norm(gain, 1e-3, bias), x.element)
    return total * y


def dropped_adapters(x, a, b):
    base = gd.tensor(np.cos(np.arange(35.0)).reshape(7, 5), device=x.device)
    scales = x.backend.upload(np.repeat(np.diag([0.5, 2.0]), [3, 4], axis=0)[..., None])
    return adapted(
        x,
        Dense(base.data, base.shape[0]),
        a,
        b,
        scales,
        Draw(upload_cursor(x.backend, 5, 0.4), Policy(0.4, 1).mask(3)),
    )


def turned(qkv):
    return gd.rope(qkv, PACKED.inputs, head_size=HEADS.size, heads=HEADS.query + HEADS.kv, base=3)


def attended(qkv):
    return gd.attention(qkv, PACKED.documents, heads=HEADS.query, kv_heads=HEADS.kv)


def convolved(x, weight, **options):
    return gd.causal_convolution(x, weight, PACKED.documents, **options)


def recurred(qkv, beta_logit, step):
    return gd.gated_delta_rule(qkv, beta_logit, -gd.softplus(step), PACKED.documents, key_heads=1, key_size=4)


def head_loss(x, head):
    return losses.head_loss(x, head, gd.Decoder(GROUPED, device=x.device).network.upload(PACKED), 5)


def online(scores, bias, values):
    first, second = gd.OnlineSoftmax(), gd.OnlineSoftmax()
    (a, _), (b, correction), (c, _) = (
        state.step(scores[..., keys], scale=0.7, bias=bias[:, keys])
        for state, keys in [(first, np.s_[:2]), (first, np.s_[2:5]), (second, np.s_[5:])]
    )
    ours, theirs = first.merge(second)
    mixed = gd.concatenate([a * correction * ours, b * ours, c * theirs], -1) @ values
    return mixed * first.reciprocal() + mixed / first.total * first.log_sum_exp()


FUNCTIONS = {
    **{f.__name__: (f, [(3, 5)]) for f in (gd.relu, gd.gelu, gd.silu, gd.tanh, gd.exp, gd.sigmoid)},
    "softplus": (gd.softplus, [(3, 5)]),
    "log_sigmoid": (lambda x: gd.log_sigmoid(5 * x), [(3, 5)]),
    **{f.__name__: (f, [(2, 1, 5), (3, 1)]) for f in (gd.minimum, gd.maximum)},
    "clip": (lambda x, high: gd.clip(x, -0.5, high * high), [(3, 5), (5,)]),
    "where": (lambda a, b: gd.where(a < b, a * b, b), [(3, 5), (3, 1)]),
    "document_sums": (lambda x: gd.document_sums(x, PACKED.documents), [(2, 5)]),
    "log": (lambda x: gd.log(x * x + 0.5), [(3, 5)]),
    **{f.__name__: (lambda x, f=f: f(x) * f(x, 0), [(2, 3, 5)]) for f in (gd.softmax, gd.log_softmax)},
    "log_probabilities": (lambda x: gd.log_probabilities(x, PACKED.targets), [(2, 5, 7)]),
    "online softmax": (online, [(2, 3, 7), (3, 7), (7, 4)]),
    "sqrt": (lambda x: gd.sqrt(x * x + 0.5), [(3, 5)]),
    **{f.__name__: (f, [(2, 1, 5), (3, 1)]) for f in (gd.add, gd.sub, gd.mul)},
    "div": (lambda a, b: a / (b * b + 1), [(2, 1, 3, 1), (4, 1, 5)]),
    "numbers": (lambda x: 2 - 3 / (1 + x * x) + -x / 4, [(4,)]),
    "matmul": (gd.matmul, [(2, 3, 4), (4, 5)]),
    "matmul of results": (lambda a, b: gd.tanh(a) @ gd.tanh(b), [(4,), (4, 5)]),
    "batched matmul": (gd.matmul, [(2, 3, 4), (2, 4, 5)]),
    "broadcast matmul": (gd.matmul, [(2, 1, 3, 4), (3, 4, 5)]),
    "matmul of vectors": (lambda a, b, c: a @ b @ c, [(4,), (2, 4, 5), (5,)]),
    "linear": (lambda x, w: product(x, w, transposed=True), [(2, 3, 4), (5, 4)]),
    "sum": (lambda x: x.sum((0, 2)) * x.sum(), [(2, 3, 4)]),
    "mean": (lambda x: x.mean(-1, keepdims=True) * x.mean(0), [(2, 3, 4)]),
    "reshape": (lambda x: x.reshape(-1, 2), [(2, 3, 4)]),
    "slices": (lambda x: x[1, ::-2, None] * x[0, :2, None, -1:], [(2, 4, 5)]),
    "transpose": (lambda x, y: x.transpose(2, 0, 1) * y.T, [(2, 3, 4), (3, 2)]),
    "concatenate": (lambda a, b: gd.concatenate([a, b, a], -2), [(2, 3, 4), (2, 1, 4)]),
    "rms_norm": (gd.rms_norm, [(2, 3, 6), (6,)]),
    "layer_norm": (gd.layer_norm, [(3, 6), (6,), (6,)]),
    "cross_entropy": (lambda x: gd.cross_entropy(x, PACKED.targets), [(2, 5, 7)]),
    "mse": (gd.mse, [(3, 5), (3, 5)]),
    "embedding": (lambda table: gd.embedding(table, PACKED.inputs), [(6, 3)]),
    "fused dropout": (dropped("fused"), [(3, 5)]),
    "explicit dropout": (dropped("explicit"), [(3, 5)]),
    "masked_dropout": (lambda x: gd.masked_dropout(x, np.arange(5) % 2 == 0, 0.3), [(5,)]),
    "inference_scale": (lambda x: gd.inference_scale(x, 0.3), [(5,)]),
    "drop_add_norm": (fused_norm, [(2, 3, 6), (2, 3, 6), (6,)]),
    "drop_add_layer_norm": (fused_norm, [(2, 3, 6), (2, 3, 6), (6,), (6,), (6,)]),
    "adapters with dropout": (dropped_adapters, [(2, 3, 5), (4, 5), (7, 2)]),
    "swiglu": (gd.swiglu, [(2, 3, 10)]),
    "rope": (turned, [(2, 5, 48)]),
    "attention": (attended, [(2, 5, 48)]),
    "convolution": (partial(convolved, activation="silu"), [(2, 5, 3), (3, 4)]),
    "gated convolution": (partial(convolved, gated=True), [(2, 5, 6), (2, 3)]),
    "delta rule": (recurred, [(2, 5, 14), (2, 5, 2), (2, 5, 2)]),
    "gated_rms_norm": (gd.gated_rms_norm, [(2, 3, 10), (2, 3, 10), (5,)]),
    "head_loss": (head_loss, [(2, 5, 4), (8, 4)]),
}


def slope(function, step=1e-4):
    """The five-point rule."""
    return (8 * (function(step) - function(-step)) - (function(2 * step) - function(-2 * step))) / (12 * step)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient_matches_central_differences(name, device):
    function, shapes = FUNCTIONS[name]
    random = np.random.default_rng(0)
    points = [random.normal(size=shape) for shape in shapes]
    inputs = [gd.tensor(point, device=device, requires_grad=True) for point in points]
    with gd.Tape() as tape:
        output = function(*inputs)
    upstream = random.normal(size=output.shape)
    tape.backward(output, upstream)

    for index, point in enumerate(points):
        direction = random.normal(size=point.shape)

        def along(step, index=index, direction=direction):
            moved = [
                gd.tensor(p + step * direction if i == index else p, device=device)
                for i, p in enumerate(points)
            ]
            return np.sum(function(*moved).numpy() * upstream)

        assert np.sum(inputs[index].grad.numpy() * direction) == pytest.approx(slope(along), rel=1e-7)


@pytest.mark.parametrize("tied", [True, False])
def test_each_of_a_decoder_s_gradients_matches_central_differences(tied):
    model = gd.Decoder(dataclasses.replace(GROUPED, tied=tied), device="cpu", dtype="float64")
    backward(model, PACKED, gd.Dropout(0.3, seed=2))
    random = np.random.default_rng(0)
    for name, parameter in model.parameters().items():
        start, direction = parameter.numpy(), random.normal(size=parameter.shape)

        def along(step, parameter=parameter, start=start, direction=direction):
            parameter.assign(start + step * direction)
            return float(model.forward(PACKED, mode="train", dropout=gd.Dropout(0.3, seed=2)).loss)

        assert np.sum(parameter.grad.numpy() * direction) == pytest.approx(slope(along, 1e-5), rel=1e-7), name
        parameter.assign(start)


def test_the_loss_in_chunks_is_the_loss_of_the_whole_logits(device, monkeypatch):
    monkeypatch.setattr(losses, "LOGIT_BYTES", 1)
    monkeypatch.setattr(losses, "FEWEST_ROWS", 128)
    tokens = np.random.default_rng(0).integers(0, 37, (11, 31))
    batch = gd.Batch(tokens, np.where(tokens % 5 == 0, -100, tokens[::-1]))
    chunked, whole = (gd.Decoder(GROUPED, device=device, dtype="float64") for _ in range(2))
    loss = backward(chunked, batch).loss
    with gd.Tape() as tape:
        expected = gd.cross_entropy(whole.logits(batch.inputs), batch.targets)
    tape.backward(expected)
    assert float(loss) == pytest.approx(float(expected), rel=1e-13)
    np.testing.assert_allclose(gradients(chunked), gradients(whole), atol=1e-14)
    assert np.array_equal(weights(chunked), weights(whole))

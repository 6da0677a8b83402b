"""The causal convolution and the gated delta rule against float64 statements that go token by token."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend import ops
from gpudrop.backend.cuda import recurrent
from gpudrop.backend.dtypes import FLOAT16, INT32
from gpudrop.backend.ops import DeltaHeads
from gpudrop.backend.select import select
from gpudrop.selfcheck.samples import Samples, runs
from tests.autograd.tools import differentiate, parameter, x

HEADS = DeltaHeads(2, 4, 6, 5)
DOCUMENTS = runs([75], [31, 1, 33, -2, 8], [-33, 30, 9, -3])
delta_rule = partial(gd.gated_delta_rule, key_heads=HEADS.key, key_size=HEADS.key_size)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def device(request):
    """The quick tests hold these kernels to NumPy's forms, in `tests/backend`."""
    return request.param


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def each_document(function, documents, *inputs):
    """Each is run apart. Padding gives zeros."""
    rows = []
    for labels, *row in zip(documents, *inputs, strict=True):
        edges = [0, *np.flatnonzero(np.diff(labels)) + 1, len(labels)]
        rows.append(
            np.concatenate([function(*(z[a:b] for z in row)) * (labels[a] >= 0) for a, b in pairwise(edges)])
        )
    return np.stack(rows)


def convolved(inputs, weight, activation=None, gated=False):
    before, after, values = np.split(inputs, 3, axis=1) if gated else (1, 1, inputs)
    taps = weight.shape[1]
    padded = np.pad(before * values, [(taps - 1, 0), (0, 0)])
    sums = np.array([(padded[t : t + taps] * weight.T).sum(0) for t in range(len(inputs))])
    return after * (sums * sigmoid(sums) if activation else sums)


def recurred(qkv, beta_logit, log_decay, heads=HEADS):
    keys, length = heads.key * heads.key_size, len(qkv)
    q, k = (
        z.reshape(length, heads.key, -1).repeat(heads.value // heads.key, 1)
        for z in (qkv[:, :keys], qkv[:, keys : 2 * keys])
    )
    q, k = (z / np.sqrt((z * z).sum(-1, keepdims=True) + 1e-6) for z in (q, k))
    v = qkv[:, 2 * keys :].reshape(length, heads.value, -1)
    state, out = np.zeros((heads.value, heads.value_size, heads.key_size)), []
    for t in range(length):
        state = state * np.exp(log_decay[t, :, None, None])
        u = sigmoid(beta_logit[t, :, None]) * (v[t] - np.einsum("hvk,hk->hv", state, k[t]))
        state = state + u[:, :, None] * k[t, :, None]
        out.append(np.einsum("hvk,hk->hv", state, q[t]).ravel())
    return np.array(out) / np.sqrt(heads.key_size)


def delta_inputs(shape, heads=HEADS, seed=0):
    """The decays are slow, so that a fault in the state shows many tokens later."""
    random = np.random.default_rng(seed)
    qkv = random.normal(size=(*shape, 2 * heads.key * heads.key_size + heads.value * heads.value_size))
    return qkv, random.normal(size=(*shape, heads.value)), -0.05 * random.random((*shape, heads.value))


def assert_follows(ours, statement, values, device):
    """In its result, and in its gradient along a random direction of each input."""
    random, expected = np.random.default_rng(1), statement(*values)
    upstream = random.normal(size=expected.shape)
    found, *gradients = differentiate(ours, *(parameter(v, device) for v in values), upstream=upstream)
    np.testing.assert_allclose(found, expected, atol=1e-12)
    for index, gradient in enumerate(gradients):
        step = 1e-6 * random.normal(size=gradient.shape)
        up, down = (
            statement(*(v + sign * step if i == index else v for i, v in enumerate(values)))
            for sign in (1, -1)
        )
        assert (gradient * step).sum() == pytest.approx(((up - down) * upstream).sum() / 2, rel=1e-6)


@pytest.mark.parametrize(
    ("taps", "options"), [(4, {"activation": "silu"}), (3, {"gated": True}), (7, {"gated": True})]
)
def test_the_convolution_of_a_packed_row_is_that_of_its_documents(taps, options, device):
    random = np.random.default_rng(0)
    values = (
        random.normal(size=(*DOCUMENTS.shape, 15 if "gated" in options else 5)),
        random.normal(size=(5, taps)),
    )
    assert_follows(
        partial(gd.causal_convolution, documents=DOCUMENTS, **options),
        lambda inputs, weight: each_document(partial(convolved, weight=weight, **options), DOCUMENTS, inputs),
        values,
        device,
    )


def test_the_delta_rule_of_a_packed_row_is_the_recurrence_of_its_documents(device):
    statement = partial(each_document, recurred, DOCUMENTS)
    assert_follows(partial(delta_rule, documents=DOCUMENTS), statement, delta_inputs(DOCUMENTS.shape), device)


def test_a_bound_may_fall_anywhere_in_a_chunk():
    documents = runs(*([first, 66 - first] for first in range(1, 66, 1)))
    values = delta_inputs(documents.shape)
    found = delta_rule(*(gd.tensor(v, dtype="float64", device="cpu") for v in values), documents).numpy()
    np.testing.assert_allclose(found, each_document(recurred, documents, *values), atol=1e-12)


def test_repeated_keys_huge_inputs_and_total_forgetting_stay_right_in_float16(device):
    """Equal keys with a full beta are the worst case for a chunk's inverse. The squares are far beyond float16."""
    heads = DeltaHeads(1, 1, 32, 16)
    qkv, beta_logit, log_decay = delta_inputs((1, 70), heads)
    qkv[:, :40, 32:64] = qkv[:, :1, 32:64]
    qkv = (qkv * np.repeat([1e4, 1e3], [64, 16])).astype(np.float16).astype(float)
    beta_logit[:, :40], log_decay[:, 50], log_decay[:, 60] = 50, -np.inf, -1e9
    inputs = (
        parameter(qkv, device, "float16"),
        *(parameter(v, device, "float32") for v in (beta_logit, log_decay)),
    )
    found, *gradients = differentiate(
        partial(gd.gated_delta_rule, key_size=32), *inputs, upstream=np.ones((1, 70, 16))
    )
    expected = recurred(qkv[0], beta_logit[0], log_decay[0], heads)
    assert np.linalg.norm(found[0] - expected) < 3e-3 * np.linalg.norm(expected)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert not gradients[2][0, [50, 60]].any()


def test_backward_in_spans_has_the_same_bits(monkeypatch):
    _, case, *_ = Samples(FLOAT16).delta(runs([140], [70, 66, -4]), DeltaHeads(1, 1, 6, 5))
    whole = case.run(select("cuda"))
    monkeypatch.setattr(recurrent, "SPAN", 2)
    assert case.mismatch(case.run(select("cuda")), whole, exact=True) is None


def in_parts(call, state_shape, width, values, device):
    """A prompt, single tokens, a step of padding and a second prompt, from a state that holds NaN."""
    backend = select(device)
    state, results = backend.upload(np.full((1, *state_shape), np.nan)), []
    for start, stop, padding in [(0, 1, 0), (1, 35, 3), (35, 36, 0), (36, 36, 1), (36, 37, 0), (37, 40, 0)]:
        count = stop - start
        parts = [
            backend.upload(np.pad(v[:, start:stop], [(0, 0), (0, padding), (0, 0)], constant_values=-1))
            for v in values
        ]
        positions = np.r_[start:stop, [0] * padding], np.r_[[0] * count, count + 1 : count + padding + 1]
        out = backend.empty((1, count + padding, width), state.dtype)
        call(*parts, *(backend.upload(z[None].astype(INT32)) for z in positions), out, state)
        assert not out.read()[0, count:].any()
        results.append(out.read()[0, :count])
    return np.concatenate(results)


def test_the_delta_rule_goes_on_from_its_state(device):
    values = delta_inputs((1, 40))
    found = in_parts(
        lambda *given: ops.delta_rule(*given[:-1], HEADS, given[-1]), (4, 5, 6), 20, values, device
    )
    np.testing.assert_allclose(found, recurred(*(v[0] for v in values)), atol=1e-12)


def test_the_convolution_goes_on_from_its_state(device):
    random = np.random.default_rng(0)
    inputs, weight = random.normal(size=(1, 40, 6)), random.normal(size=(2, 7))

    def call(part, positions, starts, out, state):
        ops.convolution(part, part.backend.upload(weight), positions, starts, out, True, state)

    found = in_parts(call, (6, 2), 2, [inputs], device)
    np.testing.assert_allclose(found, convolved(inputs[0], weight, "silu", gated=True), atol=1e-12)


class Mixer(gd.Layer):
    """It declares no `State`, and a cache must serve it even so."""

    cacheable = True

    def __init__(self, config):
        self.inner = gd.Linear(config.width, 2 * 4 + config.width + 4)
        self.taps, self.gain = gd.Weight((2 * 4 + config.width, 4)), gd.Weight(config.width // 2, 1.0)

    def forward(self, stream, tokens):
        inner = self.inner(stream.value)
        qkv = gd.causal_convolution(inner[..., 4:], self.taps, tokens, activation="silu")
        decay = -0.1 * gd.softplus(inner[..., 2:4])
        mixed = gd.gated_delta_rule(qkv, inner[..., :2], decay, tokens, key_heads=1, key_size=4)
        bounds = gd.document_bounds(mixed, tokens)
        return gd.gated_rms_norm(mixed, stream.value, self.gain) + bounds.continues * gd.log(
            1 + bounds.position
        )


def mixer_model(device):
    config = gd.DecoderConfig.preset("bridge")
    return gd.Decoder(
        config, code=lambda config: gd.Transformer(config, Mixer), device=device, dtype="float32"
    )


def test_cached_decoding_equals_the_whole_forward(device):
    model, ids = mixer_model(device), np.array([[1, 2, 3, 4, 5, 6], [6, 2, 2, 1, 0, 3]])
    whole, cache = model.logits(ids).numpy(), model.cache(rows=2)
    for start, stop in pairwise([0, 2, 3, 4, 6]):
        np.testing.assert_allclose(
            model.decode(ids[:, start:stop], cache).numpy(), whole[:, stop - 1], atol=1e-5
        )


def test_recomputation_changes_no_bit(device):
    found = set()
    for level in ("none", "cheap", "block"):
        model = mixer_model(device)
        with gd.Tape(recompute=level) as tape:
            loss = model.forward(
                gd.Batch([[1, 2, 3, 4, 5]], [[2, 3, 4, 5, 6]], [[0, 0, 1, 1, 1]]), mode="train"
            ).loss
        tape.backward(loss)
        assert model.parameters()["blocks.0.taps"].grad.numpy().any()
        found.add(b"".join(p.grad.numpy().tobytes() for p in model.parameters().values()))
    assert len(found) == 1


def test_the_bounds_of_documents(device):
    bounds = gd.document_bounds(x(1, 7, 2, device=device), [[4, 4, 4, -1, 4, 2, 2]])
    assert bounds.position.numpy()[0, :, 0].tolist() == [0, 1, 2, 0, 0, 0, 1]
    assert bounds.continues.numpy()[0, :, 0].tolist() == [0, 1, 1, 0, 0, 0, 1]
    assert bounds.present.numpy()[0, :, 0].tolist() == [1, 1, 1, 0, 1, 1, 1]


def test_the_gated_norm_is_its_parts(device):
    random = np.random.default_rng(0)
    values, gate, gain = (gd.tensor(random.normal(size=s), device=device) for s in [(3, 12), (3, 12), 4])
    parts = gd.rms_norm(values.reshape(3, 3, 4), gain, eps=0.1).reshape(3, 12) * gd.silu(gate)
    np.testing.assert_allclose(
        gd.gated_rms_norm(values, gate, gain, eps=0.1).numpy(), parts.numpy(), atol=1e-6
    )


def test_softplus_neither_overflows_nor_loses_its_tail(device):
    found = gd.softplus(gd.tensor([-50, 0, 1000.0], dtype="float32", device=device)).numpy()
    np.testing.assert_allclose(found, [np.exp(-50), np.log(2), 1000], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gd.causal_convolution(x(1, 2, 3), x(3, 9)), "1 to 8 taps"),
        (lambda: gd.causal_convolution(x(1, 2, 3), x(3, 4), gated=True), r"\[rows, length, 9\]"),
        (lambda: gd.causal_convolution(x(1, 2, 3), x(3, 4), activation="relu"), "'silu' or None"),
        (lambda: gd.causal_convolution(x(1, 2, 3), x(3, 4), [[0]]), "documents of shape"),
        (lambda: gd.gated_delta_rule(x(1, 2, 12), x(1, 2, 2), x(1, 2, 1)), r"both be \[1, 2, heads\]"),
        (
            lambda: gd.gated_delta_rule(x(1, 2, 12), x(1, 2, 3), x(1, 2, 3), key_heads=2),
            "multiple of key_heads",
        ),
        (lambda: gd.gated_delta_rule(x(1, 2, 14), x(1, 2, 2), x(1, 2, 2)), "a width of 14"),
        (lambda: gd.gated_delta_rule(x(1, 2, 387), x(1, 2, 1), x(1, 2, 1)), "at most 128"),
        (lambda: gd.gated_rms_norm(x(2, 6), x(2, 6), x(4)), r"heads \* 4"),
        (lambda: gd.gated_rms_norm(x(257), x(257), x(257)), "1 to 256"),
        (lambda: gd.document_bounds(x(3)), r"\[rows, length"),
    ],
)
def test_bad_input_is_refused_by_name(call, words):
    with pytest.raises(gd.InputError, match=words):
        call()

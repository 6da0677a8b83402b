"""Layers that remember earlier tokens: their own states, windows, and keys that two of them share."""

import numpy as np
import pytest

import gpudrop as gd

CONFIG = gd.DecoderConfig(vocab_size=11, width=8, layers=2, heads=2, kv_heads=1, ffn_width=8, context=40)
IDS = np.random.default_rng(0).integers(11, size=(2, 24))


class Averaging(gd.Layer):
    """A running mean, token by token."""

    cacheable = True

    def __init__(self, config):
        self.norm, self.mix = gd.RMSNorm(config.width), gd.Linear(config.width, config.width)
        self.memory = gd.State(config.width)

    def forward(self, x, tokens):
        values, mean, means = self.mix(self.norm(x)), self.memory.read(tokens), []
        for at in range(tokens.shape[1]):
            mean = 0.8 * mean + values[:, at]
            means.append(mean[:, None])
        self.memory.write(mean, tokens)
        return x + gd.concatenate(means, axis=1)


class Sharing(gd.Layer):
    """Its second attention has the keys and values of its first."""

    cacheable = True
    window = second_window = 5

    def __init__(self, config):
        self.norm, self.keys = gd.RMSNorm(config.width), gd.State()
        self.qkv, self.query = gd.Linear(8, 16, scale=9), gd.Linear(8, 8, scale=9)

    def forward(self, x, tokens):
        qkv = self.qkv(self.norm(x))
        x = x + gd.attention(qkv, tokens, heads=2, kv_heads=1, window=self.window, state=self.keys)
        qkv = gd.concatenate([self.query(self.norm(x)), qkv[..., 8:]], axis=-1)
        return x + gd.attention(qkv, tokens, heads=2, kv_heads=1, window=self.second_window, shares=self.keys)


def model_of(block, device="cpu", **options):
    def build(config):
        return gd.Transformer(config, block)

    return gd.Decoder(CONFIG, code=build, dtype="float64", device=device, **options)


def assert_decodes_as_the_whole(model, cache):
    whole = model.logits(IDS).numpy()
    for end in (7, 8, 9, 10, 21, 23, 24):
        found = model.decode(IDS[:, cache.length : end], cache).numpy()
        np.testing.assert_allclose(found, whole[:, end - 1], atol=1e-12)


@pytest.mark.parametrize(("block", "size"), [(Averaging, 8), (Sharing, 5 * 8)])
def test_cached_decoding_is_the_full_forward_also_over_what_an_earlier_text_left(block, size, device):
    model = model_of(block, device)
    cache = model.cache(rows=2)
    assert cache.nbytes == 2 * CONFIG.layers * size * 8
    model.decode(IDS[::-1, :7], cache)
    cache.clear()
    assert_decodes_as_the_whole(model, cache)


def test_states_on_the_host_change_no_bit():
    def logits(offload):
        model = model_of(Averaging, "cuda", offload=offload)
        cache = model.cache()
        return [model.decode([ids], cache).numpy().tobytes() for ids in ([1, 2], [3], [4], [5])]

    assert logits("kv_cache") == logits("none")


def test_a_layer_that_is_called_twice_has_two_states():
    def looped(config):
        block = Averaging(config)
        return gd.Transformer(config, lambda _: block)

    model = gd.Decoder(CONFIG, code=looped, dtype="float64", device="cpu")
    assert_decodes_as_the_whole(model, model.cache(rows=2))


@pytest.mark.parametrize(
    ("block", "fed", "kept"), [(gd.Block, 9, 3), (Sharing, 5, 3), (Sharing, 6, 0), (Averaging, 4, 0)]
)
def test_a_cache_goes_back_only_as_far_as_its_states_can(block, fed, kept):
    model, other = model_of(block), np.array([1, 2, 3, 7, 7, 7])
    cache = model.cache()
    model.decode([np.arange(1, fed + 1)], cache)
    cache.keep_beginning_of(0, other)
    assert cache.length == kept
    found = model.decode([other[kept:]], cache).numpy()
    np.testing.assert_allclose(found, model.logits([other]).numpy()[:, -1], atol=1e-12)


def test_a_call_that_ends_halfway_spoils_the_cache_until_it_is_cleared(monkeypatch):
    model = model_of(Averaging)
    cache = model.cache(rows=2)
    monkeypatch.setattr(gd.Head, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.decode(IDS, cache)
    monkeypatch.undo()
    with pytest.raises(gd.StateError, match="ended halfway"):
        model.decode(IDS, cache)
    cache.clear()
    assert_decodes_as_the_whole(model, cache)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda self, x, tokens: self.memory.read(tokens), "first read and then written"),
        (lambda self, x, tokens: self.memory.write(x[:, -1], tokens), "first read and then written"),
        (lambda self, x, tokens: self.memory.write(x, tokens), r"written as \(1, 8\), not \(1, 1, 8\)"),
        (lambda self, x, tokens: gd.State(8).read(tokens), "declare it in"),
        (lambda self, x, tokens: gd.State().read(tokens), "needs a shape"),
        (
            lambda self, x, tokens: gd.attention(x, tokens, heads=2, kv_heads=1, shares=self.memory),
            "earlier call",
        ),
    ],
)
def test_a_state_that_is_misused_is_refused(use, cause):
    class Misusing(Averaging):
        cacheable = True

        def forward(self, x, tokens):
            use(self, x.value, tokens)
            return x

    with pytest.raises(gd.InputError, match=cause):
        model_of(Misusing).cache()


def test_keys_are_shared_only_within_one_window():
    with pytest.raises(gd.InputError, match="same keys, values and window"):
        model_of(type("Wider", (Sharing,), {"second_window": 9})).cache()


def test_a_state_in_a_layer_that_is_not_cacheable_is_warned_of_and_still_right(caplog):
    model = model_of(type("Silent", (Averaging,), {"cacheable": False}))
    assert_decodes_as_the_whole(model, model.cache(rows=2))
    assert "Silent does not say `cacheable = True`" in caplog.text

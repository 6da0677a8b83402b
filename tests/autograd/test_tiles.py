"""Tiles are shrunk here, so that short rows are long ones."""

from dataclasses import replace

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.autograd import tiles
from gpudrop.backend.watch import watching
from tests.support import bits, state

PLAIN = gd.DecoderConfig(
    vocab_size=50, width=64, layers=2, heads=2, kv_heads=1, head_size=32, ffn_width=48, context=40
)
BIASED = replace(PLAIN, norm="layer", qkv_bias=True, output_bias=True, ffn_bias=True, learned_positions=40)
NORMED = replace(PLAIN, qk_norm=True, post_norms=True, ffn_bias=True, window=9)
LORA = gd.LoRA(4, dropout=0.3)


@pytest.fixture
def longest(monkeypatch):
    """Sets the most tokens in a tile. At first, a row of 37 is tiles of 13, 13 and 11."""
    monkeypatch.setattr(tiles, "LONGEST", 16)
    return lambda tokens: monkeypatch.setattr(tiles, "LONGEST", tokens)


class Gated(gd.Block):
    """It gets its tiles from the feed-forward."""

    def forward(self, x, tokens):
        x = x.add(2 * self.attention(self.attention_norm(x), tokens), self.attention_dropout)
        return x.add(self.feed_forward(self.ffn_norm(x)), self.ffn_dropout, bias=self.ffn_end.bias)


class Shifted(gd.FeedForward):
    def forward(self, x):
        return super().forward(gd.concatenate([x[:, :1], x[:, :-1]], axis=1))


class Halved(gd.Attention):
    def forward(self, x, tokens):
        return super().forward(x, tokens) / 2


class Shifting(gd.Block):
    """Its feed-forward mixes tokens, so the block must not cut what it gives that."""

    def __init__(self, config):
        super().__init__(config)
        self.feed_forward = Shifted(config).named("")


class Remembered(Shifted):
    """As one that decodes with a cache would be declared."""

    cacheable = True

    def __init__(self, config):
        super().__init__(config)
        self.last = gd.State(config.width)


class Remembering(gd.Block):
    def __init__(self, config):
        super().__init__(config)
        self.feed_forward = Remembered(config).named("")


class OwnMixer(gd.Block):
    def __init__(self, config):
        super().__init__(config)
        self.attention = Halved(config).named("")


class Tiling(gd.Block):
    """Its function has dropout, RoPE, a tracked tensor from outside, a constant result and one that is not used."""

    def __init__(self, config):
        super().__init__(config)
        self.gain, self.site = gd.Weight(config.width, 0.5), gd.DropoutSite(config.width)

    def forward(self, x, tokens):
        gain = gd.tanh(self.gain)

        def part(y, tile, factor):
            turned = gd.rope(self.site(y * gain, tile), tile, head_size=32)
            return turned * factor, y, y.detach(), y * y

        turned, same, constant, _ = gd.tiled(part, super().forward(x, tokens).value, tokens, 0.25)
        assert not constant.requires_grad
        return turned + same


MODELS = {
    "plain": (PLAIN, gd.Block, {}),
    "biased": (BIASED, gd.Block, {}),
    "normed": (NORMED, gd.Block, {}),
    "frozen below": (PLAIN, gd.Block, {"freeze": ["embedding", "blocks.0", "blocks.1.query"]}),
    "lora": (PLAIN, gd.Block, {"lora": LORA}),
    **{block.__name__: (BIASED, block, {}) for block in (Gated, Shifting, Remembering, OwnMixer, Tiling)},
}


def model_of(name, device="cpu", dtype="float64", **more):
    config, block, options = MODELS[name]
    model = gd.Decoder(
        config, code=lambda sizes: gd.Transformer(sizes, block), device=device, dtype=dtype, **options, **more
    )
    random = np.random.default_rng(0)
    for parameter in model.parameters().values():  # so that no bias or adapter is zero
        parameter.assign(parameter.numpy() + random.normal(size=parameter.shape) / 20)
    return model


def batch_of(seed=0, rows=2):
    """Documents end within tiles, and most tokens have no target."""
    random = np.random.default_rng(seed)
    ids = random.integers(50, size=(rows, 38))
    targets = np.where(random.random((rows, 37)) < 0.4, ids[:, 1:], -100)
    return gd.Batch(ids[:, :-1], targets, documents=np.tile(np.arange(37) // 21, (rows, 1)))


def loss_and_gradients(model, recompute="none", form="fused"):
    dropout = gd.Dropout(0.2, seed=1, form=form, attention=0.1)
    with gd.Tape(recompute=recompute) as tape:
        loss = model.forward(batch_of(), mode="train", dropout=dropout).loss
    tape.backward(loss)
    gradients = {name: parameter.grad.numpy() for name, parameter in model.parameters().items()}
    return {"loss": loss.numpy(), "cursor": np.array(dropout.cursor), **gradients}


def all_bits(results):
    return [bits(values) for values in results.values()]


def assert_close(found, expected, tolerance):
    for name, values in expected.items():
        np.testing.assert_allclose(
            found[name], values, 0, tolerance * max(np.abs(values).max(), 1e-3), err_msg=name
        )


def test_tiles_cover_each_row_and_follow_from_its_length():
    assert not tiles.is_long((64, 4096, 8))
    assert tiles.spans(2, 4097) == [(0, 2176), (2176, 1921), (4097, 2176), (6273, 1921)]
    for length in np.random.default_rng(0).integers(4097, 2**20, 200).tolist():
        firsts, lengths = np.transpose(tiles.spans(1, length))
        assert [*firsts, length] == [0, *np.cumsum(lengths)]
        assert (len(lengths), lengths.max() <= 4096) == (-(-length // 4096), True)


@pytest.mark.parametrize("name", MODELS)
def test_a_tiled_row_has_the_loss_masks_and_gradients_of_a_whole_one(name, longest):
    found = loss_and_gradients(model_of(name))
    for recompute, form in [("cheap", "fused"), (1, "explicit"), ("block", "fused")]:
        assert all_bits(loss_and_gradients(model_of(name), recompute, form)) == all_bits(found)
    longest(37)
    whole = loss_and_gradients(model_of(name))
    assert_close(found, whole, 1e-11)
    assert all_bits(found) != all_bits(whole)


def test_adapters_masks_do_not_depend_on_the_tile_on_tensor_cores(device, longest):
    found = loss_and_gradients(model_of("lora", device, "float16"), "block")
    longest(37)
    assert_close(found, loss_and_gradients(model_of("lora", device, "float16")), 0.01)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("lora", "cpu"),
        *[pytest.param(name, "cuda", marks=pytest.mark.slow) for name in ("lora", "biased", "Gated")],
    ],
    indirect=["device"],
)
def test_graphs_recomputation_and_offload_keep_the_bits(name, device, longest):
    def run(recompute, offload, capture):
        model = model_of(name, device, "bfloat16", offload=offload)
        options = {"dropout": gd.Dropout(0.2, seed=1), "recompute": recompute, "capture": capture}
        trainer = gd.Trainer(model, gd.AdamW(model.parameters()), **options)
        losses = [bits(trainer.step(batch_of(rows=1)).loss) for _ in range(2)]
        return losses, trainer.evaluate([batch_of(1, rows=1)]), state(trainer)

    assert run("none", "none", False) == run("block", "all", True)


def test_decoding_a_long_prompt_gives_the_logits_of_whole_rows(longest):
    model, ids = model_of("normed"), batch_of().inputs
    found = model.decode(ids, model.cache(rows=2)).numpy()
    longest(37)
    np.testing.assert_allclose(found, model.logits(ids).numpy()[:, -1], atol=1e-12)


@pytest.mark.parametrize("name", ["plain", "biased", "Gated"])
def test_tiles_add_no_product_to_a_recomputed_block(name, longest):
    rows = {48: 0, 96: 0, 128: 0}  # of the forward products, by the odd side of down, gate_up and qkv

    def count(op, arguments, place):
        if op.name == "matmul" and arguments["transpose_b"]:
            for width in rows.keys() & arguments["b"].shape:
                rows[width] += arguments["a"].shape[0]

    with watching(count):
        loss_and_gradients(model_of(name), "block")
    once = PLAIN.layers * batch_of().inputs.size
    assert rows == {48: once, 96: 2 * once, 128: 2 * once}


def test_what_cannot_be_tiled_is_refused(longest):
    x = gd.tensor(np.ones((2, 37, 96)), device="cpu")
    with pytest.raises(gd.InputError, match=r"rows of shape \(2, 36, 96\) are not those of"):
        gd.tiled(gd.add, x, x[:, 1:])
    with pytest.raises(gd.InputError, match=r"returned shape \(1, 96\)"):
        gd.tiled(lambda x: x.sum(axis=1), x)
    with pytest.raises(gd.InputError, match="a tiled function must return a tensor"):
        gd.tiled(lambda x: None, x)
    tokens = model_of("plain").network.upload(batch_of())
    for across in (
        lambda x, tile: gd.attention(x, heads=1),
        lambda x, tile: gd.rope(x, head_size=32),
        lambda x, tile: gd.embedding(x[0, :1, :50].T, tile),
    ):
        with pytest.raises(gd.InputError, match="needs whole rows"):
            gd.tiled(across, x, tokens)


def test_a_site_that_is_used_in_tiles_has_no_second_mask(longest):
    class Twice(gd.Block):
        def forward(self, x, tokens):
            return self.ffn_dropout(super().forward(x, tokens).value, tokens)

    model = gd.Decoder(PLAIN, code=lambda config: gd.Transformer(config, Twice), device="cpu")
    with pytest.raises(gd.InputError, match="one mask in a forward"):
        loss_and_gradients(model)

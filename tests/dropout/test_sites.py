"""Dropout of attention's probabilities and of the embedding's output."""

import dataclasses
import itertools
import math

import msgspec
import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend import dtypes, ops
from gpudrop.backend.ops import Heads, Scoring
from gpudrop.backend.select import select
from gpudrop.base.rng import cursor_at
from gpudrop.dropout.policy import Policy
from gpudrop.dropout.ticket import issue
from gpudrop.model.network import Network
from gpudrop.model.weight import first_values
from tests.strictness import card
from tests.support import (
    GROUPED,
    TENSOR_CORE,
    backward,
    bits,
    everywhere,
    gradients,
    random_batch,
    reference_key,
    reference_word,
    shaken,
)

WITH_POSITIONS = dataclasses.replace(GROUPED, learned_positions=32)


def attention_ticket(shape, p=0.3, start=2**32 - 500):
    return issue(Policy(0.0, 7), "attention", p, 1, start, shape)


def test_the_mask_of_attention_is_the_manual_s():
    ticket, key = attention_ticket((2, 3, 21, 21)), reference_key(7, 4)
    assert ticket.end - ticket.start == 2 * 3 * 16 * 16
    for (row, head, query, other), kept in np.ndenumerate(ticket.mask()):
        pairs = [at // 16 * 8 + at % 8 for at in (query, other)]
        word = reference_word(key, ticket.start + ((row * 3 + head) * 16 + pairs[0]) * 16 + pairs[1])
        quarter = 2 * (query // 8 % 2) + other // 8 % 2
        assert kept == (word >> 16 * quarter & 0xFFFF >= math.floor(0.3 * 2**16))


def masks_in_the_kernels(backend, ticket, size, dtype, scoring):
    """Each pass's mask, read off its results: with equal scores, rows of an identity matrix pick out cells."""
    (rows, heads, length, _), element = ticket.shape, dtypes.parse(dtype)
    draw = backend.upload(cursor_at(ticket.start - 5, ticket.p)), ops.Mask(ticket.key, 5)
    how = Heads(heads, heads, size), scoring._replace(scale=1.0), *draw
    bounds = [backend.upload(np.full((rows, length), at, np.int32)) for at in (0, length)]

    def run(q, k, v, dout):
        def wide(x):
            return np.broadcast_to(x[:, None], (rows, length, heads, size)).reshape(rows, length, -1)

        qkv = backend.upload(np.concatenate([wide(x) for x in (q, k, v)], -1).astype(element))
        upstream = backend.upload(wide(dout).astype(element))
        out, lse, dqkv = upstream.like(), qkv.like((rows, heads, length), dtypes.wide(element)), qkv.like()
        ops.attention(qkv, *bounds, out, lse, *how)
        mixed = out.read()
        out.clear()  # so that `delta` is 0, and a dropped cell has no gradient at all
        ops.attention_backward(upstream, qkv, out, lse, *bounds, dqkv, *how)
        both = np.concatenate([mixed, dqkv.read()], -1).reshape(rows, length, 4, heads, size)
        return both.transpose(2, 0, 3, 1, 4) != 0

    found, zeros, ones = [], np.zeros((length, size)), np.ones((length, size))
    for first in range(0, length, size):
        picked = np.eye(length, size, -first)
        out, _, _, dv = run(zeros, zeros, picked, picked)
        found.append([out, run(zeros, picked, ones, ones)[1], run(picked, zeros, ones, ones)[2], dv])
    out, dq, dk, dv = np.concatenate(found, -1)[..., :length]
    return out, dq, dk.mT, dv.mT


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (46, "float32"),
        (32, "float16"),
        (64, "float16"),
        pytest.param(96, "float16", marks=pytest.mark.thorough),
        pytest.param(128, "float16", marks=pytest.mark.slow),
        pytest.param(256, "float16", marks=pytest.mark.thorough),
    ],
)
def test_every_pass_of_every_kernel_has_the_ticket_s_mask(size, dtype):
    ticket = attention_ticket((2, 2, 75, 75))
    for mask in masks_in_the_kernels(select("cuda"), ticket, size, dtype, Scoring(causal=False)):
        assert np.array_equal(mask, ticket.mask())


@pytest.mark.thorough
@pytest.mark.emulated
@pytest.mark.parametrize("size", [64, 256])
def test_so_has_a_card_with_other_tiles(size):
    ticket = attention_ticket((1, 2, 75, 75))
    with card("sm_75") as backend:
        for mask in masks_in_the_kernels(backend, ticket, size, "float16", Scoring(causal=False)):
            assert np.array_equal(mask, ticket.mask())


@pytest.mark.parametrize("tiles", [(128, 512), (13, 21), (8, 40)])
def test_so_has_numpy_with_any_tiles(tiles, monkeypatch):
    for name, side in zip(("_QUERY_TILE", "_KEY_TILE"), tiles, strict=True):
        monkeypatch.setattr(f"gpudrop.backend.cpu.attention.{name}", side)
    ticket, back = attention_ticket((2, 2, 150, 150)), np.subtract.outer(np.arange(150), np.arange(150))
    for mask in masks_in_the_kernels(select("cpu"), ticket, 150, "float32", Scoring(window=70)):
        assert np.array_equal(mask, ticket.mask() & (back >= 0) & (back < 70))


def test_a_cell_whose_bits_equal_the_threshold_is_kept(device):
    word = reference_word(reference_key(7, 4), 9)
    for quarter, above in itertools.product(range(4), (0, 1)):
        ticket = attention_ticket((1, 1, 9, 9), ((word >> 16 * quarter & 0xFFFF) + above) / 2**16, start=9)
        cell = 0, 0, quarter // 2 * 8, quarter % 2 * 8
        masks = masks_in_the_kernels(select(device), ticket, 32, "float16", Scoring(causal=False))
        assert [mask[cell] for mask in (ticket.mask(), *masks)] == [not above] * 5


def test_the_sites_draw_in_the_order_of_the_forward():
    dropout = everywhere(cursor=10)
    tickets = backward(gd.Decoder(GROUPED, device="cpu"), random_batch(0), dropout).tickets
    block = [
        ("attention_probabilities", 0.2, (2, 6, 7, 7)),
        *((s, 0.1, (2, 7, 12)) for s in ("attention", "feed_forward")),
    ]
    assert [(t.layer, t.site, t.p, t.shape) for t in tickets] == [
        (None, "embedding", 0.3, (2, 7, 12)),
        *((layer, *site) for layer in (0, 1) for site in block),
    ]
    assert [t.start for t in tickets] + [dropout.cursor] == [10] + [t.end for t in tickets]
    assert dropout.cursor == 10 + 5 * 2 * 7 * 12 + 2 * 2 * 6 * 8 * 8
    assert [t.mapping for t in tickets[:2]] == ["course-dropout-counter-v1", "attention-quarter-word-v1"]
    assert [gd.Ticket.from_json(t.to_json()) for t in tickets] == list(tickets)


def test_every_site_has_its_rate_and_no_mask_follows_another():
    """Each figure is a sum of independent terms, and stays within 4.5 of its standard deviations."""
    config = dataclasses.replace(GROUPED, width=64, heads=4, context=64)
    tickets = backward(gd.Decoder(config, device="cpu"), random_batch(0, 16, 64), everywhere()).tickets
    masks = [(t.mask() - (1 - t.p)) / math.sqrt(t.p * (1 - t.p)) for t in tickets]
    terms = [*masks, *(mask[row] for mask in masks for row in range(16))]
    for a, b in itertools.combinations(map(np.ravel, masks), 2):
        terms.append(a[: b.size] * b[: a.size])
    for mask in masks:
        for axis, lag in itertools.product(range(mask.ndim), (1, 2, 3, 8)):
            along = mask.swapaxes(0, axis)
            terms += [along[lag:] * along[:-lag]] if lag < len(along) else []
        if mask.ndim == 4:  # the cells that share a word
            quarters = mask.reshape(-1, 4, 2, 8, 4, 2, 8).transpose(2, 5, 0, 1, 3, 4, 6).reshape(4, -1)
            terms += [*quarters, *(a * b for a, b in itertools.combinations(quarters, 2))]
    deviations = np.array([term.sum() / math.sqrt(term.size) for term in terms])
    assert np.abs(deviations).max() < 4.5
    assert 0.8 < deviations.std() < 1.2


def test_an_attention_ticket_replays_its_site(device):
    ticket = attention_ticket((1, 2, 9, 9))
    x = gd.tensor(np.ones(ticket.shape), dtype="float64", device=device, requires_grad=True)
    with gd.Tape() as tape:
        total = (y := ticket.apply(x)).sum()
    tape.backward(total)
    assert bits(y) == bits(x.grad) == bits(ticket.mask() * ticket.scale)


@pytest.mark.parametrize(("config", "dtype"), [(WITH_POSITIONS, "float32"), (TENSOR_CORE, "float16")])
def test_the_explicit_form_and_a_replay_have_the_bits_of_the_fused_one(config, dtype, device):
    def results(forward):
        gd.SGD(model.parameters()).zero_grad()
        with gd.Tape() as tape:
            out = forward()
        tape.backward(out.loss)
        return out.tickets, bits(out.loss), bits(out.logits), bits(gradients(model))

    model, batch = gd.Decoder(config, device=device, dtype=dtype), random_batch(0)
    fused = results(lambda: model.forward(batch, mode="train", dropout=everywhere()))
    assert results(lambda: model.forward(batch, mode="train", dropout=everywhere(form="explicit"))) == fused
    assert results(lambda: model.replay(batch, fused[0])) == fused
    with pytest.raises(gd.ReplayError):
        model.replay(batch, fused[0][1:])


def test_rows_that_an_adapter_adds_get_their_gradient_through_the_mask(device):
    def gradient(form):
        adapter = gd.LoRA(2).adapter()
        model = gd.Decoder(GROUPED, device="cpu").network.architecture
        model = dataclasses.replace(model, adapter=msgspec.structs.replace(adapter, new_rows=(20, 37)))
        decoder = gd.Decoder.around(Network.on(model, device, "float32"), first_values(model.weights, 0))
        backward(shaken(decoder), random_batch(0), everywhere(form=form))
        return decoder.parameters()["embedding.new_rows"].grad.numpy()

    assert gradient("fused").any()
    assert bits(gradient("fused")) == bits(gradient("explicit"))


def test_limits_count_words_and_the_masks_that_would_be_stored():
    model, elements = gd.Decoder(GROUPED, device="cpu"), 5 * 2 * 7 * 12
    limits = {"max_entries": elements + 2 * 2 * 6 * 64, "max_bytes": 4 * elements}
    backward(model, random_batch(0), everywhere(form="explicit", **limits))
    for name, limit in limits.items():
        dropout = everywhere(form="explicit", **{name: limit - 1})
        with pytest.raises(gd.InputError, match=name):
            backward(model, random_batch(0), dropout)
        assert dropout.cursor == 0


@pytest.mark.parametrize(("kind", "weight"), [("attention", "blocks.1.value"), ("embedding", "embedding")])
def test_a_value_that_is_not_finite_fails_the_forward_and_moves_no_cursor(kind, weight, device):
    model, dropout = gd.Decoder(GROUPED, device=device, dtype="float32"), gd.Dropout(0, seed=1, **{kind: 0.5})
    spoiled = model.parameters()[weight]
    spoiled.assign(np.full(spoiled.shape, 3e38))
    with pytest.raises(gd.NonFiniteError):
        model.forward(random_batch(0), mode="train", dropout=dropout)
    assert dropout.cursor == 0


def test_attention_dropout_takes_no_byte_more(device):
    def scratch(dropout):
        model = gd.Decoder(TENSOR_CORE, device=device, dtype="float16")
        trainer = gd.Trainer(model, gd.SGD(model.parameters()), dropout=dropout, every=2)
        trainer.step(random_batch(0, 2, 32))
        (program,) = trainer.passes.programs._programs.values()
        return program.need.nbytes, program.need.live

    assert scratch(gd.Dropout(0, seed=0, attention=0.1)) == scratch(None)


class Plain(gd.Layer):
    def __init__(self, config):
        self.embedding = gd.Embedding(config.vocab_size, config.width)
        self.site = gd.DropoutSite(1, kind="attention")
        self.qkv = gd.Linear(config.width, 3 * config.width)
        self.head = gd.Head(config.vocab_size, config.width)

    def forward(self, tokens):
        return gd.attention(self.qkv(self.embedding(tokens)), tokens, heads=1, dropout=self.site)


def test_a_model_of_one_s_own_drops_where_it_has_a_site_and_refuses_where_it_has_none():
    model = gd.Decoder(GROUPED, code=Plain, device="cpu")
    out = backward(model, random_batch(0), gd.Dropout(0, seed=0, attention=0.5))
    assert [(t.site, t.kind, t.shape) for t in out.tickets] == [("site", "attention", (2, 1, 7, 7))]
    assert float(out.loss) != float(model.forward(random_batch(0), mode="eval").loss)
    with pytest.raises(gd.InputError, match="no site for --embedding-dropout"):
        backward(model, random_batch(0), everywhere())


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (0.1, "must be a gpudrop.DropoutSite"),
        (gd.DropoutSite(2, kind="attention"), r"takes \(2, 2, 7, 7\)"),
        (gd.DropoutSite(1, p=0.5), "its kind is 'residual'"),
    ],
)
def test_attention_refuses_what_is_not_a_site_for_it(site, message):
    def build(config):
        model = Plain(config)
        model.spare, model.site = model.site, site
        return model

    with pytest.raises(gd.InputError, match=message):
        backward(
            gd.Decoder(GROUPED, code=build, device="cpu"),
            random_batch(0),
            gd.Dropout(0, seed=0, attention=0.5),
        )

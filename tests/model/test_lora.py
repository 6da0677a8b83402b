"""Adapters and 4-bit weights in a decoder. `tests/peers/test_peft.py` holds them to PEFT and bitsandbytes."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.backend.ops import Halves
from gpudrop.backend.watch import watching
from gpudrop.model.nf4 import LEVELS, Nf4
from tests import emulator
from tests.formats.families import BATCH, write_family
from tests.support import EXAMPLES, GROUPED, backward, bits, random_batch, shaken, state


def adapted(lora, device="cpu", **options):
    return shaken(gd.Decoder(GROUPED, lora=lora, device=device, **{"dtype": "float64"} | options))


def sparse_batch(seed=0):
    batch = random_batch(seed, 2, 16)
    return gd.Batch(batch.inputs, np.where(np.arange(16) % 3, -100, batch.targets))


@pytest.mark.parametrize("targets", [(), "query,value", ["blocks.1.up", "down"]])
def test_an_adapter_is_its_base_with_the_product_added_and_has_that_model_s_gradients(device, targets):
    model, batch = adapted(gd.LoRA(3, alpha=5, targets=targets), device), sparse_batch()
    merged, own = gd.Decoder(GROUPED, device=device, dtype="float64"), model.parameters()
    factors = {
        name: [own[f"{name}.lora_{x}"] for x in "ab"]
        for name in merged.parameters()
        if f"{name}.lora_a" in own
    }
    assert 2 * len(factors) == len(own) == {0: 28, 11: 8, 2: 6}[len(targets)]
    for name, (a, b) in factors.items():
        merged.parameters()[name].assign(merged.parameters()[name].numpy() + 5 / 3 * a.numpy() @ b.numpy())

    assert float(backward(model, batch).loss) == pytest.approx(float(backward(merged, batch).loss), abs=1e-12)
    for name, (a, b) in factors.items():
        whole = 5 / 3 * merged.parameters()[name].grad.numpy()
        np.testing.assert_allclose(a.grad.numpy(), whole @ b.numpy().T, atol=1e-12)
        np.testing.assert_allclose(b.grad.numpy(), a.numpy().T @ whole, atol=1e-12)


def test_new_adapters_change_nothing_and_adapt_a_user_s_own_layers():
    code = EXAMPLES / "own_block.py"
    plain, model = (gd.Decoder(GROUPED, code=code, device="cpu", lora=lora) for lora in (None, gd.LoRA(2)))
    assert bits(plain.logits([[1, 2, 3]]).numpy()) == bits(model.logits([[1, 2, 3]]).numpy())
    assert model.parameters()["blocks.1.up.lora_b"].shape == (2, GROUPED.ffn_width)
    assert (
        0.9 < np.abs(model.parameters()["blocks.0.down.lora_a"].numpy()).max() * GROUPED.ffn_width**0.5 <= 1
    )


class ByHand(gd.Linear):
    def forward(self, x):
        return x @ self.weights[0]


class Doubled(gd.Linear):
    def forward(self, x):
        return 2 * self.product(x)


def with_down(kind):
    def block(config):
        made = gd.Block(config)
        made.feed_forward.down = kind(config.ffn_width, config.width)
        return made

    return lambda config: gd.Transformer(config, block)


@pytest.mark.parametrize("quantize", [None, "nf4", "int8"])
def test_a_linear_that_would_pass_its_adapter_by_is_refused(tmp_path, quantize):
    def load(kind, targets=()):
        lora = gd.LoRA(2, targets=targets)
        return shaken(gd.load(tmp_path, device="cpu", code=with_down(kind), lora=lora, quantize=quantize))

    def save(kind):
        gd.Decoder(GROUPED, device="cpu", code=with_down(kind)).save(tmp_path)

    save(ByHand)
    model, batch = load(ByHand), random_batch(0)
    for use in (partial(model.forward, mode="eval"), gd.Trainer(model, gd.SGD(model.parameters())).step):
        with pytest.raises(gd.InputError, match=r"reads blocks\.0\.down itself.*`product\(x\)`"):
            use(batch)
    for kind, targets in ((ByHand, "up"), (Doubled, "down")):
        save(kind)
        backward(model := load(kind, targets), batch)
        assert all(weight.grad.numpy().any() for weight in model.parameters().values())


@pytest.mark.parametrize("p", [0, 0.5])
def test_an_adapter_s_dropout_has_tickets_of_its_own_and_replays(device, p):
    model, dropout = adapted(gd.LoRA(2, dropout=0.25, targets="key,down"), device), gd.Dropout(p, seed=1)
    out = backward(model, batch := sparse_batch(), dropout)
    sites = [("key.lora", 0.25), ("attention", p), ("down.lora", 0.25), ("feed_forward", p)]
    assert [(ticket.site, ticket.p) for ticket in out.tickets] == [site for site in sites if site[1]] * 2
    assert dropout.cursor == out.tickets[-1].end == sum(ticket.mask().size for ticket in out.tickets)
    assert (
        bits(model.replay(batch, out.tickets).loss)
        == bits(out.loss)
        != bits(model.forward(batch, mode="eval").loss)
    )


@pytest.mark.parametrize("quantize", ["nf4", pytest.param("int8", marks=pytest.mark.slow)])
def test_recomputation_and_graphs_change_no_bit_of_qlora(device, tmp_path, quantize):
    def run(**options):
        lora = gd.LoRA(2, dropout=0.2)
        model = gd.load(
            write_family(tmp_path, "qwen3"), device=device, dtype="float16", lora=lora, quantize=quantize
        )
        trainer = gd.Trainer(model, gd.AdamW(model.parameters(), lr=0.01), **options)
        trainer.epoch([sparse_batch(), random_batch(1, 2, 16)] * 2)
        return state(trainer)

    assert run(capture=False) == run(recompute="cheap") == run(recompute="block")


@pytest.mark.parametrize("targets", [(), "query,value,up"])
def test_dropped_adapters_on_tensor_cores_keep_their_bits_however_they_are_run(targets):
    def run(offload="none", form="fused", **options):
        config, lora = replace(GROUPED, width=24, ffn_width=40), gd.LoRA(3, dropout=0.2, targets=targets)
        model = shaken(gd.Decoder(config, lora=lora, device="cuda", offload=offload))
        dropout = gd.Dropout(0.1, seed=3, form=form)
        trainer = gd.Trainer(
            model, gd.AdamW(model.parameters(), lr=0.01), dropout=dropout, every=2, **options
        )
        trainer.epoch([random_batch(seed, 3, 7) for seed in range(4)])
        return state(trainer)

    eager = run(capture=False)
    assert run(recompute="cheap", form="explicit") == eager
    assert run(recompute="block", offload="all") == eager


def ops_of(model, batch, **options):
    seen = []
    with watching(
        lambda op, arguments, place: seen.append(
            (op.name, {k: getattr(v, "shape", v) for k, v in arguments.items()}, place)
        )
    ):
        gd.Trainer(model, gd.SGD(model.parameters()), **options).step(batch)
    return seen


@pytest.mark.parametrize(("longest", "again"), [(16, 0), (8, 4)], ids=["whole", "tiles"])
def test_a_recomputed_block_keeps_its_adapters_thin_products_unless_its_rows_are_long(
    longest, again, monkeypatch
):
    monkeypatch.setattr("gpudrop.autograd.tiles.LONGEST", longest)
    model, batch = adapted(gd.LoRA(2, dropout=0.1, targets="down")), random_batch(0, 1, 16)
    seen = ops_of(model, batch, recompute="block", dropout=gd.Dropout(0, seed=0), capture=False)
    places = [place for name, _, place in seen if name == "dropped_matmul"]
    assert places
    assert sum("recompute" in place for place in places) == again


def test_the_base_has_no_gradient_and_backward_stops_at_the_lowest_adapter():
    seen = ops_of(adapted(gd.LoRA(2, targets="blocks.1.down")), random_batch(0))
    backward_ops = [(name, arguments, place) for name, arguments, place in seen if "backward" in place]
    assert not [
        name
        for name, _, place in backward_ops
        if "block 0" in place or name.startswith(("attention", "swiglu"))
    ]
    products = [
        arguments["out"] for name, arguments, place in backward_ops if name == "matmul" and "block 1" in place
    ]
    assert {2 in shape for shape in products} == {True}


@pytest.mark.parametrize(("targets", "rows"), [(0, 4), (4, 4), (5, 8), (12, 16), (24, 24), (25, 32)])
def test_only_tokens_with_a_target_go_through_the_head_in_one_of_a_few_counts(targets, rows):
    batch = random_batch(0, 2, 16)
    batch = gd.Batch(
        batch.inputs, np.where(np.arange(32).reshape(2, 16) >= 32 - targets, batch.targets, -100)
    )
    seen = ops_of(model := adapted(gd.LoRA(2)), batch)
    assert [arguments["logits"][0] for name, arguments, _ in seen if name == "cross_entropy"] == [rows]
    losses = [float(model.forward(batch, mode=mode).loss) for mode in ("train", "eval")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-12)


@pytest.mark.emulated
def test_a_qlora_microbatch_is_one_graph_launch(tmp_path):
    model = gd.load(
        write_family(tmp_path, "llama"), device="cuda", lora=gd.LoRA(8, dropout=0.1), quantize="nf4"
    )
    trainer = gd.Trainer(model, gd.AdamW(model.parameters()), every=2)
    with emulator.skipping_kernels():
        trainer.epoch([sparse_batch()] * 6)
        emulator.stats.reset()
        trainer.step(sparse_batch(1))
    assert (emulator.stats.graph_launches, emulator.stats.waits, emulator.stats.allocations) == (1, 0, 0)


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([Halves(), Halves(6, 4)]), st.integers(0, 99))
def test_a_quantized_weight_is_as_near_as_the_levels_allow(inputs, heads, halves, seed):
    weight = np.random.default_rng(seed).normal(size=(inputs, heads * halves.head_size)).astype(np.float32)
    error = np.abs(Nf4.of(weight, halves).weight(weight.shape, halves) - weight).max()
    assert error <= (np.diff(LEVELS).max() / 2 + 0.01) * np.abs(weight).max()


def test_the_first_code_is_the_high_half_and_a_midpoint_takes_the_lower_level():
    block = np.zeros((64, 1), np.float32)
    block[:4, 0] = 1, -1, (LEVELS[7] + LEVELS[8]) / 2, LEVELS[8]
    assert Nf4.of(block, Halves()).codes[:3].tolist() == [0xF0, 0x78, 0x77]


def test_a_4_bit_model_is_the_model_of_its_dequantized_weights_on_both_backends(tmp_path, device):
    base = write_family(tmp_path / "base", "phi3")
    model = gd.load(base, device=device, dtype="float32", lora=gd.LoRA(2), quantize="nf4")
    shaken(model).save(tmp_path / "adapter")
    merged = gd.load(gd.export(tmp_path / "adapter", tmp_path / "merged"), device="cpu")
    logits = model.logits(BATCH.inputs).numpy()
    np.testing.assert_allclose(logits, merged.logits(BATCH.inputs).numpy(), atol=1e-4)
    assert bits(
        gd.load(tmp_path / "adapter", device=device, dtype="float32").logits(BATCH.inputs).numpy()
    ) == bits(logits)
    unquantized = shaken(gd.load(base, device="cpu", lora=gd.LoRA(2)))
    assert np.abs(logits - unquantized.logits(BATCH.inputs).numpy()).max() > 0.01


def test_an_adapter_on_a_model_that_was_never_stored_is_saved_with_it(tmp_path):
    (model := adapted(gd.LoRA(2))).save(tmp_path / "saved")
    for folder in (tmp_path / "saved", gd.export(tmp_path / "saved", tmp_path / "merged", dtype="float64")):
        found = gd.load(folder, device="cpu", dtype="float64").logits([[1, 2]]).numpy()
        np.testing.assert_allclose(found, model.logits([[1, 2]]).numpy(), atol=1e-12)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (gd.LoRA(0), "--lora must be a whole number"),
        (gd.LoRA(2, dropout=1), "--lora-dropout"),
        (
            gd.LoRA(2, targets="qeury"),
            "matches no linear layer; the model's are query, key, value, output, gate",
        ),
        (2, "must be a gpudrop.LoRA"),
    ],
)
def test_a_bad_adapter_is_refused_by_name(lora, message):
    with pytest.raises(gd.InputError, match=message):
        adapted(lora)


def test_a_snapshot_is_refused_by_a_trainer_whose_adapters_have_another_scale():
    def trainer(alpha):
        model = gd.Decoder(gd.DecoderConfig.preset("bridge"), device="cpu", lora=gd.LoRA(2, alpha))
        return gd.Trainer(model, gd.SGD(model.parameters()))

    trainer(2).restore(trainer(2).snapshot())
    with pytest.raises(gd.SnapshotError, match="differs in its model"):
        trainer(4).restore(trainer(2).snapshot())

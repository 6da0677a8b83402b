import dataclasses

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.optim import muon
from tests import emulator
from tests.parallel.tools import DEEP, everything, uneven_batches
from tests.support import bits

SETTINGS = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.3}
MATRICES = ("query", "key", "value", "output", "gate", "up", "down")


def by_the_rule(w, gradients, lr, momentum, weight_decay):
    """Through the singular values, so that it shares no product with the code."""
    m = np.zeros_like(w)
    for g in gradients:
        m = momentum * m + (1 - momentum) * g
        u = (1 - momentum) * g + momentum * m
        left, s, right = np.linalg.svd(u / max(np.sqrt((u**2).sum()), 1e-7), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        w = (1 - lr * weight_decay) * w - lr * 0.2 * max(w.shape) ** 0.5 * (left * s) @ right
    return w


def set_gradients(parameters, gradients):
    with gd.Tape() as tape:
        loss = sum(
            gd.sum(one * gd.tensor(gradients[name], dtype=one.dtype, device=one.device))
            for name, one in parameters.items()
        )
    tape.backward(loss)


def stepped(w, gradients, device, dtype, **settings):
    parameters = {"w": gd.tensor(w, dtype=dtype, device=device, requires_grad=True)}
    optimizer = gd.Muon(parameters, **settings)
    for gradient in gradients:
        set_gradients(parameters, {"w": gradient})
        optimizer.step()
        optimizer.zero_grad()
    return parameters["w"].numpy()


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (7, 7), (5, 23), (23, 5), (3, 11_000)])
def test_it_follows_the_rule_in_float64(shape, device):
    w, *gradients = np.random.default_rng(0).normal(size=(6, *shape))
    gradients[0] *= 0  # as an adapter's first is
    gradients[1] *= 1e-10  # below the least norm
    gradients[2][1:] = 0  # of rank 1
    expected = by_the_rule(w, gradients, **SETTINGS)
    np.testing.assert_allclose(stepped(w, gradients, device, "float64", **SETTINGS), expected, 0, 1e-10)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("bfloat16", 0.03), ("float16", 0.004)])
@pytest.mark.parametrize("size", [1e-4, 1e3])
def test_narrower_dtypes_follow_it_at_any_size_of_gradient(dtype, error, size, device):
    gradients = np.random.default_rng(0).integers(-60, 60, (3, 24, 40)) * 2.0 ** round(np.log2(size) - 3)
    expected = by_the_rule(np.zeros((24, 40)), gradients, **SETTINGS)
    found = stepped(np.zeros((24, 40)), gradients, device, dtype, **SETTINGS)
    assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected)


class Mixing(gd.Block):
    def __init__(self, config):
        super().__init__(config)
        self.mix = gd.Weight((config.width, config.width))

    def forward(self, x, tokens):
        return super().forward(x, tokens).value @ self.mix


def test_each_matrix_of_a_block_takes_it_by_itself_and_the_rest_take_adamw(device):
    config = dataclasses.replace(DEEP, tied=False, learned_positions=32, qkv_bias=True)
    models = [
        gd.Decoder(config, code=lambda config: gd.Transformer(config, Mixing), device=device, dtype="float64")
        for _ in range(2)
    ]
    ours, theirs = (model.parameters() for model in models)
    start, generator = {name: one.numpy() for name, one in ours.items()}, np.random.default_rng(1)
    gradients = [{name: generator.normal(size=w.shape) for name, w in start.items()} for _ in range(3)]
    spared = ["final_gain", "blocks.1.key"]
    optimizers = [
        gd.Muon(dict(reversed(ours.items())), **SETTINGS, no_decay=spared, adamw="blocks.1.up"),
        gd.AdamW(theirs, 0.02, betas=(0.9, 0.99), weight_decay=0.3, no_decay=spared),
    ]
    for optimizer in optimizers:
        for gradient in gradients:
            set_gradients(optimizer.parameters, gradient)
            optimizer.step()
            optimizer.zero_grad()
    for name, weight in ours.items():
        if name.endswith((*MATRICES, "mix")) and name != "blocks.1.up":
            settings = SETTINGS | {"weight_decay": 0.3 * (name not in spared)}
            expected = by_the_rule(start[name], [one[name] for one in gradients], **settings)
            np.testing.assert_allclose(weight.numpy(), expected, 0, 1e-10)
        else:
            assert bits(weight.numpy()) == bits(theirs[name].numpy())


def trainer_of(device, dtype, groups=lambda names: [names], **options):
    model = gd.Decoder(DEEP, device=device, dtype=dtype)
    parameters = model.parameters()
    optimizers = [gd.Muon({n: parameters[n] for n in names}, **SETTINGS) for names in groups([*parameters])]
    return gd.Trainer(model, optimizers, dropout=gd.Dropout(0.1, seed=1), clip=0.1, **options)


def test_a_trainer_divides_and_clips_the_gradient_first():
    trainer, plain = trainer_of("cpu", "float64", every=2), gd.Decoder(DEEP, device="cpu", dtype="float64")
    optimizer, dropout = gd.Muon(plain.parameters(), **SETTINGS), gd.Dropout(0.1, seed=1)
    for pair in (list(uneven_batches(2, seed)) for seed in range(3)):
        trainer.epoch(pair)
        for batch in pair:
            with gd.Tape() as tape:
                loss = plain.forward(batch, mode="train", dropout=dropout).loss
                loss *= batch.count / sum(one.count for one in pair)
            tape.backward(loss)
        assert gd.clip_grad_norm(plain.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()
    for name, weight in trainer.model.parameters().items():
        np.testing.assert_allclose(weight.numpy(), plain.parameters()[name].numpy(), 0, 1e-10)
    assert trainer.fingerprint() == gd.fingerprint(trainer.model.parameters())


@pytest.mark.parametrize("elements", [2**23, 300])
def test_a_matrix_has_the_same_bits_whichever_others_its_optimizer_has(device, elements, monkeypatch):
    """The emulator's cuBLAS, like the real one, rounds by the height of a stack."""
    monkeypatch.setattr(muon, "_STACK_ELEMENTS", elements)
    whole = trainer_of(device, "float32")
    parted = trainer_of(device, "float32", lambda names: [names[i::5] for i in range(5)])
    assert repr(whole.epoch(uneven_batches(2))) == repr(parted.epoch(uneven_batches(2)))
    assert whole.fingerprint() == parted.fingerprint() == gd.fingerprint(parted.model.parameters())


def test_graphs_recomputation_and_a_restore_keep_the_bits(device):
    options = {"schedule": gd.LinearSchedule(1, 9, 0.02)}
    eager = trainer_of(device, "bfloat16", capture=False, **options)
    first, second = (trainer_of(device, "bfloat16", recompute="block", **options) for _ in range(2))
    batches = [next(uneven_batches(1, seed)) for seed in range(5)]
    eager.epoch(batches)
    first.epoch(batches[:1])
    second.restore(first.snapshot())
    second.epoch(batches[1:])
    assert everything(second) == everything(eager)


def test_an_overflow_in_float16_changes_no_weight_and_no_moment(device):
    trainer, batch = trainer_of(device, "float16"), next(uneven_batches(1))
    assert not trainer.step(batch).update.skipped
    fingerprint, before = everything(trainer)
    scale, trainer.updater.loss_scale = trainer.updater.loss_scale, type(trainer.updater.loss_scale)(2.0**40)
    assert trainer.step(batch).update.skipped
    after = everything(trainer)
    assert (after[0], after[1]["optimizers"]) == (fingerprint, before["optimizers"])
    trainer.updater.loss_scale = scale
    assert not trainer.step(batch).update.skipped
    assert fingerprint != trainer.fingerprint() == gd.fingerprint(trainer.model.parameters())


@pytest.mark.emulated
def test_an_update_is_one_graph_with_one_wait():
    trainer, batch = trainer_of("cuda", "bfloat16"), next(uneven_batches(1))
    trainer.epoch([batch] * 2)
    emulator.stats.reset()
    trainer.step(batch)
    assert (emulator.stats.graph_launches, emulator.stats.waits, emulator.stats.allocations) == (2, 1, 0)


def test_a_matrix_has_one_moment():
    buffers = trainer_of("cpu", "float32").snapshot().optimizers[0].buffers
    kinds = {kind: {name.rpartition(".")[2] for name in tensors} for kind, tensors in buffers.items()}
    rest = {"embedding", "attention_gain", "ffn_gain", "final_gain"}
    assert kinds == {"momentum": {*MATRICES}, "mean": rest, "square": rest}


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"momentum": 1}, "momentum"), ({"adamw": "x"}, "adamw takes names"), ({"lr": -1}, "lr")],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(gd.InputError, match=cause):
        gd.Muon({"w": gd.tensor([[1.0]], device="cpu", requires_grad=True)}, **options)

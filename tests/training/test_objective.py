"""Objectives under a trainer, against the same loss written out over the whole logits."""

import dataclasses
import pickle

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.autograd import losses
from gpudrop.backend import watch
from gpudrop.training.objective import NEXT_TOKEN
from tests.support import GROUPED, gradients, shaken, state, weights

UNTIED = dataclasses.replace(GROUPED, tied=False, logit_cap=2.0, layers=1)


class Weighted(gd.Objective):
    """It reads no value before backward, though its figure does after."""

    figures = ("likelihood",)
    temperature = 0.7

    def loss(self, targets):
        return targets.cross_entropy(targets["weight"])

    def likelihood(self, targets):
        return targets.log_probabilities.sum() / targets.count

    def by_hand(self, logp, batch):
        return -(logp * batch.columns["weight"]).sum() / batch.count


class ByDocument(Weighted):
    def loss(self, targets):
        sums = gd.document_sums(targets.log_probabilities, targets.tokens)
        return -(gd.log_sigmoid(0.1 * sums) * targets["weight"]).sum() / targets.count

    def by_hand(self, logp, batch):
        sums = gd.document_sums(logp, batch.documents)
        return -(gd.log_sigmoid(0.1 * sums) * batch.columns["weight"]).sum() / batch.count


def batch_of(seed, share=0.4):
    random, documents = np.random.default_rng(seed), np.array([[0] * 3 + [1] * 5, [2] * 6 + [-1] * 2])
    inputs, targets = random.integers(0, 37, (2, 2, 8))
    targets[(random.random((2, 8)) > share) | (documents < 0)] = -100
    return gd.Batch(inputs, targets, documents, {"weight": random.normal(size=(2, 8))})


def model_of(device="cpu", dtype="float64", **options):
    model = gd.Decoder(UNTIED, device=device, dtype=dtype, **options)
    shaken(model)
    return model


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(losses, "LOGIT_BYTES", 0)
    monkeypatch.setattr(losses, "FEWEST_ROWS", 6)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("freeze", [(), "head"])
@pytest.mark.parametrize("objective", [Weighted(), ByDocument()], ids=repr)
def test_an_update_is_that_of_the_whole_logits(objective, freeze, device):
    batches, plain = [batch_of(0), batch_of(1, share=1)], model_of(freeze=freeze)
    count = sum(batch.count for batch in batches)
    with gd.Tape() as tape:
        logps = [
            gd.log_probabilities(plain.forward(one, mode="eval").logits / 0.7, one.targets) for one in batches
        ]
        loss = sum(objective.by_hand(logp, one) * one.count for logp, one in zip(logps, batches, strict=True))
    tape.backward(loss, 1 / count)

    model = model_of(device, freeze=freeze)
    trainer = gd.Trainer(model, gd.SGD(model.parameters(), lr=1), every=2, objective=objective)
    found = trainer.evaluate(batches)
    (update,) = trainer.epoch(batches)
    np.testing.assert_allclose(weights(plain) - weights(model), gradients(plain), atol=1e-12)
    for made in (found, update):
        assert made.loss == pytest.approx(float(loss) / count)
        assert made.figures == {"likelihood": pytest.approx(sum(float(one.sum()) for one in logps) / count)}


@pytest.mark.parametrize(
    ("objective", "freeze", "rows", "made"),
    [(Weighted, (), 6, 16), (ByDocument, "head", 6, 16), (ByDocument, (), 16, 16), (ByDocument, (), 6, 26)],
)
def test_the_logits_are_made_again_only_where_they_must_be(objective, freeze, rows, made, monkeypatch):
    monkeypatch.setattr(losses, "LOGIT_BYTES", 0)
    monkeypatch.setattr(losses, "FEWEST_ROWS", rows)
    model, seen = model_of(freeze=freeze), []
    trainer = gd.Trainer(model, gd.SGD(model.parameters()), objective=objective())
    with watch.watching(
        lambda op, given, place: op.name == "cross_entropy" and seen.append(given["losses"].size)
    ):
        trainer.step(batch_of(1, share=1))
    assert (sum(seen), max(seen)) == (made, rows)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.slow
def test_graphs_and_recomputation_change_no_bit_in_float16(device):
    def after_updates(**options):
        model = model_of(device, "float16")
        trainer = gd.Trainer(model, gd.AdamW(model.parameters()), every=2, objective=ByDocument(), **options)
        updates = trainer.epoch(batch_of(seed % 2) for seed in range(6))
        return updates, state(trainer)

    updates, _ = eager = after_updates(capture=False)
    assert eager == after_updates(recompute="block")
    exact = model_of()
    (first,) = gd.Trainer(exact, gd.SGD(exact.parameters()), every=2, objective=ByDocument()).epoch(
        map(batch_of, (0, 1))
    )
    assert (updates[0].loss, updates[0].grad_norm) == pytest.approx((first.loss, first.grad_norm), rel=0.01)


def test_the_plain_objective_is_the_model_s_own_loss():
    model, batches = model_of(), [batch_of(0)]
    assert gd.evaluate(model, batches, objective=gd.Objective()).loss == pytest.approx(
        gd.evaluate(model, batches).loss
    )
    assert pickle.loads(pickle.dumps(NEXT_TOKEN)) is NEXT_TOKEN


@pytest.mark.parametrize(
    ("parts", "refusal"),
    [
        (
            {"loss": lambda self, targets: targets.log_probabilities},
            "`loss` must return a tensor of one element",
        ),
        ({"loss": lambda self, targets: targets.mask.sum()}, "must follow from `log_probabilities`"),
        ({"loss": lambda self, targets: targets["wait"]}, r"no column 'wait'; its columns are \['weight'\]"),
        ({"columns": lambda self, batch: {"w": [1, 2]}}, r"the column 'w' has shape \(2,\)"),
        ({"count": lambda self, batch: -1}, "an objective's count"),
        ({"figures": ("lost",)}, "no method for its figure 'lost'"),
        ({"figures": "loss"}, "a tuple of names"),
    ],
)
def test_a_wrong_objective_is_refused(parts, refusal):
    model, objective = model_of(), type("Wrong", (gd.Objective,), parts)()
    with pytest.raises(gd.InputError, match=refusal):
        gd.Trainer(model, gd.SGD(model.parameters()), objective=objective).step(batch_of(0))

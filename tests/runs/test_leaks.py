"""`train` tries a model of the user's own for leaks from later tokens, and from other documents."""

import re

import pytest

import gpudrop as gd
from gpudrop.runs import train as training
from tests.data.tools import jsonl, write
from tests.parallel.team import team
from tests.runs.test_own_code import train_on_ranks
from tests.runs.tools import outcome

# The gate starts shut, so the first weights alone would show no leak.
MIXER = """
import gpudrop as gd

def build(config):
    class Block(gd.Block):
        def __init__(self, config):
            super().__init__(config)
            self.mix = gd.Weight(config.width, 0.0)

        def forward(self, x, tokens):
            x = super().forward(x, tokens).value
            return x + self.mix * ({})

    return gd.Transformer(config, Block)
"""
BEHIND = "gd.concatenate([0 * x[:, :1], x[:, :-1]], axis=1)"
AHEAD = "gd.concatenate([x[:, 1:], 0 * x[:, :1]], axis=1)"
PAIRS = "(x.reshape(-1, 2, x.shape[-1]) + x.reshape(-1, 2, x.shape[-1])[:, 1:]).reshape(*x.shape)"
SMALL = {"model": "reference", "context": 16, "batch": 2, "steps": 2, "device": "cpu", "dropout": 0.1}


@pytest.fixture
def mixer(tmp_path):
    return lambda mixing: write(tmp_path / f"mixer{len(mixing)}.py", MIXER.format(mixing))


@pytest.fixture
def notes(tmp_path):
    return write(tmp_path / "notes.jsonl", jsonl({"text": f"note {n}"} for n in range(40)))


@pytest.mark.parametrize(
    ("mixing", "leak", "device"),
    [
        (AHEAD, "later tokens", "cpu"),
        (PAIRS, "later tokens", "cpu"),
        (BEHIND, "another document", "cpu"),
        (BEHIND, "another document", "cuda"),
    ],
    ids=["ahead", "in pairs", "behind", "on a gpu"],
)
def test_a_leak_is_refused_and_the_remedy_works(train, mixer, notes, tmp_path, mixing, leak, device):
    settings = SMALL | {"device": device, "out": tmp_path / "run"}
    with pytest.raises(gd.InputError, match=f"depends on {leak}") as refusal:
        train(notes, code=mixer(mixing), **settings)
    assert not (tmp_path / "run").exists()
    remedy = re.findall("`([^`]+)`", str(refusal.value))[-1]
    assert len(outcome(train(notes, code=mixer(remedy), **settings))[0]) == 2


@pytest.mark.posix("they start ranks with MPICH")
def test_a_shift_may_train_on_one_text_and_the_trial_changes_no_bit(
    train, mixer, book, tmp_path, monkeypatch
):
    settings = SMALL | {"code": mixer(BEHIND), "every": 2, "eval_every": 1}
    tried = outcome(train(**settings))
    assert outcome(team(2).run(train_on_ranks, book, out=tmp_path / "ranks", **settings)) == tried
    monkeypatch.setattr(training, "check_for_leaks", lambda stepper: None)
    assert outcome(train(**settings)) == tried


@pytest.mark.posix("they start ranks with MPICH")
def test_ranks_find_a_leak(mixer, notes, tmp_path):
    with pytest.raises(AssertionError, match=r"InputError: .* another document"):
        team(2).run(train_on_ranks, notes, code=mixer(BEHIND), every=2, out=tmp_path / "run", **SMALL)


def test_a_penalty_on_the_whole_batch_is_no_leak(train, notes):
    class Penalised(gd.Head):
        def loss(self, x, tokens):
            return super().loss(x, tokens) + gd.mean(x * x * x * x)

    def build(config):
        model = gd.Transformer(config)
        model.head = Penalised(config.vocab_size, config.width)
        return model

    assert len(outcome(train(notes, code=build, **SMALL))[0]) == 2

"""Runs with an objective of the user's."""

import runpy
import shutil

import pytest

import gpudrop as gd
from tests.data.tools import chat, jsonl, write
from tests.formats.tools import write_base
from tests.parallel.team import on_ranks
from tests.runs.tools import BOOK, GROUPED, column, journal, outcome
from tests.support import EXAMPLES

FOCAL = EXAMPLES / "own_objective.py"
DOUBLED = """
import gpudrop as gd

class Doubled(gd.Head):
    def loss(self, x, tokens):
        return 2 * super().loss(x, tokens)

def build(config):
    model = gd.Transformer(config)
    model.head = Doubled(config.vocab_size, config.width, tied_to=model.embedding)
    return model
"""


def test_it_resumes_and_replays_only_with_its_file_and_exports_without(grouped, tmp_path):
    file = shutil.copy(FOCAL, tmp_path / "mine.py")
    whole, run = grouped(objective=file), grouped(objective=file, stop_after=3)
    assert column(whole, "loss") != column(grouped(), "loss")
    assert {"sure", "val_sure"} <= journal(whole)[-1].keys()

    write(file, f"open({str(tmp_path / 'ran')!r}, 'w')\n{FOCAL.read_text()}")
    for command in (gd.resume, lambda run, **given: gd.replay(run, 2, **given)):
        with pytest.raises(gd.InputError, match=r"objective in .*mine\.py.*--objective"):
            command(run)
        with pytest.raises(gd.InputError, match="has changed"):
            command(run, objective=file)
    with pytest.raises(gd.InputError, match="--objective"):
        gd.train(from_run=run, out=tmp_path / "branch")
    gd.export(run, tmp_path / "exported")
    assert not (tmp_path / "ran").exists()

    branch = gd.train(from_run=run, objective=FOCAL, out=tmp_path / "branch")
    assert column(branch, "fingerprint") == column(whole, "fingerprint")
    assert outcome(gd.resume(run, objective=FOCAL, recompute="block")) == outcome(whole)
    assert gd.replay(run, 6, objective=FOCAL).mismatch is None


@pytest.mark.slow
def test_an_instance_serves_as_its_file_does(grouped):
    focal = runpy.run_path(FOCAL)["Focal"]
    run = gd.resume(grouped(objective=focal(), stop_after=2), objective=focal())
    assert outcome(run) == outcome(grouped(objective=FOCAL))
    with pytest.raises(gd.InputError, match="another name"):
        grouped(objective=type("Lr", (focal,), {"figures": ("lr",), "lr": focal.sure})())


def test_eval_reports_cross_entropy_whatever_was_trained(train, book, tmp_path):
    code = write(tmp_path / "doubled.py", DOUBLED)
    doubled = train(code=code, steps=1)
    assert 2 * gd.score(doubled, code=code, device="cpu").loss == pytest.approx(
        column(doubled, "val_loss")[0]
    )
    focal = train(objective=FOCAL, steps=1)
    tokens = list(BOOK[:16])
    expected = gd.evaluate(gd.load(focal, device="cpu"), [gd.Batch([tokens[:-1]], [tokens[1:]])])
    assert gd.score(focal, write(book, BOOK[:16]), device="cpu").loss == pytest.approx(expected.loss)


def test_its_plan_is_no_larger_than_next_token_s_by_a_hundredth():
    settings = {"model": "laptop", "shape": {"layers": 1, "vocab_size": 2**17}, "batch": 8}
    assert gd.plan(objective=FOCAL, **settings).peak_bytes < 1.01 * gd.plan(**settings).peak_bytes


@pytest.mark.slow
@on_ranks
def test_two_ranks_have_the_bits_of_one_and_refuse_a_cut(tmp_path):
    settings = GROUPED | {"data": write(tmp_path / "book.txt", BOOK), "objective": FOCAL}
    run = gd.train(**settings, out=tmp_path / "run")
    assert gd.replay(run, 6, objective=FOCAL).mismatch is None
    with pytest.raises(gd.InputError, match="--cut trains by next-token loss alone"):
        gd.train(**settings, cut="0:1", out=tmp_path / "cut")


def test_the_tokenizer_gives_the_tokens_that_a_run_trains_on(train, tmp_path):
    write_base(tmp_path / "base", context=64)
    chats = write(tmp_path / "chats.jsonl", jsonl(chat(f"{n}?", "the end") for n in range(12)))
    run = train(chats, model=tmp_path / "base", steps=1)
    tokenizer, messages = gd.Tokenizer(run), chat("0?", "the end")["messages"]
    (shown,) = gd.inspect_data(chats, model=tmp_path / "base", examples=1).examples
    assert tokenizer.render(messages) == shown.text
    prompt = shown.text[: shown.spans[0][0]]
    assert tokenizer.prompt(messages[:1]) == tokenizer.encode(prompt)
    assert tokenizer.decode(tokenizer.encode("a café")).strip() == "a café"
    with pytest.raises(gd.InputError, match="ids are 0 to"):
        tokenizer.decode([tokenizer.vocab_size])
    with pytest.raises(gd.InputError, match="no chat template"):
        gd.Tokenizer("bytes").prompt(messages)

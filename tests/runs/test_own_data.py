"""Every command, with every kind of data, tokenizer and model."""

import math
import re
import shutil

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.checkpoints.models import open_model
from tests.data.tools import chat, jsonl, sentencepiece, write
from tests.formats.tools import SCALING, edit_weights, write_base
from tests.runs.tools import column, outcome
from tests.support import weights

LINES = [f"the {n:02} of é" for n in range(1, 41)]
DATA = {
    "lines.txt": "\n".join(LINES),
    "texts.jsonl": jsonl({"text": line} for line in LINES),
    "pairs.jsonl": jsonl({"prompt": line[:6], "completion": line[6:]} for line in LINES),
    "chats.jsonl": jsonl(chat("?", line) for line in LINES),
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in DATA.items():
        write(tmp_path / name, text)
    write(tmp_path / "given.json", sentencepiece().to_str())
    write_base(tmp_path / "base", rope_scaling=SCALING, tied=False)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ("lines.txt", {"tokenizer": "bpe"}),
        ("lines.txt", {"model": "base"}),
        ("texts.jsonl", {}),
        ("pairs.jsonl", {"tokenizer": "given.json"}),
        ("chats.jsonl", {}),
        ("chats.jsonl", {"model": "base"}),
    ],
    ids=str,
)
def test_a_run_resumes_replays_compares_scores_samples_and_exports(train, tmp_path, data, settings):
    settings = settings | {"context": 40, "steps": 4, "dropout": 0.1}
    whole, broken = train(data, **settings), train(data, stop_after=2, **settings)
    plan = gd.plan(data, **{"model": "bridge", "device": "cpu"} | settings)
    assert plan.parameters == whole.record.config.parameter_count or settings["tokenizer"] == "bpe"

    replay = gd.replay(whole, 1)
    assert replay.mismatch is None
    assert {piece.source for piece in replay.passages} == {str(tmp_path / data)}
    assert any(re.search(r"\d\d", piece.text) for piece in replay.passages)
    for piece in replay.passages:
        first_line = piece.text.split("\n")[0] if data == "lines.txt" else piece.text
        assert set(re.findall(r"\d\d(?= )", first_line)) <= {f"{piece.line:02}"}

    shutil.rmtree("base")
    (tmp_path / "given.json").unlink()
    assert outcome(gd.resume(broken)) == outcome(whole)
    assert gd.diff(whole, broken).same
    assert gd.score(whole, device="cpu").loss == column(whole, "val_loss")[-1]

    asked = {"prompt": "the", "max_tokens": 9, "chat": data == "chats.jsonl", "device": "cpu"}
    exported = gd.export(whole, "exported")
    assert "".join(gd.sample(exported, **asked)) == "".join(gd.sample(whole, **asked)) != ""
    theirs = vars(gd.score(exported, data, context=40, device="cpu")).copy()
    ours = vars(gd.score(whole, data, device="cpu")).copy()
    assert theirs.pop("by_source") == ours.pop("by_source")
    assert theirs == pytest.approx(ours)


def test_token_files_train_without_a_tokenizer(train, tmp_path):
    ids = np.tile([65_535, 65_536, 70_000, 3], 9)
    np.save("ids.npy", ids)
    run = train("ids.npy", model="reference", batch=1, steps=2)
    assert run.record.config.vocab_size == 70_001
    piece = gd.replay(run, 2).passages[0]
    assert piece.text.split() == list(map(str, ids[piece.line - 1 :][: len(piece.text.split())]))
    score = gd.score(run, "ids.npy", device="cpu")
    assert (score.bits_per_byte, score.targets) == (None, 35)
    assert not (gd.export(run, "exported") / "tokenizer.json").exists()
    with pytest.raises(gd.InputError, match="no tokenizer"):
        gd.sample(run, max_tokens=1)
    with pytest.raises(gd.InputError, match="the --tokenizer that made"):
        train(["ids.npy", "lines.txt"])


def test_laptop_trains_a_bpe_and_bytes_have_an_end_token_only_for_records(train):
    small = {"width": 8, "layers": 1, "heads": 1, "ffn_width": 8, "context": 8}
    record = train("lines.txt", model="laptop", shape=small, steps=1).record
    assert (record.settings.tokenizer, record.tokenizer.kind) == ("bpe", "json")
    assert 257 < record.config.vocab_size < 16_384
    assert [train(name, steps=1).record.config.vocab_size for name in ("lines.txt", "texts.jsonl")] == [
        256,
        257,
    ]


def test_a_fine_tune_has_its_own_defaults_and_keeps_its_bases_context_for_export():
    run = gd.train("chats.jsonl", model="base", device="cpu")
    used = run.record.settings
    assert (run.folder.name, used.lr, used.context, used.steps) == ("base-1", 5e-5, 64, 54)
    assert gd.load(gd.export(run, "exported"), device="cpu").config.context == 4096


def test_a_fine_tune_on_either_device_starts_at_its_bases_loss_and_lowers_it(train, tmp_path, device):
    data = write(tmp_path / "one.jsonl", jsonl([chat("the", "of the")]))
    run = train(data, model="base", context=32, lr=0.01, val_fraction=0, device=device, dtype="float32")
    losses = column(run, "loss")
    assert losses[0] == pytest.approx(gd.score("base", data, device="cpu").loss, rel=1e-5)
    assert losses[-1] < losses[0] - 0.3


def test_a_run_starts_from_another_and_gains_an_end_token_if_its_data_needs_one(train):
    first = train("lines.txt")
    second = train("chats.jsonl", model=first, context=40, steps=1, lr=1e-30, weight_decay=0)
    before, after = (gd.load(run, device="cpu") for run in (first, second))
    table = before.parameters()["embedding"].numpy()
    np.testing.assert_allclose(after.parameters()["embedding"].numpy(), [*table, table.mean(0)], atol=1e-7)
    np.testing.assert_array_equal(weights(after)[257 * 16 :], weights(before)[256 * 16 :])


def test_the_first_updates_cannot_be_replayed_from_a_base_that_changed(train, tmp_path):
    run = train("chats.jsonl", model="base", context=40, keep=1)
    edit_weights(tmp_path / "base", lambda tensors: tensors.update({"model.norm.weight": np.ones(12)}))
    with pytest.raises(gd.InputError, match="has other weights now"):
        gd.replay(run, 1)
    other = train("chats.jsonl", model="base", context=40)
    assert [found.name for found in gd.diff(run, other, max_seconds=0).settings] == [
        "the first weights' hash"
    ]


def test_a_changed_tokenizer_is_refused(train):
    run = train("lines.txt", tokenizer="bpe", stop_after=2)
    write(run.folder / "tokenizer.json", sentencepiece().to_str())
    with pytest.raises(gd.InputError, match="the tokenizer has changed"):
        gd.resume(run)


def test_a_folder_is_fixed_to_the_files_that_it_had(train, tmp_path):
    write(tmp_path / "folder" / "a.txt", DATA["lines.txt"])
    run = train("folder", stop_after=2)
    write(tmp_path / "folder" / "b.txt", "later")
    assert outcome(gd.resume(run)) == outcome(train("lines.txt"))


def test_a_validation_file_of_chats_is_scored_on_its_answers(train):
    run = train("lines.txt", val="chats.jsonl", context=40)
    score = gd.score(run, device="cpu")
    text = sum(len(line.encode()) for line in LINES)
    assert score.targets == text + len(LINES)
    assert score.bits_per_byte == pytest.approx(score.loss * score.targets / math.log(2) / text)


def test_a_chat_sample_follows_the_template_and_ends_at_any_stop(tmp_path):
    tokenizer, asked = open_model("base").tokenizer(), {"max_tokens": 6, "seed": 3}
    ids = list(gd.load("base", device="cpu").generate(tokenizer.encode("<s>u Hi</s><s>a "), **asked))
    write(tmp_path / "base" / "generation_config.json", f'{{"eos_token_id": [2, {ids[4]}]}}')
    assert list(gd.sample("base", "Hi", chat=True, device="cpu", **asked)) == list(tokenizer.decode(ids[:4]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "base", "tokenizer": "bpe"}, "its own tokenizer"),
        ({"model": "base", "shape": {"width": 8}}, "a shape of its own"),
        ({"model": "Tiny", "shape": {"width": 8}}, "--model must be one of"),
        ({"tokenizer": "lines.txt"}, r"lines\.txt is not a tokenizer\.json"),
        ({"text_field": "body"}, "--text-field is for JSONL"),
    ],
)
def test_settings_that_cannot_go_together_are_refused(train, settings, message):
    with pytest.raises(gd.InputError, match=message):
        train("lines.txt", **settings)


def test_a_validation_file_among_the_data_is_not_trained_on(train, tmp_path, caplog):
    for name in ("lines.txt", "texts.jsonl"):
        write(tmp_path / "data" / name, DATA[name])
    run = train("data", val="data/../data/texts.jsonl", stop_after=1, steps=2)
    assert [source.name for source in gd.resume(run).record.sources] == ["lines.txt"]
    assert "left out of the training data: 1" in caplog.text
    train("lines.txt", val="lines.txt", steps=1)
    assert "--val holds all of the data" in caplog.text


def test_a_score_takes_the_runs_field_where_it_can_and_refuses_a_field_of_no_use(train):
    run = train("pairs.jsonl", text_field="prompt", steps=1)
    targets = [gd.score(run, name, device="cpu").targets for name in ("pairs.jsonl", "texts.jsonl")]
    assert targets == [6 * len(LINES), len("".join(LINES).encode())]
    for data in ((), "lines.txt"):
        with pytest.raises(gd.InputError, match="--text-field is for JSONL"):
            gd.score(run, data, text_field="text")


def test_a_vocabulary_size_that_the_tokenizer_overrules_gets_a_warning(caplog):
    gd.plan("lines.txt", shape={"vocab_size": 1000}, device="cpu")
    assert "vocab_size is replaced by the 256 ids of the tokenizer bytes" in caplog.text

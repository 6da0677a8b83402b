import json
import math

import numpy as np
import pytest

import gpudrop as gd


def summed_loss(model, text):
    """The loss of each token but the first, a window at a time, from the logits alone."""
    total, context = 0.0, model.config.context
    for start in range(0, len(text) - 1, context):
        window = list(text[start : start + context + 1])
        logits = model.logits([window[:-1]]).numpy()[0]
        total += (np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), window[1:]]).sum()
    return total


def test_a_score_covers_every_target_and_equals_a_computation_from_the_logits(train, book):
    run = train()
    loss = summed_loss(gd.load(run, device="cpu", dtype="float64"), book.read_bytes()) / 999
    score = gd.score(run, book, device="cpu", dtype="float64")
    assert (score.loss, score.perplexity, score.bits_per_byte, score.targets) == pytest.approx(
        (loss, math.exp(loss), loss / math.log(2), 999), rel=1e-12
    )


def test_files_are_scored_as_separate_documents(train, tmp_path):
    run, texts = train(), {tmp_path / "a.txt": b"first", tmp_path / "b.txt": b"and next"}
    for path, text in texts.items():
        path.write_bytes(text)
    model = gd.load(run, device="cpu", dtype="float64")
    score = gd.score(run, list(texts), device="cpu", dtype="float64")
    assert score.targets == 11
    assert score.loss == pytest.approx(
        sum(summed_loss(model, text) for text in texts.values()) / 11, rel=1e-12
    )


def test_the_validation_split_is_the_tail_and_outlives_its_source_and_a_move(train, book, tmp_path):
    run, tail = train(), book.read_bytes()[900:]
    book.unlink()
    moved = run.folder.rename(tmp_path / "moved")
    score = gd.score(moved, device="cpu")
    last = json.loads((moved / "metrics.jsonl").read_text().splitlines()[-1])
    assert (score.loss, score.targets) == (last["val_loss"], 99)
    assert score.loss == pytest.approx(summed_loss(gd.load(moved, device="cpu"), tail) / 99, rel=1e-5)


def test_a_validation_file_replaces_the_tail(train, tmp_path):
    (tmp_path / "val.txt").write_text("Some other text altogether.")
    run = train(val=tmp_path / "val.txt")
    assert run.record.training.tokens == 1000
    assert gd.score(run, device="cpu") == gd.score(run, tmp_path / "val.txt", device="cpu")


def test_a_run_with_no_validation_split_asks_for_data(train):
    with pytest.raises(gd.InputError, match="no validation split"):
        gd.score(train(val_fraction=0), device="cpu")


def test_a_sample_is_the_decoded_ids_of_generate(train):
    run, choices = train(), {"max_tokens": 40, "temperature": 0.9, "top_k": 50, "top_p": 0.9, "seed": 5}
    ids = gd.load(run, device="cpu").generate(list("café".encode()), **choices)
    assert "".join(gd.sample(run, "café", device="cpu", **choices)) == bytes(ids).decode(errors="replace")


def test_a_saved_model_reads_text_only_if_its_ids_are_bytes(book, tmp_path):
    for vocab in (256, 266):
        gd.Decoder(gd.DecoderConfig.preset("bridge", vocab_size=vocab), device="cpu").save(
            tmp_path / str(vocab)
        )
    assert gd.score(tmp_path / "256", book, device="cpu").targets == 999
    assert gd.load(tmp_path / "266", device="cpu").config == gd.DecoderConfig.preset("bridge")
    with pytest.raises(gd.InputError, match="no tokenizer for its 266 ids"):
        gd.score(tmp_path / "266", book, device="cpu")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("run.json", lambda old: old[:40], "cannot read"),
        ("run.json", lambda old: b"[" * 100_000, "cannot read"),
        ("run.json", lambda old: old.replace(b'"version": 3', b'"version": 4'), "needs a newer gpudrop"),
        ("run.json", lambda old: old.replace(b'"batch": 4', b'"batch": 0'), "--batch must be"),
        ("validation.safetensors", lambda old: old[:-1], "cannot read"),
        ("validation.safetensors", lambda old: old[:-1] + b"?", "is damaged"),
    ],
)
def test_a_damaged_file_is_refused_by_name(train, name, damage, message):
    run = train(steps=1)
    path = run.folder / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(gd.InputError, match=message) as refusal:
        gd.score(run, device="cpu")
    assert name in str(refusal.value)


def test_a_model_in_memory_is_told_from_the_name_of_one(book):
    with pytest.raises(gd.InputError, match="not a Decoder; `save` it"):
        gd.score(gd.Decoder(gd.DecoderConfig.preset("reference"), device="cpu"), book)

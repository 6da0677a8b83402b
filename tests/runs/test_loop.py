from pathlib import Path

import msgspec
import pytest
from msgspec.structs import asdict

import gpudrop as gd
from gpudrop.checkpoints.folder import open_run
from gpudrop.flags import LORA
from gpudrop.runs.job import reopen
from tests.runs.tools import column, contents, journal, saved_fingerprint


def test_the_journal_has_a_line_for_each_update_and_ends_with_the_saved_weights(train):
    run = train(dropout=0.1, every=2, eval_every=4, lr=0.01, warmup=2, min_lr=0.002)
    assert column(run, "step") == [1, 2, 3, 4, 5, 6]
    assert column(run, "lr") == [gd.cosine_schedule(step, 2, 6, 0.01, 0.002) for step in range(1, 7)]
    words_an_update = 2 * (2 * 2 * 4 * 16 * 16)
    assert column(run, "dropout_cursor") == [step * words_an_update for step in range(1, 7)]
    assert [line["step"] for line in journal(run) if line["val_loss"] is not None] == [4, 6]
    assert column(run, "loss")[-1] < column(run, "loss")[0] - 0.5
    assert column(run, "fingerprint")[-1] == saved_fingerprint(run)


def test_each_schedule_gives_its_rates_and_a_run_of_its_own(train, caplog):
    runs = [train(schedule=name, lr=0.5, min_lr=0, warmup=1) for name in ("linear", "wsd", "constant")]
    assert column(runs[0], "lr") == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1, 0])
    assert column(runs[1], "lr") == pytest.approx([0.5] * 5 + [0])
    assert column(runs[2], "lr") == [0.5] * 6
    assert gd.diff(*runs[:2]).settings == [("--schedule", "linear", "wsd")]
    assert "--min-lr" not in caplog.text
    train(schedule="constant", min_lr=1e-4, steps=1)
    assert "--min-lr has no effect" in caplog.text


def test_a_run_equals_the_same_loop_written_by_hand(train):
    run = train(dropout=0.2, seed=7, every=3, lanes=2, clip=0.5, beta1=0.8, beta2=0.9, weight_decay=0.3)
    model = gd.Decoder(gd.DecoderConfig.preset("bridge", vocab_size=256), seed=7, device="cpu")
    gains = [name for name, parameter in model.parameters().items() if len(parameter.shape) == 1]
    trainer = gd.Trainer(
        model,
        gd.AdamW(model.parameters(), betas=(0.8, 0.9), weight_decay=0.3, no_decay=gains),
        dropout=gd.Dropout(0.2, seed=7),
        schedule=gd.CosineSchedule(0, 6, 1e-3, 1e-4),
        clip=0.5,
        every=3,
        lanes=2,
    )
    microbatch = reopen(run, 0).batches.microbatch
    updates = trainer.epoch(map(microbatch, range(15))) + trainer.epoch(map(microbatch, range(15, 18)))
    assert column(run, "loss") == [update.loss for update in updates]
    assert saved_fingerprint(run) == trainer.fingerprint()


def test_evaluation_changes_no_bit(train):
    never, often = (train(dropout=0.1, every=2, eval_every=every) for every in (0, 1))
    assert set(column(never, "val_loss")) == {None}
    assert None not in column(often, "val_loss")
    assert column(never, "fingerprint") == column(often, "fingerprint")


def test_the_stored_settings_make_the_same_run_and_another_seed_does_not(train):
    run = train(steps=None, epochs=1, batch=None, every=2)
    stored = asdict(open_run(run).record.settings)
    assert {name for name, value in stored.items() if value is None} == {
        *("mix", "patience", "sample_prompt", "log"),
        "shape",
        "text_field",
        "prompt_field",
        "completion_field",
        "ignore",
        "base",
        "chat_template",
        "template_option",
        "objective",
        "dpo_beta",
        "sft_weight",
        *("reward", "generations", "max_tokens", "temperature"),
        "encoding",
        "val",
        "epochs",
        "save_every",
        "tokens_per_update",
        "offload",
        "memory",
        "host_memory",
        "cut",
        "freeze",
        "momentum",
        *LORA,
        "resource_profile",
    }
    assert column(train(**stored), "fingerprint") == column(run, "fingerprint")
    assert column(train(**stored | {"seed": 1}), "fingerprint")[0] != column(run, "fingerprint")[0]


def test_epochs_see_each_target_once_and_end_with_a_shorter_update(train):
    run = train(steps=None, epochs=2, every=4)  # 900 tokens make 57 windows, and those 15 microbatches
    assert column(run, "epoch") == [1] * 4 + [2] * 4
    assert column(run, "tokens")[3::4] == [899, 2 * 899]


def test_an_update_with_no_targets_is_skipped_and_has_no_loss(train, tmp_path):
    (tmp_path / "short.txt").write_text("abc")
    run = train(tmp_path / "short.txt", context=1, batch=1, steps=3, val_fraction=0)
    assert sorted((line["skipped"], line["loss"] is None) for line in journal(run)) == [
        (False, False),
        (False, False),
        (True, True),
    ]


def test_callbacks_see_the_run_each_line_of_the_journal_and_each_save(train):
    seen = []

    class Watcher(gd.Callback):
        def on_start(self, run, step):
            seen.append((run, step))

        def on_end(self):
            seen.append("end")

        on_update = on_save = staticmethod(seen.append)

    run = train(callbacks=[Watcher()], steps=3, stop_after=2)
    resumed = gd.resume(run, callbacks=[Watcher()])
    first, second, third = (msgspec.convert(line, gd.Metrics) for line in journal(run))
    assert seen == [(run, 0), 0, first, second, 2, "end", (resumed, 2), third, 3, "end"]


def test_a_failure_before_the_first_update_leaves_the_folder_free(train, tmp_path, monkeypatch):
    def no_room(*arguments):
        raise gd.OutOfMemoryError("no room")

    monkeypatch.setattr(gd.Trainer, "step", no_room)
    with pytest.raises(gd.OutOfMemoryError):
        train(out=tmp_path / "run")
    assert contents(tmp_path / "run") == {}


def test_runs_with_no_folder_each_get_a_fresh_one(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [train(out=None, steps=1).folder for _ in range(2)] == [
        Path("runs/bridge-1"),
        Path("runs/bridge-2"),
    ]


def test_an_unknown_setting_is_refused_with_the_nearest_one(train):
    with pytest.raises(gd.InputError, match="'weightdecay'; the nearest is 'weight_decay'"):
        train(weightdecay=0.1)


def test_a_large_corpus_holds_out_a_bounded_tail_unless_asked(train, tmp_path):
    (tmp_path / "large.txt").write_bytes(b"ab" * 2**20)
    runs = [
        train(tmp_path / "large.txt", steps=1, eval_every=0, val_fraction=share) for share in (None, 0.25)
    ]
    assert [run.record.validation.tokens for run in runs] == [2**17, 2**19]


@pytest.mark.cuda
def test_every_device_starts_from_the_same_weights_and_draws_the_same_rows_and_masks(grouped):
    def seen(device):
        run = grouped(device=device, dtype="float32", steps=2)
        replay = gd.replay(run, 2)
        masks = [ticket.mask().tolist() for tickets in replay.tickets for ticket in tickets]
        return (run.folder / "snapshots/00000000/model.safetensors").read_bytes(), replay.passages, masks

    on_the_cpu = seen("cpu")
    assert all(on_the_cpu)
    assert seen("cuda") == on_the_cpu


def test_absurd_lanes_are_refused_by_their_flag(train):
    with pytest.raises(gd.InputError, match=r"--lanes must be .*65,?536"):
        train(every=10**8, lanes=10**8)

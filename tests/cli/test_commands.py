import json
import re
import sys
from pathlib import Path

import pytest

import gpudrop as gd
from gpudrop.backend import select
from gpudrop.cli import app

SMALL = "--model bridge --device cpu"


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse():
        raise gd.DeviceError("the card is unplugged")

    monkeypatch.setattr(select, "_cuda", refuse)


def test_train_eval_and_sample_work_together(gpudrop, device):
    trained = gpudrop(
        f"train book.txt --out run --model bridge --batch 2 --steps 5 --lr 0.02 --dropout 0.1 "
        f"--val-fraction 0.02 --device {device}"
    )
    assert trained.status == 0, trained.err
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert lines[-1]["val_loss"] < lines[0]["loss"] - 0.3
    assert re.fullmatch(
        rf"Saved run after update 5: .*validation loss {lines[-1]['val_loss']:.4f}\n", trained.out
    )

    score = json.loads(gpudrop(f"eval run --json --device {device}").out)
    assert list(score) == ["loss", "perplexity", "bits_per_byte", "targets", "by_source"]
    assert (score["loss"], score["targets"]) == (lines[-1]["val_loss"], 83)
    assert f"{score['bits_per_byte']:.4f}" in gpudrop(f"eval run --device {device}").out

    line = f"sample run --prompt '042 is' --max-tokens 12 --device {device} --seed "
    first, again, other = (gpudrop(line + seed).out for seed in "112")
    assert first.startswith("042 is")
    assert first == again != other


def test_with_no_data_it_trains_on_the_manual_and_ends_with_a_sample(gpudrop):
    status, out, err = gpudrop(f"train {SMALL} --steps 2 --eval-every 0")
    assert status == 0
    assert "the manual that comes with Python" in err
    assert out.startswith(f"Saved {Path('runs/bridge-1')} after update 2")
    assert len(out.partition("A sample of what it learned:")[2]) > 200


def test_piped_progress_is_a_few_plain_lines(gpudrop):
    err = gpudrop(f"train book.txt {SMALL} --batch 1 --steps 40 --eval-every 40").err
    progress = re.findall(r"Update (\d+)/40 .* left  loss .* rate .* gradient norm .* tokens/s\n", err)
    assert progress == [str(step) for step in (3, *range(4, 41, 4))]
    assert len(err.splitlines()) == 16
    assert "\x1b" not in err


def test_a_terminal_gets_a_live_bar(gpudrop, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = gpudrop(f"train book.txt {SMALL} --steps 3 --out '[red]run'")
    bar = "-----" if sys.platform == "win32" else "━"  # where no console says that it can draw better
    assert all(part in err for part in (bar, "Update 3/3", "tokens/s", "Validation loss after update 3"))
    assert out.startswith("Saved [red]run after")


@pytest.mark.usefixtures("no_gpu")
def test_auto_says_why_it_chose_the_cpu(gpudrop):
    for line in (
        "train book.txt --model bridge --steps 1 --out run",
        "eval run",
        "sample run --max-tokens 1",
    ):
        status, _, err = gpudrop(line)
        assert status == 0
        assert err.startswith("Device: CPU (NumPy), because the card is unplugged\n")


def test_text_is_shown_as_it_is_and_cannot_drive_the_terminal(gpudrop):
    Path("escapes.txt").write_text("\x1b[2J\x07" * 100)
    gpudrop(f"train escapes.txt {SMALL} --steps 30 --lr 0.03 --batch 2 --out run")
    out = gpudrop(
        "sample run --device cpu --temperature 0 --max-tokens 5 --prompt '[/b]:dog:\x9b\t\x1b[2J\x07'"
    ).out
    assert out == "[/b]:dog:\\x9b\t" + "\\x1b[2J\\x07" * 2 + "\n"


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train gone.txt", "cannot read gone.txt"),
        ("train '[/gone]\x1b.txt'", r"gone]\x1b.txt"),
        ("train book.txt empty.txt", "empty.txt is empty"),
        ("train one.txt", "too short: it has 0 tokens"),
        ("train book.txt --context 5000", "one row takes 5,001"),
        ("train book.txt --val one.txt", "validation split is too short"),
        ("train book.txt --val-fraction 1e-30", "a larger --val-fraction"),
        ("train book.txt --val-fraction 1", "--val-fraction must be"),
        ("train book.txt --val book.txt --val-fraction 0.1", "not both"),
        ("train --model production", "gradients and optimizer state alone"),
        ("train --model huge", "--model must be one of"),
        ("train --tokenizer words", "--tokenizer must be one of"),
        ("train --steps 0", "--steps must be"),
        ("train --steps 5 --epochs 1", "give --steps or --epochs, not both"),
        ("train --steps 5 --warmup 6", "--warmup (6) must be at most --steps (5)"),
        ("train book.txt --epochs 1 --warmup 6", "--warmup (6) must be at most --steps (5)"),
        ("train --min-lr 0.1", "--min-lr (0.1) must be at most --lr (0.001)"),
        ("train --lanes 2", "--lanes (2) must be at most --every (1)"),
        ("train --lr nan", "--lr must be"),
        ("train --dropout 1", "--dropout must be"),
        ("train --seed -1", "--seed must be"),
        ("train --dtype int8", "dtype must be one of"),
        ("train --device cuda", "the card is unplugged"),
        ("train book.txt --out book.txt/run", "cannot write book.txt"),
        ("train --keep 0", "--keep must be"),
        ("train --stop-after 0", "--stop-after must be"),
        ("resume saved", "saved is not the folder of a run"),
        ("resume saved other", "name one run"),
        ("replay gone --step 1", "gone is not the folder of a run"),
        ("diff gone saved", "gone is not the folder of a run"),
        ("report book.txt", "book.txt is not the folder of a run"),
        ("eval gone", "gone is not a folder"),
        ("eval .", "holds no saved model"),
        ("eval saved one.txt", "too short"),
        ("sample saved --top-p 2", "top_p must be"),
        ("sample saved --prompt \udcff", "not a character"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(gpudrop, line, message):
    Path("empty.txt").touch()
    Path("one.txt").write_text("1")
    gd.Decoder(gd.DecoderConfig.preset("reference", vocab_size=256), device="cpu").save("saved")
    before = set(Path().rglob("*"))
    status, out, err = gpudrop(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert set(Path().rglob("*")) == before


def test_resume_offers_no_default_but_the_run_s_own(gpudrop):
    assert "default" not in gpudrop("resume --help").out


def test_the_help_groups_a_run_s_flags_by_topic(gpudrop):
    topics = dict(re.findall(r"^(\w[\w ]+):\n((?:  .*\n)+)", gpudrop("train --help").out, re.MULTILINE))
    flags = {topic: re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for topic, text in topics.items()}
    assert flags["Dropout and seed"] == ["--dropout", "--attention-dropout", "--embedding-dropout", "--seed"]
    assert list(flags)[:3] == ["Arguments", "Most used", "Options"]
    assert (flags["Most used"][:3], len(flags["Most used"])) == (["--model", "--out", "--lora"], 10)
    assert [topic for topic in flags if "--lr" in flags[topic]] == ["Most used"]
    assert max(map(len, flags.values())) <= 10


def test_the_program_tells_its_version_and_cuts_no_summary_short(gpudrop):
    assert gpudrop("--version") == (0, f"gpudrop {gd.__version__}\n", "")
    assert "..." not in gpudrop("--help").out.partition("Commands:")[2]


@pytest.mark.parametrize("name", [command.name for command in app.registered_commands])
def test_each_command_has_an_example_and_its_flags_are_in_the_manual(gpudrop, name, pytestconfig):
    status, out, _ = gpudrop(f"{name} --help")
    assert status == 0
    assert re.search(rf"Example:\s+gpudrop {name} ", out)
    manual = (pytestconfig.rootpath / "docs" / "commands.md").read_text(encoding="utf-8")
    flags = re.findall(r"^  (--[\w-]+)", out, re.MULTILINE)
    assert flags
    assert [flag for flag in flags if not re.search(rf"`{flag}[` ]", manual)] == []

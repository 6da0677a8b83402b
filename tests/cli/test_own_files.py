import json
from pathlib import Path

import pytest
from msgspec.structs import asdict

import gpudrop as gd
from gpudrop.checkpoints.folder import open_run
from gpudrop.runs.config_file import with_config
from tests.data.tools import chat, expand, jsonl, write

CLEAN = """# Café
data = ["../book.txt"]
out = "my run é"
device = "cpu"
steps = 3
min-lr = 0
weight_decay = 0.05

[shape]
width = 8
layers = 1
heads = 2
ffn-width = 12
context = 8
tied = false
"""


def test_a_config_holds_flags_and_a_shape_and_flags_win(gpudrop):
    write(Path("my settings/run.toml"), CLEAN)
    status, out, _ = gpudrop(
        "train --config 'my settings/run.toml' --epochs 1 --batch 200 --weight-decay 0.1"
    )
    assert (status, "sample" in out) == (0, False)
    record = open_run("my settings/my run é").record
    assert {"min_lr": 0, "weight_decay": 0.1, "steps": 3, "batch": 200}.items() <= asdict(
        record.settings
    ).items()
    assert {"width": 8, "kv_heads": 2, "ffn_width": 12, "tied": False}.items() <= vars(record.config).items()
    plan = json.loads(gpudrop("plan --config 'my settings/run.toml' --json").out)
    assert plan["parameters"] == gd.load("my settings/my run é", device="cpu").config.parameter_count
    assert gpudrop("replay 'my settings/my run é' --step 1").status == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(encoding):
    saved = write(Path("saved.toml"), CLEAN.replace("\n", "\r\n\r\n").strip().encode(encoding))
    assert with_config(saved) == with_config(write(Path("clean.toml"), CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wieght-decay = 0", "there is no setting 'wieght_decay'; the nearest is 'weight_decay'"),
        (
            "[shape]\nwidth = 8\nlayer = 2",
            "there is no field of a shape 'layer'; the nearest is 'layers'",
        ),
        ("[shape]\ntied = 1", "tied must be true or false"),
        ("[shape]\nseed = 2", "seed is not a field of a shape; put it above [shape]"),
        ("layers = 2", "layers is a field of a shape; put it under [shape]"),
        ("[train]\nlr = 1", "there is no table [train]; settings go at the top"),
        ("learning-rate = 1", "there is no setting 'learning_rate'; here it is called 'lr'"),
        ("[shape]\nhidden_size = 8", "there is no setting 'hidden_size'; here it is called 'width'"),
        ('val = "data\\test.txt"', "control character; put a path with backslashes in single quotes"),
        ("[model]\nwidth = 8", "model names a preset"),
        ('lr = "fast"', "--lr must be a finite number"),
        ("device = 0", "--device must be a name"),
        ("min_lr = 0\nmin-lr = 0", "min_lr is set twice"),
        ("lr = 0,001", "(at line 2, column 7)"),
        ('data = "C:\\Users\\me"', "backslashes in single quotes"),
        ("data = " + "[" * 9999, "hundreds deep"),
        ("#" * 2**16, "longer than 65,536 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_a_config_is_refused_with_its_line(gpudrop, text, message):
    write(Path("run.toml"), f"seed = 1\n{text}\n")
    status, _, err = gpudrop("train --config run.toml")
    assert (status, err.count("\n")) == (2, 1)
    assert err.startswith("Error: run.toml")
    assert message in err


def test_paths_in_a_config_are_not_taken_for_presets_or_patterns():
    Path("tiny").mkdir()
    assert with_config(write(Path("run.toml"), 'model = "./tiny"')) == {"model": "./tiny"}
    names = [write(Path("try [2]", name), "text") for name in ("a [1].txt", "b.md")]
    assert (
        expand(with_config(write(Path("try [2]/run.toml"), 'data = ["a [1].txt", "*.md"]'))["data"]) == names
    )


def test_chats_train_export_and_answer_from_the_command_line(gpudrop):
    write(Path("chats.jsonl"), jsonl([chat("Hi", "Yo!")] * 9 + [chat("Hi", "long " * 9)]))
    trained = gpudrop(
        "train chats.jsonl --model bridge --context 32 --steps 60 --lr 0.02 --device cpu --val-fraction 0 --out run"
    )
    assert "Warning: 1 of 10 records in chats.jsonl were cut to the context of 32 tokens" in trained.err
    assert gpudrop("export run model") == (0, "model\n", "")
    assert gpudrop("sample model --chat --prompt Hi --temperature 0 --device cpu").out == "Yo!\n"


def test_reading_a_large_file_shows_progress(gpudrop):
    write(Path("large.txt"), "progress " * 2**19)
    trained = gpudrop("train large.txt --model reference --steps 1 --val-fraction 0 --device cpu")
    assert "Reading MB 4/4" in trained.err


def test_eval_shows_progress_as_it_reads_a_large_file(gpudrop):
    gd.Decoder(gd.DecoderConfig.preset("bridge", vocab_size=256), device="cpu").save("model")
    write(Path("large.jsonl"), jsonl([{"text": "short", "ignored": "long" * 2**20}]))
    scored = gpudrop("eval model large.jsonl --json --device cpu")
    assert "Reading MB 4/4" in scored.err
    assert json.loads(scored.out)["targets"] == 4

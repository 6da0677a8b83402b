"""Which files of a folder are data. Each case is tried on the disk and at a Hub of our own, with its advice."""

import glob
import json
from pathlib import Path

import pytest

import gpudrop as gd
from gpudrop.data.read.finding import Finder
from gpudrop.data.read.records import Fields
from gpudrop.data.read.sets import matches
from tests.data.tools import jsonl, write
from tests.formats.hub import CONVERTED, local_hub
from tests.runs.tools import outcome


def card(*configs):
    return f"---\nconfigs: {json.dumps(configs)}\n---\n# About this set\n"


def subset(name, **more):
    listed = [{"split": split, "path": f"{name}/{split}-*"} for split in ("train", "test")]
    return {"config_name": name, "data_files": listed} | more


TWO = "easy/train-0.jsonl easy/test-0.jsonl hard/train-0.jsonl hard/test-0.jsonl"
BOTH = ["easy/train-0.jsonl", "hard/train-0.jsonl"]
# The files, the card, and what is trained on. A list has what each of a refusal's choices gives.
CASES = {
    "splits": ("train.jsonl test.jsonl validation.jsonl LICENSE.txt", "About.", "train.jsonl"),
    "shards": ("d/train-1.jsonl d/train-2.jsonl d/dev-1.jsonl", None, "d/train-1.jsonl d/train-2.jsonl"),
    "folders": ("train/a.txt train/test.jsonl test/b.txt", None, "train/a.txt train/test.jsonl"),
    "unusual": ("train-0-of-1.jsonl spare-0-of-1.jsonl", None, "train-0-of-1.jsonl"),
    "notes": ("train.jsonl test.jsonl notes.txt make.py", None, "train.jsonl"),
    "no-train": ("a.jsonl b.jsonl test.jsonl", None, "a.jsonl b.jsonl"),
    "only-test": ("test.jsonl", "About.", "test.jsonl"),
    "no-splits": ("a.jsonl b/c.txt b/README.md", "About.", "a.jsonl b/c.txt"),
    "manual": ("dev/a.md m/README.md testing.md training.md", None, None),
    "books": ("a.txt b.txt train.txt", None, None),
    "default": (TWO, card(subset("easy"), subset("hard", default=True)), "hard/train-0.jsonl"),
    "one-there": ("easy/train-0.jsonl", card(subset("easy"), subset("hard")), "easy/train-0.jsonl"),
    "data-dir": (TWO, card({"config_name": "default", "data_dir": "hard"}), "hard/train-0.jsonl"),
    "listed": ("a.jsonl b.jsonl c/a.jsonl", card({"data_files": "a*.jsonl"}), "a.jsonl"),
    "no-default": (TWO, card(subset("easy"), subset("hard")), BOTH),
    "old-card": (TWO, card("easy", "hard"), BOTH),
    "no-card": (TWO, None, BOTH),
    "flat": (
        "de.jsonl fr.jsonl",
        card(*({"config_name": name, "data_files": [f"{name}.jsonl"]} for name in ("de", "fr"))),
        ["de.jsonl", "fr.jsonl"],
    ),
    "two-trains": (
        "train_a-0.jsonl train_a-1.jsonl train_ab-0.jsonl test_a-0.jsonl",
        None,
        ["train_a-0.jsonl train_a-1.jsonl", "train_ab-0.jsonl"],
    ),
    "two-formats": ("train.json train.jsonl", None, ["train.json", "train.jsonl"]),
    "strays": ("train.jsonl test.jsonl more.jsonl", None, ["train.jsonl", "more.jsonl"]),
    "code": ("a.py b/c.py b/d/e.py", "About.", ["a.py b/c.py b/d/e.py"]),
    "code-and-notes": ("a.py b/c.py notes.md", "About.", ["a.py b/c.py", "notes.md"]),
}
FOLLOW = """
import json, logging, os, re, shlex, sys
import gpudrop as gd
from gpudrop.data.read.finding import Finder

def found(case, *names):
    return " ".join(file.location.replace(os.sep, "/").split(f"/{case}/")[-1] for file in Finder().find(names))

def follow(root, case):
    try:
        return found(case, f"{root}/{case}")
    except gd.InputError as error:
        _, *choices = re.split(r"\\n  |to take them, name |, or for the rest ", str(error))
        return [found(case, *shlex.split(choice.replace(os.sep, "/"))) for choice in choices]

outcomes = {root: {case: follow(root, case) for case in sys.argv[1:]} for root in ("sets", "hf://datasets/owner/open")}
said = []
logging.getLogger("gpudrop.data.read.hub").addFilter(lambda record: said.append(record.getMessage()))
for _ in range(2):
    files = Finder().find(["hf://datasets/owner/open@refs/convert/parquet"])
print(json.dumps(outcomes | {"converted": [file.location for file in files], "said": said}))
"""


def content(name):
    if ".json" in name:
        return jsonl({"text": f"line {n} of {name}"} for n in range(20))
    return f"the words of {name}\n"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("sets"), {}
    for case, (names, about, _) in CASES.items():
        files |= {f"{case}/{name}": content(name).encode() for name in names.split()}
        if about:
            files[f"{case}/README.md"] = about.encode()
    for name, data in files.items():
        write(folder / "sets" / name, data)
    names = "default/partial-train/0.jsonl", "default/test/0.jsonl", "other/train/0.jsonl"
    with local_hub(files, folder, dict.fromkeys(names, b'{"text": "a"}\n' * 100)) as python:
        return json.loads(python(FOLLOW, *CASES))


@pytest.mark.parametrize("case", CASES)
def test_a_folder_gives_what_the_hub_does_or_choices_that_work(outcomes, case):
    names, _, expected = CASES[case]
    assert outcomes["sets"][case] == outcomes["hf://datasets/owner/open"][case] == (expected or names)


def test_the_converted_branch_is_taken_and_the_size_of_a_download_is_said(outcomes):
    assert outcomes["converted"] == [f"hf://datasets/owner/open@{CONVERTED}/default/partial-train/0.jsonl"]
    (said,) = outcomes["said"]
    assert said.startswith("1.4 kB will be downloaded")


def test_a_validation_split_validates_as_if_val_named_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.jsonl", "validation.jsonl", "test.jsonl", "README.md"):
        write(Path("set", name), content(name))
    small = {"model": "reference", "device": "cpu", "context": 32, "batch": 1, "steps": 3}
    named = gd.train("set/train.jsonl", val="set/validation.jsonl", out="named", **small)
    run = gd.train("set", out="run", stop_after=1, **small)
    assert run.record.recipe == named.record.recipe
    assert gd.inspect_data("set", val_fraction=0).validation_tokens == 0
    assert gd.inspect_data("set", val="set/test.jsonl").validation_tokens < run.record.validation.tokens

    monkeypatch.chdir("set")
    assert outcome(gd.train(from_run="../run", out="../branch")) == outcome("../named")
    Path("validation.jsonl").unlink()
    assert outcome(gd.resume("../run")) == outcome("../named")


def test_a_set_of_tables_with_unknown_columns_is_refused_with_them(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / f"{split}.csv", f"Frage,Antwort\nWer?,{split}\n")
    write(tmp_path / "notes.txt", "Notes.")
    with pytest.raises(gd.InputError, match="Frage"):
        gd.inspect_data(tmp_path)
    (file,) = Finder(Fields(text="Antwort")).find([str(tmp_path)])
    assert file.path.name == "train.csv"


def test_a_card_that_cannot_be_read_is_refused(tmp_path):
    write(tmp_path / "train.jsonl", content("train.jsonl"))
    write(tmp_path / "README.md", "---\nconfigs: [{\n---\n")
    with pytest.raises(gd.InputError, match=r"cannot read the subsets that .*README\.md lists"):
        Finder().find([str(tmp_path)])


@pytest.mark.parametrize(
    "pattern", ["*", "**", "**/*.txt", "*/*.txt", "a/**/c.*", "a/*", "a/**", "[ab].txt", "a"]
)
def test_a_pattern_matches_what_a_glob_of_the_disk_does(tmp_path, pattern):
    names = ["a.txt", "c.md", "a/c.txt", "a/b/c.txt", "b/a/c.md"]
    for name in names:
        write(tmp_path / name, "text")
    theirs = {Path(name).as_posix() for name in glob.glob(pattern, root_dir=tmp_path, recursive=True)}
    assert {name for name in names if matches(name, pattern)} == theirs & {*names}

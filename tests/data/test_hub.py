"""The real client, against a Hub of our own on this machine. It reads its settings at import, hence the process."""

import json
import shutil

import pytest

from tests.data.tools import jsonl
from tests.formats.hub import COMMIT, local_hub

FILES = {
    "README.md": "About this set.",
    "dataset_infos.json": "{}",
    **{
        f"data/{split}-00000.jsonl": jsonl({"text": f"{split} line {n}"} for n in range(9))
        for split in ("train", "test")
    },
}
PROGRAM = """
import json, pathlib
import gpudrop as gd

def texts(name):
    try:
        return [example.text.split()[0] for example in gd.inspect_data(name, examples=99).examples[::9]]
    except gd.InputError as error:
        return str(error)

whole = "hf://datasets/owner/open"
gd.train(pathlib.Path(whole), val=whole, out="run", model="reference", steps=2, stop_after=1, device="cpu")
names = ["open", "open/data/test-00000.jsonl", "open@main/data/*.jsonl", "open/none", "misspelt", "not-accepted", ""]
print(json.dumps({name: texts(f"hf://datasets/owner/{name}") for name in names}))
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with local_hub({name: text.encode() for name, text in FILES.items()}, folder) as python:
        yield folder, python, json.loads(python(PROGRAM))


def test_a_set_gives_its_training_split_and_a_path_or_a_glob_what_it_names(hub):
    found = hub[2]
    assert found["open"] == ["train"]
    assert found["open/data/test-00000.jsonl"] == ["test"]
    assert found["open@main/data/*.jsonl"] == ["test", "train"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("open/none", "there is no data in"),
        ("misspelt", "check the name"),
        ("not-accepted", "/datasets/owner/not-accepted and run `hf auth login`"),
        ("", "name a data set as hf://datasets/owner/name"),
    ],
)
def test_a_set_that_cannot_be_had_is_refused_with_the_remedy(hub, name, message):
    assert message in hub[2][name]


def test_a_run_records_the_revision_and_fetches_that_again_to_resume(hub):
    folder, python, _ = hub
    shutil.rmtree(folder / "home")
    python("import gpudrop as gd; gd.resume('run')")
    record = json.loads((folder / "run" / "run.json").read_text())
    assert record["flags"]["data"] == [f"hf://datasets/owner/open@{COMMIT}/data/train-00000.jsonl"]
    assert record["flags"]["val"] == f"hf://datasets/owner/open@{COMMIT}"
    assert record["recipe"]["data"]["validation"]["tokens"] == 9 * len("test line 0.")
    assert [resumption["drift"] for resumption in record["resumes"]] == [False]

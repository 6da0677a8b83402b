"""Runs that the first release began on data which today's code reads otherwise."""

import shutil

import pytest

import gpudrop as gd
from tests.data.tools import chat, jsonl, write
from tests.released.history import RELEASES
from tests.released.tools import journal, python

pytestmark = [pytest.mark.released, pytest.mark.usefixtures("_no_pictures")]

UNWEIGHTED = {"role": "assistant", "content": "Wrong.", "weight": 0}
CORRECTED = {
    "weights.jsonl": jsonl(
        {"messages": [*chat(f"{n}?", f"{n}!", "Eh?")["messages"], UNWEIGHTED]} for n in range(30)
    ),
    "table.csv": "prompt,completion\n" + "".join(f"{n} is, {n}\n" for n in range(200)),
    "ended.jsonl": jsonl({"text": f"Line {n} of all.<|endoftext|>"} for n in range(60)),
    "misnamed.txt": jsonl({"text": f"Line {n} of all."} for n in range(60)),
    # A new run on this one would be refused.
    "unsettled.jsonl": jsonl(
        {"prompt": f"{n} is", "completion": " odd", "system": "Say.", "image": "a"} for n in range(60)
    ),
}
FILES = CORRECTED | {"texts.jsonl": CORRECTED["misnamed.txt"]}
PROGRAM = """
import pathlib, sys
import gpudrop as gd

for path in map(pathlib.Path, sys.argv[1:]):
    settings = dict(model="bridge", context=64, batch=4, every=2, steps=9, keep=9, device="cpu")
    gd.train(path, out=path.with_suffix(".run"), stop_after=4, **settings)
"""


@pytest.fixture
def made(once, package_of):
    def make(folder):
        paths = [write(folder / name, text) for name, text in FILES.items()]
        python(package_of(RELEASES["0.1.0"]), folder, "-c", PROGRAM, *paths)

    return once("data", make)


@pytest.mark.parametrize("name", CORRECTED)
def test_it_is_told_so_and_goes_on_with_allow_drift(made, tmp_path, name):
    run = shutil.copytree((made / name).with_suffix(".run"), tmp_path / "run")
    with pytest.raises(gd.InputError, match=r"the data now gives different tokens .* --allow-drift"):
        gd.resume(run)
    gd.resume(run, allow_drift=True, stop_after=6)
    record = gd.resume(run).record
    assert [resumption.drift for resumption in record.resumes] == [True, False]
    assert gd.score(run, device="cpu").loss == journal(run)[-1]["val_loss"]
    assert gd.replay(run, 8).mismatch is None


def test_data_that_has_changed_is_refused_and_once_its_hash_is_known_even_as_drift(made, tmp_path):
    run = shutil.copytree(made / "texts.run", tmp_path / "run")
    other = write(tmp_path / "texts.jsonl", FILES["texts.jsonl"].replace("7", "8"))
    with pytest.raises(gd.InputError, match="or they have changed"):
        gd.resume(run, data=other)
    gd.resume(run, allow_drift=True, stop_after=5)
    with pytest.raises(gd.InputError, match="the data has changed"):
        gd.resume(run, data=other, allow_drift=True)

"""A user's program, which every release can run, in a folder that `cases.furnish` has filled.

Each case gets a stopped run with its model file and its exports, what was seen in them, and an unbroken run.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gpudrop as gd

FORK, STOP = 2, 3


def draw_nothing(*_, **__):
    """Stands in for `Figure.savefig`, since a run's picture takes longer than these runs do."""


def own_code(settings):
    """The keyword that opens a model of one's own, which the first release did not take."""
    return {"code": settings["code"]} if "code" in settings else {}


def given_again(settings, *, rewarded=True):
    """The keywords of all the code that a run needs to go on. A replay is not `rewarded`."""
    names = ["code", "objective", "reward"] if rewarded else ["code", "objective"]
    return {name: settings[name] for name in names if name in settings}


def score(model, settings, *, stored_split=False):
    """In float32, where a change of rounding stays far below 1e-4."""
    data = ["unseen.jsonl" if settings["data"] == "chats.jsonl" else "unseen.txt"]
    if stored_split and settings.get("val_fraction") != 0 and "reward" not in settings:
        data = []
    found = gd.score(model, *data, device=settings["device"], dtype="float32", **own_code(settings))
    return [found.loss, found.targets, found.bits_per_byte]


def sample(model, settings):
    options = {"chat": settings["data"] == "chats.jsonl", **own_code(settings)}
    return "".join(gd.sample(model, "the", max_tokens=8, temperature=0, device="cpu", **options))


def load(model, settings):
    return gd.load(model, device="cpu", **own_code(settings))


def weights(decoder):
    return {name: parameter.numpy() for name, parameter in decoder.parameters().items()}


def logits(decoder):
    return decoder.logits([list(range(3, 23))]).numpy()


def export_formats(settings):
    """The keywords of each export that a run has. No family of transformers has own code, or that mix of options."""
    if "code" in settings or "logit_cap" in settings.get("shape", {}):
        return {}
    if "lora" in settings:
        return {"transformers": {}, "peft": {"format": "peft"}}
    return {"transformers": {}}


class Kill(gd.Callback):
    """Keeps what a kill would leave of the unbroken run, when its journal is two lines ahead of its snapshot."""

    def __init__(self, folder):
        self.folder = folder

    def on_update(self, metrics):
        if metrics.step == STOP + 2:
            shutil.copytree(self.folder / "unbroken", self.folder / "stopped")


def train(folder, settings):
    """Makes both runs, and returns the stopped one."""
    settings = dict(settings)
    if settings.pop("killed", False):
        gd.train(out=folder / "unbroken", callbacks=[Kill(folder)], **settings)
        return folder / "stopped"
    if "tuned" in settings:
        changes = settings.pop("tuned")
        gd.train(out=folder / "parent", stop_after=FORK, **settings)
        settings |= changes | {"model": str(folder / "parent")}
    if "branch" in settings:
        changes = settings.pop("branch")
        settings = {"from_run": gd.train(out=folder / "parent", stop_after=FORK, **settings), **changes}
    gd.train(out=folder / "unbroken", **settings)
    gd.train(out=folder / "stopped", stop_after=STOP if "from_run" in settings else FORK, **settings)
    if "from_run" not in settings:  # so that its record has a resume
        gd.resume(folder / "stopped", stop_after=STOP, **given_again(settings))
    return folder / "stopped"


def store(folder, settings):
    run = train(folder, settings)
    decoder = load(run, settings)
    decoder.save(folder / "model")
    np.savez(folder / "weights.npz", **weights(decoder))
    np.save(folder / "logits.npy", logits(decoder))
    for name, options in export_formats(settings).items():
        gd.export(run, folder / name, **options)
    seen = {
        "package": gd.__file__,
        "validation": score(run, settings, stored_split=True),
        "unseen": score(run, settings),
        "sample": sample(run, settings),
    }
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    Figure.savefig = draw_nothing
    for name, settings in json.loads(Path("cases.json").read_text()).items():
        store(Path(name), settings)

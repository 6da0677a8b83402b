"""What the tests of runs share: small settings, and ways to read and to spoil a run's folder."""

import hashlib
import json
from pathlib import Path

import gpudrop as gd

BOOK = "".join(f"{n:03} is a café's line\n" for n in range(50)).encode()[:1000]
GROUPED = {
    "model": "reference",
    "device": "cpu",
    "context": 8,
    "batch": 2,
    "every": 2,
    "dropout": 0.25,
    "steps": 6,
    "val_fraction": 0.015,
}
SNAPSHOT_FILES = ("model.safetensors", "optimizer.safetensors", "state.json", "SHA256SUMS")


def flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def journal(run):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = Path(run, "metrics.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def column(run, name):
    return [line[name] for line in journal(run)]


def edit_journal(run, step, **changes):
    lines = [line | changes if line["step"] == step else line for line in journal(run)]
    Path(run, "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def snapshots(run):
    return sorted(int(path.name) for path in Path(run, "snapshots").glob("*") if path.name.isdigit())


def snapshot(run, step):
    return Path(run, "snapshots", f"{step:08}")


def outcome(run, ignoring=()):
    """Every journalled figure but the time, and the bytes of the last weights and moments."""
    lines = [{k: v for k, v in line.items() if k not in ("seconds", *ignoring)} for line in journal(run)]
    last = snapshot(run, lines[-1]["step"])
    return lines, [(last / name).read_bytes() for name in SNAPSHOT_FILES[:2]]


def contents(folder):
    """Every file but the lock, which the lock's library may or may not leave behind."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "run.lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def saved_fingerprint(run):
    return gd.fingerprint(gd.load(run, device="cpu").parameters())


def at(stored, place):
    """The part of some JSON at a place such as "recipe.model"."""
    for name in filter(None, place.split(".")):
        stored = stored[name]
    return stored


def edit_json(path, change):
    stored = json.loads(path.read_bytes())
    change(stored)
    path.write_text(json.dumps(stored))


def reseal(folder):
    """Make a snapshot's checksums fit its files again, so that a change gets past them."""
    lines = (f"{hashlib.sha256((folder / n).read_bytes()).hexdigest()}  {n}\n" for n in SNAPSHOT_FILES[:3])
    (folder / "SHA256SUMS").write_bytes("".join(lines).encode())


def crash():
    """As a second Ctrl-C does, it leaves a run without saving."""
    raise KeyboardInterrupt


class After(gd.Callback):
    """Does something when an update is in the journal."""

    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_update(self, metrics):
        if metrics.step == self._step:
            self._action()

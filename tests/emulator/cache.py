"""The one folder that holds everything the emulator keeps between processes."""

import hashlib
import os
import tempfile
from pathlib import Path

FOLDER_NAME = "gpudrop-emulator"
LOCATION_VARIABLE = "GPUDROP_EMULATOR_CACHE"


def user_cache():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def folder(name):
    # Exported, so that a child process with a cold cache of its own need not rebuild the emulator.
    root = os.environ.setdefault(LOCATION_VARIABLE, str(user_cache() / FOLDER_NAME))
    path = Path(root, name)
    path.mkdir(parents=True, exist_ok=True)
    return path


def separate_from_real_runs():
    """Moves the caches of the emulated program, so that a run on a real card never meets them."""
    os.environ["CUPY_CACHE_DIR"] = str(folder("cupy"))
    current = user_cache()
    if current.parts[-2:] != (FOLDER_NAME, "programs"):
        os.environ.setdefault("HF_HOME", str(current / "huggingface"))  # downloads can stay shared
        os.environ["XDG_CACHE_HOME"] = str(current / FOLDER_NAME / "programs")


def digest(*parts):
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:32]


def write_atomically(path, content):
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)

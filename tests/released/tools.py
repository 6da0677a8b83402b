"""What these tests share, above all a way to run a program under any commit's gpudrop."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.released.history import ROOT, git

# Earlier code gets today's emulated GPU, so that both are on the same card.
ON = {"cpu": [], "cuda": ["-m", "tests.emulator"]}


def python(package, folder, *words, launcher=()):
    """Runs Python in a folder, with the gpudrop in `package`, and returns what it prints. No real card is used."""
    path = os.pathsep.join(map(str, (package, ROOT)))
    ended = subprocess.run(
        [*launcher, sys.executable, *map(str, words)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,  # a launcher signals whole process groups
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def commit_all(root):
    """In a repository that a test has made. Returns the commit."""
    person = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    git("add", "--all", root=root)
    git(*person, "commit", "--allow-empty", "--message", "Change", root=root)
    return git("rev-parse", "HEAD", root=root).decode().strip()


def journal(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]

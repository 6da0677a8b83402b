"""What git knows: the releases, and the commit that brought each backend's arithmetic to its revision."""

import ast
import subprocess
from bisect import bisect_left
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Oldest first. A release adds its commit here, and cases for whatever it can store anew to `cases.py`.
RELEASES = {"0.1.0": "69f2827", "0.2.0": "8d3d39e"}
LAST = list(RELEASES)[-1]


def git(*words, root=ROOT):
    ended = subprocess.run(["git", *words], cwd=root, capture_output=True)
    assert ended.returncode == 0, f"git {' '.join(words)} failed: {ended.stderr.decode()}"
    return ended.stdout


@cache
def has_releases():
    """An archive or a shallow clone has none, and must still collect the other tests."""
    try:
        git("rev-list", "--no-walk", *RELEASES.values(), "--")
    except (AssertionError, FileNotFoundError):
        return False
    return True


def extract(commit, folder, *paths):
    subprocess.run(["tar", "-x", "-C", folder], input=git("archive", commit, *paths), check=True)


def files(commit, folder, suffix):
    """The text of each such file in a folder, by its path."""
    paths = git("ls-tree", "--name-only", commit, f"{folder}/").decode().splitlines()
    return {Path(path): git("show", f"{commit}:{path}").decode() for path in paths if path.endswith(suffix)}


@cache
def revisions(commit, root=ROOT):
    """`ARITHMETIC`, in whichever module it is, at a commit or, for None, in the working tree."""
    if commit == RELEASES["0.1.0"]:  # it had no revisions, and its arithmetic is the first
        return {"cpu": 1, "cuda": 1}
    tree = commit or "--untracked"
    [path] = git("grep", "-lEe", "^ARITHMETIC[ :]", tree, "--", "gpudrop", root=root).decode().splitlines()
    source = git("show", path, root=root) if commit else (root / path).read_bytes()
    [statement] = [one for one in ast.parse(source).body if ast.unparse(one).startswith("ARITHMETIC")]
    return ast.literal_eval(statement.value)


def raised_at(backend, since=RELEASES[LAST], root=ROOT):
    """The first commit, from `since` on, with the backend's revision of today. None if that is not committed yet."""
    today = revisions(None, root)[backend]
    assert today >= revisions(since, root)[backend], f"the revision of {backend} has fallen since {since}"
    later = git("rev-list", "--first-parent", "--reverse", f"{since}..HEAD", root=root).decode().split()
    commits = [since, *later]
    first = bisect_left(commits, today, key=lambda commit: revisions(commit, root)[backend])
    if first == len(commits):
        return None
    return commits[first]

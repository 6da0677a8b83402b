"""Data sets on the Hugging Face Hub, and what to say when the Hub does not give something."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from gpudrop.base.errors import InputError
from gpudrop.data.read import formats

# A `Path` makes one slash of the two, and on Windows turns them all round.
_ADDRESS = re.compile(
    r"hf://?datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?(/(?P<path>.*))?", re.ASCII
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_ABOUT_THE_DATA = re.compile(
    r"readme.*|licen[cs]e.*|dataset_(infos?|dict)\.json|state\.json|.*\.md|\..*", re.I
)

_log = logging.getLogger(__name__)


def is_address(name: str) -> bool:
    return name.startswith(("hf:/", "hf:\\"))


def fetch(address: str, splits: Sequence[str]) -> dict[str, Path]:
    """The files that an address names, each under an address that will always give the same one.

    Of a folder whose files are named by split, it takes the first of these `splits` that there is.
    """
    from huggingface_hub import dataset_info, hf_hub_download

    match = _parts(address)
    repository, revision, path = match["repository"], match["revision"], (match["path"] or "").strip("/")
    failure = f"the Hugging Face Hub did not give {address}"
    if _COMMIT.fullmatch(revision or "") and _is_data(path) and not re.search(r"[*?]", path):
        names = [path]  # as a run stores them, which needs no network while the file is in the cache
    else:
        with fetching(f"datasets/{repository}", failure):
            found = dataset_info(repository, revision=revision)
        revision = found.sha
        names = _chosen(sorted(file.rfilename for file in found.siblings or ()), path, splits, address)
    with fetching(f"datasets/{repository}", failure):
        return {
            f"hf://datasets/{repository}@{revision}/{name}": Path(
                hf_hub_download(repository, name, repo_type="dataset", revision=revision)
            )
            for name in names
        }


def pinned(address: str, fetched: str) -> str:
    """An address, at the revision of a file that was `fetched` by it."""
    asked, found = _parts(address), _parts(fetched)
    return f"hf://datasets/{found['repository']}@{found['revision']}/{asked['path'] or ''}".rstrip("/")


@contextmanager
def fetching(repository: str, failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # those of the client's HTTP library come through as they are
        raise InputError(f"{failure}: {_remedy(repository, error)}") from error


def _parts(address: str) -> re.Match[str]:
    match = _ADDRESS.fullmatch(address.replace("\\", "/"))
    if match is None:
        raise InputError(f"name a data set as hf://datasets/owner/name[@revision][/path], not {address}")
    return match


def _chosen(names: list[str], path: str, splits: Sequence[str], address: str) -> list[str]:
    matched = [name for name in names if name == path or fnmatchcase(name, path)]
    if matched:
        return matched
    inside = [name for name in names if _is_data(name) and PurePosixPath(name).is_relative_to(path)]
    if not inside:
        raise InputError(f"there is no data in {address}")
    for split in splits:
        chosen = [name for name in inside if split in re.split("[^a-z]", name.removeprefix(path).lower())]
        if chosen:
            others = sorted({*inside} - {*chosen})
            if others:
                hint = "files of other splits in %s are left out: %d, such as %s"
                _log.warning(hint, address, len(others), others[0])
            return chosen
    return inside


def _is_data(name: str) -> bool:
    known = formats.suffix(Path(name)) in (*formats.DATA, *formats.TABLES, *formats.COLUMNAR)
    return known and not _ABOUT_THE_DATA.fullmatch(Path(name).name)


def _remedy(repository: str, error: BaseException) -> str:
    """The client wraps some refusals in an error that blames the connection, so its cause is looked at too."""
    from huggingface_hub import constants, errors

    for one in (error, error.__cause__):
        forbidden = isinstance(one, errors.HfHubHTTPError) and getattr(one.response, "status_code", 0) == 403
        if forbidden or isinstance(one, errors.GatedRepoError):
            return (
                f"access is refused. If it is gated, accept its licence at {constants.ENDPOINT}/{repository} "
                "and run `hf auth login`, or set HF_TOKEN, with a token that may read gated repositories"
            )
        if isinstance(one, errors.RepositoryNotFoundError):
            return "check the name, or if it is private run `hf auth login`"
    return next(filter(None, str(error).splitlines()), type(error).__name__)

"""Data sets on the Hugging Face Hub, and what to say when the Hub does not give something."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rich import filesize

from gpudrop.base.errors import InputError
from gpudrop.data.read import formats
from gpudrop.data.read.sets import CARD, DataSet, matches, no_data

# A `Path` makes one slash of the two, and on Windows turns them all round.
_ADDRESS = re.compile(
    r"hf://?datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(@(?P<revision>refs/(convert|pr)/\w+|[\w.-]+))?(/(?P<path>.*))?",
    re.ASCII,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_WILDCARD = re.compile(r"[*?[]")

_log = logging.getLogger(__name__)


def is_address(name: str) -> bool:
    return name.startswith(("hf:/", "hf:\\"))


class Listing:
    """What an address names: a file or the files of a glob, or else a folder, which is a `data_set`."""

    def __init__(self, address: str) -> None:
        from huggingface_hub import dataset_info

        match = _parts(address)
        self._address, self._repository, self._revision = address, match["repository"], match["revision"]
        self._path, self._folder = (match["path"] or "").strip("/"), ""
        self.data_set: DataSet | None = None
        self._sizes = {self._path: 0}
        # As a run stores its files, which needs no network while they are in the cache.
        is_pinned = bool(_COMMIT.fullmatch(self._revision or ""))
        if is_pinned and self._path and self._is_cached(self._path):
            return
        with self._fetching():
            if not is_pinned:
                self._revision = dataset_info(self._repository, revision=self._revision, expand=["sha"]).sha
            self._sizes = self._named()
            is_folder = not self._sizes and not _WILDCARD.search(self._path)
            if is_folder:
                self._sizes = self._tree(self._path, recursive=True)
        if not self._sizes:
            raise no_data(address)
        if is_folder:
            self._folder = f"{self._path}/".lstrip("/")
            sizes = {name.removeprefix(self._folder): size for name, size in self._sizes.items()}
            card = ""
            if CARD in sizes:
                card = self._download(self._folder + CARD).read_text("utf-8-sig", errors="replace")
            self.data_set = DataSet(address.replace("hf:/d", "hf://d", 1).rstrip("/"), sizes, _is_data, card)

    def fetch(self, kinds: Sequence[str]) -> dict[str, Path]:
        """Each file under an address that will always give the same one. Of a data set, a split of these `kinds`."""
        names = sorted(self._sizes)
        if self.data_set is not None:
            names = [self._folder + name for name in self.data_set.files(kinds)]
        lacking = [name for name in names if not self._is_cached(name)]
        if lacking:
            size = filesize.decimal(sum(self._sizes[name] for name in lacking))
            _log.warning("%s will be downloaded for %s; files: %d", size, self._address, len(lacking))
        return {
            f"hf://datasets/{self._repository}@{self._revision}/{name}": self._download(name)
            for name in names
        }

    def _named(self) -> dict[str, int]:
        """It lists no more than it must, as a repository may have a million files."""
        if not self._path:
            return {}
        folder = _WILDCARD.split(self._path)[0].rpartition("/")[0]
        pattern = self._path.removeprefix(folder).lstrip("/")
        listed = self._tree(folder, recursive="/" in pattern or "**" in pattern)
        if self._path in listed:
            return {self._path: listed[self._path]}
        return {name: size for name, size in listed.items() if matches(name, self._path)}

    def _tree(self, folder: str, *, recursive: bool) -> dict[str, int]:
        """Its files but the hidden ones, with their sizes."""
        from huggingface_hub import errors, hf_api, list_repo_tree

        entries = list_repo_tree(
            self._repository,
            folder or None,
            recursive=recursive,
            revision=self._revision,
            repo_type="dataset",
        )
        try:
            files = [entry for entry in entries if isinstance(entry, hf_api.RepoFile)]
        except errors.EntryNotFoundError:
            return {}
        return {file.path: file.size for file in files if "/." not in f"/{file.path}"}

    def _is_cached(self, name: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self._repository, name, revision=self._revision, repo_type="dataset")
        return isinstance(found, str)

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        with self._fetching():
            return Path(hf_hub_download(self._repository, name, repo_type="dataset", revision=self._revision))

    def _fetching(self) -> AbstractContextManager[None]:
        return fetching(f"datasets/{self._repository}", f"the Hugging Face Hub did not give {self._address}")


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
    match = _ADDRESS.fullmatch(address.replace("\\", "/").replace("%2F", "/"))
    if match is None:
        raise InputError(f"name a data set as hf://datasets/owner/name[@revision][/path], not {address}")
    return match


def _is_data(name: str) -> bool:
    return formats.suffix(Path(name)) in (*formats.DATA, *formats.TABLES, *formats.COLUMNAR)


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

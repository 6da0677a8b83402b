"""Which of a folder's files are data, and of which split. One rule serves this machine and the Hub.

A card may list subsets and their splits. Without one the names of files and folders tell, as `train.jsonl` does.
"""

import logging
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from gpudrop.base.errors import InputError
from gpudrop.base.shell import quoted
from gpudrop.data.read import formats

TRAINING = ("train",)
VALIDATION = ("validation", "test")
CARD = "README.md"

_KINDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "evaluation", "eval"), "test"),
}
_SHARD = re.compile(r"[-_.]\d+-of-\d+.*")
_SAVED_SPLITS = (
    "dataset_dict.json"  # `save_to_disk` of the library datasets leaves it beside a folder for each
)
_RECORDS = (*formats.JSON, *formats.TABLES, *formats.COLUMNAR)
_METADATA = (_SAVED_SPLITS, "dataset_info.json", "dataset_infos.json", "state.json")
_ABOUT = re.compile(
    r"(readme|licen[cs]e|changelog|citation|contributing|requirements)(\.(md|rst|txt))?", re.I
)
_CODE = re.compile(
    r"\.(py|ipynb|[jt]sx?|[ch](pp)?|cc|cu|cs|go|rs|java|kt|scala|swift|rb|php|lua|jl|r|hs|sh|sql|tex|html?|css)"
)
_CHOICES_SHOWN = 20

_log = logging.getLogger(__name__)


class _Split(NamedTuple):
    name: str
    files: list[str]

    @property
    def kind(self) -> str | None:
        return _kind(self.name)


class _Name(NamedTuple):
    """What a file's path says: the `subset` is the folder that holds the file or folder that names the `split`."""

    subset: str
    split: str
    format: str


class _Listed(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str | int = "default"
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str | _Listed] | None = None


class DataSet:
    """The files of a folder, with their `sizes`, by their paths within it. A `card` is the text of its README."""

    def __init__(
        self, place: str, sizes: Mapping[str, int], is_data: Callable[[str], bool], card: str
    ) -> None:
        self._place, self._sizes = place, sizes
        names = sorted(sizes, key=lambda name: name.split("/"))
        names = [name for name in names if _file_name(name) not in _METADATA]
        found = {name for name in names if is_data(name)}
        tables = {name for name in names if _suffix(name) in formats.TABLES} - found
        if self._size(tables) > self._size(name for name in found if not _ABOUT.fullmatch(name)):
            found |= tables  # they are what was meant, and will be refused with their columns
        has_records = any(_suffix(name) in _RECORDS for name in found)
        # Among other prose, a README deeper down is one more text.
        about = {name for name in names if _ABOUT.fullmatch(_file_name(name) if has_records else name)}
        self._data = [name for name in names if name in found and name not in about]
        self._splits = self._by_card(_configs(card, f"{place}/{CARD}")) or self._by_names(self._data)

        others = sorted({*names} - found - about)
        if not has_records or len(self._splits) < 2:
            self._check_the_others(others, has_records)
        if not has_records:
            others = sorted({*others, *about})
        if others:
            hint = "files of other kinds in %s are left out: %d, such as %s"
            _log.warning(hint, place, len(others), others[0])

    @property
    def has_validation(self) -> bool:
        """Whether it has a split to validate on beside the one to train on. A test split is for the very end."""
        kinds = [split.kind for split in self._splits]
        return "train" in kinds and kinds.count("validation") == 1

    def files(self, kinds: Sequence[str]) -> list[str]:
        """Those of its only split, or of the first of these `kinds` that it has."""
        choices = self._splits
        for kind in reversed(kinds):
            choices = [split for split in self._splits if split.kind == kind] or choices
        if len(choices) > 1:
            raise self._choose("splits", (self._naming(split.files) for split in choices))
        others = [split.name for split in self._splits if split is not choices[0]]
        if others and kinds == TRAINING:
            hint = "of the splits in %s, %s is trained on, and not %s"
            _log.warning(hint, self._place, choices[0].name, " or ".join(others))
        elif others:
            _log.warning("of the splits in %s, %s is used", self._place, choices[0].name)
        return choices[0].files

    def _check_the_others(self, others: list[str], has_records: bool) -> None:
        """A few texts among much code are not what was meant."""
        code = [name for name in others if _CODE.fullmatch(_suffix(name))]
        outnumbers = len(code) > len(self._data) and not has_records
        if self._data and self._size(code) <= self._size(self._data) and not outnumbers:
            return
        endings = Counter(filter(None, (PurePosixPath(name).suffix for name in code or others)))
        if not endings:
            raise no_data(self._place)
        ((ending, count),) = endings.most_common(1)
        refusal = (
            f"{self._place} holds mostly {ending} files ({count:,}), which a folder does not give; "
            f"to take them, name {self._quoted(f'**/*{ending}')}"
        )
        if self._data:
            refusal += f", or for the rest {self._naming(_trained(self._splits))}"
        raise InputError(refusal)

    def _by_card(self, configs: list[_Config]) -> list[_Split]:
        """A subset that was not downloaded is no choice."""
        subsets = [(config, self._listed(config)) for config in configs]
        subsets = [(config, splits) for config, splits in subsets if splits]
        for config, splits in subsets:
            if config.default or config.config_name == "default" or len(subsets) == 1:
                if len(subsets) > 1:
                    _log.warning(
                        "of the subsets of %s, its default is read: %s", self._place, config.config_name
                    )
                return splits
        if subsets:
            raise self._choose("subsets", (self._naming_a_subset(splits) for _, splits in subsets))
        return []

    def _listed(self, config: _Config) -> list[_Split]:
        def matching(patterns: str | list[str]) -> list[str]:
            if isinstance(patterns, str):
                patterns = [patterns]
            patterns = [PurePosixPath(config.data_dir, pattern).as_posix() for pattern in patterns]
            return [name for name in self._data if any(matches(name, pattern) for pattern in patterns)]

        if config.data_files is None:
            return self._by_names(matching("**"))
        entries = config.data_files
        if isinstance(entries, str):
            entries = [entries]
        splits = [_Split("train", matching([one for one in entries if isinstance(one, str)]))]
        splits += [_Split(one.split, matching(one.path)) for one in entries if isinstance(one, _Listed)]
        splits = [split for split in splits if split.files]
        if any(split.name == "train" for split in splits):  # so the card has said which is meant
            return [split for split in splits if split.name == "train" or split.kind != "train"]
        return splits

    def _by_names(self, names: list[str]) -> list[_Split]:
        groups, rest = self._grouped(names)
        subsets = sorted({name.subset for name in groups if _kind(name.split) == "train"})
        if "default" in subsets and len(subsets) > 1:
            _log.warning("of the subsets of %s, its default is read", self._place)
            return self._by_names([name for name in names if name.startswith("default/")])
        splits = {name: _Split(name.split, files) for name, files in groups.items()}
        if len(subsets) > 1:
            parts = ([split for name, split in splits.items() if name.subset == subset] for subset in subsets)
            raise self._choose("subsets", map(self._naming_a_subset, parts))
        if not rest:
            return list(splits.values())
        if not subsets:
            return [_Split("train", rest), *splits.values()]

        (subset,) = subsets
        trained = [split for split in splits.values() if split.kind == "train"]
        if self._is_saved(subset):  # which is known to be whole, so the rest are the user's own
            trained[0].files.extend(rest)
            trained[0].files.sort(key=lambda name: name.split("/"))
            return list(splits.values())
        notes = {*formats.TEXT, ".json"} - {_suffix(name) for split in trained for name in split.files}
        for name in rest:
            if _suffix(name) not in notes or not PurePosixPath(subset).is_relative_to(
                PurePosixPath(name).parent
            ):
                choices = [*(split.files for split in trained), rest]
                raise self._choose(
                    "parts, not all of which are named for a split", map(self._naming, choices)
                )
        _log.warning("files of no split in %s are left out: %d, such as %s", self._place, len(rest), rest[0])
        return list(splits.values())

    def _grouped(self, names: list[str]) -> tuple[dict[_Name, list[str]], list[str]]:
        """The files that are named for a split, and the rest. Among many texts, a few such names are chance."""
        said = {name: self._said_by(name) for name in names}
        named = [name for name, one in said.items() if one and _kind(one.split)]
        if 2 * len(named) < len(names) and all(_suffix(name) in formats.TEXT for name in named):
            return {}, names
        subsets = {one.subset for one in said.values() if one and _kind(one.split) == "train"}
        groups, rest = defaultdict(list), []
        for name, one in said.items():
            if one and (_kind(one.split) or one.subset in subsets):
                groups[one].append(name)
            else:
                rest.append(name)
        return groups, rest

    def _said_by(self, name: str) -> _Name | None:
        """A saved set's folders and a numbered shard name a split even if it is of no usual kind."""
        *folders, file = name.split("/")
        for depth, folder in enumerate(folders):
            above = "/".join(folders[:depth])
            if _kind(folder) or self._is_saved(above):
                return _Name(above, _without_numbers(folder), "")
        suffix = _suffix(name)
        stem = file.lower().rpartition(suffix)[0]
        if suffix not in (".md", ".rst") and (_kind(stem) or _SHARD.search(stem)):
            return _Name("/".join(folders), _without_numbers(stem), suffix)
        return None

    def _is_saved(self, folder: str) -> bool:
        return PurePosixPath(folder, _SAVED_SPLITS).as_posix() in self._sizes

    def _choose(self, what: str, choices: Iterable[str]) -> InputError:
        lines = "".join(f"\n  {choice}" for choice in _some(choices))
        return InputError(
            f"{self._place} has several {what}; name the one that you mean, or more than one:{lines}"
        )

    def _naming_a_subset(self, splits: list[_Split]) -> str:
        """Its folder if it has one to itself, and else what it trains on."""
        files = {name for split in splits for name in split.files}
        folder = posixpath.commonpath([posixpath.dirname(name) for name in files])
        if {name for name in self._data if name.startswith(f"{folder}/")} == files:
            return self._quoted(folder)
        return self._naming(_trained(splits))

    def _naming(self, files: list[str]) -> str:
        """Arguments that take these files and no others."""
        start = os.path.commonprefix(files)  # noqa: RUF071
        endings = {PurePosixPath(name).suffix for name in files}
        folder = start[: start.rfind("/") + 1]
        for beginning in (f"{start.rstrip('0123456789')}*", f"{folder}**/*"):
            patterns = [beginning + ending for ending in sorted(endings)]
            taken = {name for name in self._sizes if any(matches(name, pattern) for pattern in patterns)}
            if len(files) > 1 and taken == {*files}:
                return " ".join(map(self._quoted, patterns))
        return " ".join(_some(map(self._quoted, files)))

    def _size(self, names: Iterable[str]) -> int:
        return sum(self._sizes[name] for name in names)

    def _quoted(self, within: str) -> str:
        return quoted(f"{self._place}/{within}")


def no_data(place: object) -> InputError:
    return InputError(
        f"there is no data in {place}: a folder gives its {', '.join(formats.DATA)} files and its tables, "
        "and a glob such as 'src/**/*.py' any that it matches"
    )


def matches(name: str, pattern: str) -> bool:
    """As a glob does: `*` stays within a folder's name, and `**` stands for any number of folders."""
    first, more, rest = pattern.partition("/")
    part, deeper, below = name.partition("/")
    if first == "**":
        return not more or matches(name, rest) or (bool(deeper) and matches(below, pattern))
    if not fnmatchcase(part, first) or more != deeper:
        return False
    return not more or matches(below, rest)


def _configs(card: str, where: str) -> list[_Config]:
    """Older cards list only the names of their subsets, which say nothing of files."""
    if not card.lstrip().startswith("---") or not re.search(r"^configs:", card, re.MULTILINE):
        return []
    from huggingface_hub import RepoCard

    try:
        listed = msgspec.convert(RepoCard(card).data.get("configs") or [], list[str | _Config])
    except Exception as error:  # those of its YAML library come through as they are
        raise InputError(f"cannot read the subsets that {where} lists: {error}") from None
    return [config for config in listed if isinstance(config, _Config)]


def _trained(splits: list[_Split]) -> list[str]:
    return next((split for split in splits if split.kind == "train"), splits[0]).files


def _some(items: Iterable[str]) -> list[str]:
    listed = list(items)
    if len(listed) > _CHOICES_SHOWN:
        listed[_CHOICES_SHOWN:] = [f"and {len(listed) - _CHOICES_SHOWN:,} more"]
    return listed


def _kind(name: str) -> str | None:
    """A name with a space is a title, such as that of a book."""
    if " " in name:
        return None
    return next((_KINDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _KINDS), None)


def _without_numbers(name: str) -> str:
    """What the shards of one split have in common."""
    words = re.findall(r"[^\W\d_]+", _SHARD.sub("", name.lower()))
    return "_".join(word for word in words if word not in ("part", "shard", "chunk"))


def _file_name(name: str) -> str:
    return name.rpartition("/")[2]


def _suffix(name: str) -> str:
    return formats.suffix(Path(name))

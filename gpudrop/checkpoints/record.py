"""What a run is: the record that `run.json` holds."""

from pathlib import Path
from typing import Any

import msgspec

from gpudrop.base.checks import flag
from gpudrop.base.disk import encode_json, read_json, write_whole
from gpudrop.base.records import Difference, Json, Strict, blaming, decode, differences
from gpudrop.checkpoints.migrations import VERSION, record_of_today
from gpudrop.data.order import Place
from gpudrop.data.splits import Source, Split
from gpudrop.data.tokenize.tokenizer import Description
from gpudrop.flags import FLAGS, Settings
from gpudrop.model.architecture import Adaptation, Base
from gpudrop.model.code import Stamp
from gpudrop.model.config import DecoderConfig
from gpudrop.training.recipe import Parent, Recipe

Environment = dict[str, str]

_FLAGS_BY_PLACE = {row.place: flag(name) for name, row in FLAGS.items() if row.place}
_PARTS = {
    "model.config.": "the model's ",
    "model.code.": "the code's ",
    "model.base.": "the first weights' ",
    "model.adaptation.adapter.": "the adapter's ",
    "model.adaptation.": "the adapter's ",
    "data.tokenizer.": "the tokenizer's ",
    "data.training.": "the training data's ",
    "data.validation.": "the validation data's ",
    "parent.": "the parent's ",
}


class Resumption(Strict, frozen=True):
    """The run went on after update `step`. `drift` says that the environment may give other bits than before."""

    step: int
    drift: bool
    environment: Environment


class Record(Strict, frozen=True, kw_only=True):
    """The `identity` is made when the run begins, and then only carried. `flags` are those that the recipe lacks."""

    version: int = VERSION
    identity: str
    recipe: Recipe
    flags: dict[str, Any]
    sources: tuple[Source, ...]
    environment: Environment
    resumes: tuple[Resumption, ...] = ()

    @property
    def settings(self) -> Settings:
        """Its flags, with the choices that were made for it."""
        placed: Json = {name: self.recipe.at(row.place) for name, row in FLAGS.items() if row.place}
        return Settings.of(**self.flags | placed)

    def environment_of(self, step: int) -> Environment:
        """Where an update was made."""
        for resumption in reversed(self.resumes):
            if resumption.step < step:
                return resumption.environment
        return self.environment

    def device_of(self, step: int) -> str:
        """The `--device` for the kind that made an update, or failing a GPU the CPU."""
        if self.environment_of(step).get("backend") == "cuda":
            return "auto"
        return "cpu"

    def resumed(
        self, step: int, settings: Settings, sources: tuple[Source, ...], environment: Environment
    ) -> "Record":
        """The record of the run as it goes on after update `step`. Resumes whose work was lost are forgotten."""
        resumes = [resumption for resumption in self.resumes if resumption.step < step]
        resumes.append(
            Resumption(step, bool(drift_between(self.environment_of(step), environment)), environment)
        )
        return msgspec.structs.replace(
            self, flags=settings.unplaced(), sources=sources, resumes=tuple(resumes)
        )

    # The rest are short names for its parts.

    @property
    def config(self) -> DecoderConfig:
        return self.recipe.model.config

    @property
    def code(self) -> Stamp | None:
        return self.recipe.model.code

    @property
    def base(self) -> Base | None:
        return self.recipe.model.base

    @property
    def adaptation(self) -> Adaptation | None:
        return self.recipe.model.adaptation

    @property
    def selects_targets(self) -> bool:
        """Whether only the tokens with a target go through the head, as they do in every run."""
        return True

    @property
    def tokenizer(self) -> Description:
        return self.recipe.data.tokenizer

    @property
    def training(self) -> Split:
        return self.recipe.data.training

    @property
    def validation(self) -> Split | None:
        return self.recipe.data.validation

    @property
    def reading(self) -> int:
        return self.recipe.data.reading

    @property
    def parent(self) -> Parent | None:
        return self.recipe.parent

    @property
    def start(self) -> Place:
        return self.recipe.start

    @property
    def steps(self) -> int:
        return self.recipe.schedule.steps

    @property
    def dropout(self) -> dict[str, str | int]:
        return self.recipe.dropout.policy(self.recipe.seed).facts

    @property
    def packing(self) -> str:
        return self.environment["packing"]


def read_record(path: Path) -> Record:
    stored = read_json(path, Json)
    with blaming(path):
        record = decode(record_of_today(stored), Record)
        _ = record.settings  # which checks each value as a flag's is
    return record


def write_record(path: Path, record: Record) -> None:
    write_whole(path, encode_json(record))


def described(recipe: Recipe) -> dict[str, object]:
    """Its facts, by the names that a person knows."""
    return {_in_words(place): value for place, value in recipe.facts().items()}


def drift_between(then: Environment, now: Environment) -> list[Difference]:
    """The differences that may move a bit. gpudrop's version is not one: it is recorded for people to read."""
    found = [one for one in differences(then, now) if one.name != "gpudrop"]
    return [one for one in found if None not in one] or found  # another device has other libraries altogether


def _in_words(place: str) -> str:
    if place in _FLAGS_BY_PLACE:
        return _FLAGS_BY_PLACE[place]
    for part, words in _PARTS.items():
        if place.startswith(part):
            return words + place.removeprefix(part).replace("identity", "hash")
    return place

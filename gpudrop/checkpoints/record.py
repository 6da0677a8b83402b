"""What a run is: the record that `run.json` holds."""

from __future__ import annotations

import msgspec
from msgspec.structs import asdict, replace

from gpudrop.base.checks import flag
from gpudrop.base.records import Difference, Strict, differences, digest
from gpudrop.data.corpus import Corpus
from gpudrop.data.order import Place
from gpudrop.data.packing import Packing
from gpudrop.data.tokenize.tokenizer import Description
from gpudrop.flags import CHANGEABLE, LORA, PATHS, SITES, Settings
from gpudrop.model.code import Stamp
from gpudrop.model.config import DecoderConfig
from gpudrop.model.files import Adaptation, Base

Environment = dict[str, str]
Facts = dict[str, str | int | float | bool | None]

FORK = "the fork"
READ_ANEW = (
    "data"  # in an environment: the training split, if it is no longer the one that the run began with
)


class Split(Strict, frozen=True):
    tokens: int
    identity: str

    @classmethod
    def of(cls, corpus: Corpus) -> Split:
        return cls(len(corpus), corpus.identity)

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens with hash {self.identity}"


class Source(Strict, frozen=True):
    """One file of the data. Its name is only for people to read."""

    name: str
    content: Split


class Resumption(Strict, frozen=True):
    """The run went on after update `step`. `drift` says that the environment may give other bits than before."""

    step: int
    drift: bool
    environment: Environment


class Parent(Strict, frozen=True, kw_only=True):
    """The run that a branch goes on from, and a hash of the `snapshot` that it took."""

    address: str
    identity: str
    snapshot: str
    start: Place
    same_validation: bool  # whether their validation losses compare

    def __str__(self) -> str:
        start = self.start
        return (
            f"update {start.updates:,} of the run {self.identity}, "
            f"at row {start.window + 1:,} of epoch {start.epoch + 1:,}"
        )


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """Its `version` covers the settings and every other file of the run."""

    version: int
    identity: str = ""
    settings: Settings
    config: DecoderConfig
    code: Stamp | None = None
    dropout: dict[str, str | int]
    parent: Parent | None = None
    base: Base | None = None
    adaptation: Adaptation | None = None
    selects_targets: bool = False
    tokenizer: Description
    sources: tuple[Source, ...]
    training: Split
    validation: Split | None
    reading: int  # the revision of the rules by which files become tokens
    packing: Packing
    environment: Environment
    resumes: tuple[Resumption, ...] = ()

    @property
    def start(self) -> Place:
        """Where its own updates begin."""
        return self.parent.start if self.parent else Place()

    def identified(self) -> Record:
        return replace(self, identity=digest(self.fixed()))

    def fixed(self) -> Facts:
        """All that is settled when a run starts, by the names that a person knows."""
        settings, tokenizer = asdict(self.settings), msgspec.to_builtins(self.tokenizer)
        del settings["shape"]  # the model's own facts hold it
        # What version 1 lacked shows only where it is used, so that the same run keeps the same identity.
        later = {
            flag("freeze"): " ".join(settings.pop("freeze") or ()),
            **{
                flag(name): settings.pop(name)
                for name in ("prompt_field", "completion_field", "encoding", *LORA, *SITES)
            },
            flag("optimizer"): (kind := settings.pop("optimizer")) != "adamw" and kind,
            flag("momentum"): (momentum := settings.pop("momentum")) is not None and str(momentum),
            flag("schedule"): (shape := settings.pop("schedule")) != "cosine" and shape,
            FORK: self.parent and str(self.parent),
            "the adapter": self.adaptation and _described(self.adaptation),
            "the head's tokens": self.selects_targets and "those with a target",
            "the packing": None if self.packing == Packing.IN_ORDER else self.packing.value,
            "the code's hash": self.code.hash if self.code else None,
        }
        model = {name: str(v) if isinstance(v, list) else v for name, v in self.config.record().items()}
        if isinstance(scaling := model.get("rope_scaling"), dict):
            model["rope_scaling"] = (
                f"RopeScaling({', '.join(f'{name}={v!r}' for name, v in scaling.items())})"
            )
        return {
            **{flag(name): value for name, value in settings.items() if name not in (*PATHS, *CHANGEABLE)},
            **{f"the model's {name}": value for name, value in model.items()},
            **{f"dropout's {name}": value for name, value in self.dropout.items()},
            **{name: fact for name, fact in later.items() if fact},
            "the first weights' hash": None if self.base is None else self.base.identity,
            "the tokenizer's kind": self.tokenizer.kind,
            "the tokenizer's hash": digest(tokenizer) if len(tokenizer) > 1 else None,
            "the training data": str(self.training),
            "the validation data": None if self.validation is None else str(self.validation),
        }

    def read_anew(self, first: Record) -> Record:
        """This record as the `first` one of its run, whose files now give other tokens. That is a matter of drift."""
        now = {} if self.training == first.training else {READ_ANEW: str(self.training)}
        return replace(
            self,
            settings=replace(self.settings, batch=first.settings.batch),
            sources=first.sources,
            training=first.training,
            environment=self.environment | now,
        )

    def environment_of(self, step: int) -> Environment:
        """Where an update was made."""
        later = [resumption.environment for resumption in self.resumes if resumption.step < step]
        return later[-1] if later else self.environment

    def device_of(self, step: int) -> str:
        """The `--device` for the kind that made an update, or failing a GPU the CPU."""
        return "auto" if self.environment_of(step).get("backend") == "cuda" else "cpu"

    def resumed(self, step: int, settings: Settings, environment: Environment) -> Record:
        """The record of the run as it goes on after update `step`. Resumes whose work was lost are forgotten."""
        earlier = [resumption for resumption in self.resumes if resumption.step < step]
        latest = Resumption(step, bool(drift_between(self.environment_of(step), environment)), environment)
        return replace(self, settings=settings, resumes=(*earlier, latest))


def _described(adapted: Adaptation) -> str:
    adapter = ", ".join(f"{name} {value}" for name, value in adapted.adapter.record().items())
    return f"{adapter}{' in NF4' * bool(adapted.quantization)} on {adapted.base and adapted.base.identity}"


def drift_between(then: Environment, now: Environment) -> list[Difference]:
    """The differences that may move a bit. gpudrop's version is not one: it is recorded for people to read."""
    found = [one for one in differences(then, now) if one.name != "gpudrop"]
    return [one for one in found if None not in one] or found  # another device has other libraries altogether

"""The `run.json` and `state.json` of earlier versions, brought to today's as they are read.

Nothing else knows of those versions. This works on plain JSON, with tables of its own, so that it stays right whatever
becomes of the flags and the structs.
"""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpudrop.base.errors import InputError
from gpudrop.base.records import Json, digest, version_of

VERSION = 3

# Where the recipe has the settings of versions 1 and 2.
_PLACES = {
    "model": {"dtype": "dtype", "freeze": "freeze"},
    "data": {
        name: name for name in ("text_field", "prompt_field", "completion_field", "encoding", "val_fraction")
    },
    "batching": {name: name for name in ("batch", "every", "lanes")},
    "optimizer": {"kind": "optimizer"}
    | {name: name for name in ("beta1", "beta2", "momentum", "weight_decay", "clip")},
    "schedule": {"kind": "schedule"} | {name: name for name in ("steps", "lr", "min_lr", "warmup")},
    "dropout": {"residual": "dropout", "attention": "attention_dropout", "embedding": "embedding_dropout"},
}
# What version 1 had in place of the later settings, and what the snapshots of both left unsaid.
_UNSAID: Json = {
    **dict.fromkeys(("freeze", "text_field", "prompt_field", "completion_field", "encoding", "momentum")),
    "optimizer": "adamw",
    "schedule": "cosine",
    "attention_dropout": 0.0,
    "embedding_dropout": 0.0,
}
_HELD_BY_THE_MODEL = ("context", "lora", "lora_alpha", "lora_dropout")


def record_of_today(stored: Json) -> Json:
    """The identity is kept as it is, since snapshots, tickets and branches carry it."""
    version = version_of(stored, VERSION)
    with _as_damage():
        if version == 1:
            stored = _record_from_1(stored)
        if version <= 2:
            stored = _record_from_2(stored)
    return stored


def state_of_today(stored: Json, recipe: Json) -> Json:
    """`recipe` is the one that the run has now. Before version 3 a state had no version."""
    if "version" in stored:
        version_of(stored, VERSION)
        return stored
    with _as_damage():
        state = {
            name: stored[name] for name in stored.keys() - {"record", "settings", "data", "updates_remaining"}
        }
        (optimizer,) = state.pop("optimizers")
        state["optimizer"] = {"steps": optimizer["steps"], "powers": optimizer["powers"]}
        return state | {"version": VERSION, "recipe": _recipe_then(stored["record"], recipe)}


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"it is damaged ({type(error).__name__}: {error})") from error


def _record_from_1(record: Json) -> Json:
    """Version 1 had no code, adapters or branches, and its arithmetic was the first."""
    first = {"arithmetic": "revision 1"}
    return {
        **dict.fromkeys(("base", "code", "parent", "adaptation")),
        **record,
        "settings": _UNSAID | record["settings"],
        "reading": 1,
        "packing": "in order",
        "environment": first | record["environment"],
        "resumes": [one | {"environment": first | one["environment"]} for one in record.get("resumes", [])],
    }


def _record_from_2(record: Json) -> Json:
    """What is not known here is left where it was, to be refused."""
    record = copy.deepcopy(record)
    settings, packing = record.pop("settings"), record.pop("packing")
    del record["dropout"]  # which only restated the settings
    record.pop("selects_targets", None)  # a matter of the arithmetic, whose revision has risen since
    recipe: Json = {part: {} for part in _PLACES} | {"parent": record.pop("parent")}
    _move_settings(settings, recipe)
    for name in ("config", "code", "base", "adaptation"):
        recipe["model"][name] = record.pop(name)
    for name in ("tokenizer", "reading", "training", "validation"):
        recipe["data"][name] = record.pop(name)

    if "template" in (recipe["data"]["tokenizer"].get("conventions") or ()):
        recipe["data"]["ignore"] = ["dropped"]  # what a template dropped was not refused

    if recipe["data"]["validation"] is None:
        recipe["data"]["held_out"] = "nothing"
    elif settings["val"] is None:
        recipe["data"]["held_out"] = "tail"
    else:
        recipe["data"]["held_out"] = "files"

    # An environment named the training split only if that was not the first, and then as "N tokens with hash H".
    for environment in (record["environment"], *(one["environment"] for one in record["resumes"])):
        split = environment.get("data", recipe["data"]["training"]["identity"])
        environment.update(data=split.rpartition(" ")[2], packing=packing)
    flags = {
        name: value
        for name, value in settings.items()
        if value is not None and name not in _HELD_BY_THE_MODEL
    }
    return record | {"version": VERSION, "recipe": recipe, "flags": flags}


def _move_settings(settings: Json, recipe: Json) -> None:
    recipe["seed"] = settings.pop("seed")
    for part, fields in _PLACES.items():
        for field, name in fields.items():
            recipe[part][field] = settings.pop(name)


def _recipe_then(facts: Json, now: Json) -> Json:
    """An old snapshot told its run's facts in words. What those leave out is taken to be as it is now."""
    then = copy.deepcopy(now)
    settings = _UNSAID | {name.replace("-", "_"): value for name, value in _starting("--", facts).items()}
    if settings["freeze"] == " ".join(now["model"]["freeze"] or ()):  # a pattern may have a space in it
        settings["freeze"] = now["model"]["freeze"]
    elif settings["freeze"] is not None:
        settings["freeze"] = settings["freeze"].split(" ")
    if settings["momentum"] is not None:
        settings["momentum"] = float(settings["momentum"])
    _move_settings(settings, then)

    model, data = then["model"], then["data"]
    model["config"] = {name: _size(name, value) for name, value in _starting("the model's ", facts).items()}
    if model["base"] is not None:
        model["base"]["identity"] = facts["the first weights' hash"]
    if model["code"] is not None:
        model["code"]["hash"] = facts["the code's hash"]
    if model["adaptation"] is not None:
        _adapted_as_told(model["adaptation"], facts["the adapter"])

    data["training"], data["validation"] = (
        _split(facts["the training data"]),
        _split(facts["the validation data"]),
    )
    data["tokenizer"]["kind"] = facts["the tokenizer's kind"]
    if facts.get("the tokenizer's hash") not in (None, digest(now["data"]["tokenizer"])):
        data["tokenizer"]["identity"] = facts["the tokenizer's hash"]
    if then["parent"] is not None:
        updates, identity, row, epoch = re.findall(
            r"(?:update|run|row|epoch) (\w+)", facts["the fork"].replace(",", "")
        )
        then["parent"]["identity"] = identity
        then["parent"]["start"].update(updates=int(updates), window=int(row) - 1, epoch=int(epoch) - 1)
    return then


def _starting(prefix: str, facts: Json) -> Json:
    return {name.removeprefix(prefix): value for name, value in facts.items() if name.startswith(prefix)}


def _size(name: str, value: Any) -> object:
    """A list was told as "[1, 3]", and a scaling as "RopeScaling(kind='yarn', factor=4.0)"."""
    if name in ("no_rope_layers", "full_layers"):
        return json.loads(value)
    if name == "rope_scaling" and value is not None:
        fields = re.findall(r"(\w+)=([^,)]+)", value.replace("'", '"'))
        return {field: json.loads(text.lower()) for field, text in fields}
    return value


def _split(words: str | None) -> Json | None:
    if words is None:
        return None
    tokens, _, identity = words.partition(" tokens with hash ")
    return {"tokens": int(tokens.replace(",", "")), "identity": identity}


def _adapted_as_told(adaptation: Json, words: str) -> None:
    """As in "rank 8, alpha 8.0, dropout 0.0, targets [] in NF4 on HASH". Other targets show in the weights' shapes."""
    rank, alpha, dropout = re.findall(r"^rank (.+?), alpha (.+?), dropout (.+?),", words)[0]
    adaptation["adapter"].update(rank=int(rank), alpha=float(alpha), dropout=float(dropout))
    rest, _, base = words.rpartition(" on ")
    adaptation["base"]["identity"] = base
    if not rest.endswith(" in NF4"):
        adaptation["quantization"] = None
    elif adaptation["quantization"] is None:
        adaptation["quantization"] = {}

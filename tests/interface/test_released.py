"""Holds the code to `released.txt`, whose first lines say how to read it."""

import builtins
import inspect
import re
from functools import reduce
from inspect import Parameter
from pathlib import Path

import pytest
import typer.main

import gpudrop as gd
from gpudrop.cli import app
from gpudrop.model.cache import KVCache
from gpudrop.model.output import DecoderOutput
from gpudrop.runs.analysis.diff import TensorDifference
from gpudrop.runs.analysis.observer import Overflow
from gpudrop.runs.analysis.passages import Passage, TokenLoss
from gpudrop.runs.analysis.replay import Mismatch
from gpudrop.runs.differences import Difference
from gpudrop.runs.settings import Settings
from gpudrop.runs.storage.record import Record

TEXT = Path(__file__).with_name("released.txt").read_text().replace("\n    ", " ")
LINES = [line for line in TEXT.splitlines() if line and not line.startswith("#")]
UNEXPORTED = (
    DecoderOutput,
    Difference,
    KVCache,
    Mismatch,
    Overflow,
    Passage,
    Record,
    TensorDifference,
    TokenLoss,
)
NAMES = {name: getattr(gd, name) for name in gd.__all__} | {kind.__name__: kind for kind in UNEXPORTED}
COMMANDS = typer.main.get_command(app).commands
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL


def lines(pattern):
    found = [match.groups() for line in LINES if (match := re.fullmatch(pattern, line))]
    return [pytest.param(*groups, id=groups[0]) for groups in found]


CALLS = lines(r"([\w.]+)\((.*)\)")
ATTRIBUTES = lines(r"(\w+): (.*)")
BASES = lines(r"(\w+) < (.*)")
FLAGS = lines(r"gpudrop (\w+) (.*)")
SETTINGS = lines(r"(settings) (.*)")


def breaks(released, function):
    """The names of the parameters by which a call that was right may now fail, or mean something else."""
    then = inspect.signature(eval(f"lambda {released}: None", dict(NAMES))).parameters
    now = {name: one for name, one in inspect.signature(function).parameters.items() if name != "self"}

    def kept(old, new):
        placed = old.kind not in POSITIONAL or list(then).index(old.name) == list(now).index(old.name)
        widened = (old.kind, new.kind) == (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        return placed and (old.kind == new.kind or widened) and old.default in (old.empty, new.default)

    def needed(new):
        return new.default is new.empty and new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD)

    lost = [name for name, old in then.items() if name not in now or not kept(old, now[name])]
    return lost + [name for name, new in now.items() if name not in then and needed(new)]


@pytest.fixture(scope="module")
def instances():
    """Of the classes whose attributes are set as they are made."""
    model, batch = gd.Decoder(gd.DecoderConfig.preset("reference"), device="cpu"), gd.Batch([[1]], [[2]])
    optimizers = [kind(model.parameters()) for kind in (gd.SGD, gd.Adam, gd.AdamW, gd.Muon)]
    trainer, output = gd.Trainer(model, optimizers[0]), model.forward(batch, mode="eval")
    made = model, batch, *optimizers, trainer, trainer.dropout, output, model.cache(), gd.Generator(0)
    return {type(one).__name__: one for one in made} | {"gpudrop": gd}


@pytest.mark.parametrize(("name", "parameters"), CALLS)
def test_a_released_call_still_works(name, parameters):
    first, *rest = name.split(".")
    assert breaks(parameters, reduce(getattr, rest, NAMES[first])) == []


@pytest.mark.parametrize(("name", "attributes"), ATTRIBUTES)
def test_released_attributes_are_still_there(name, attributes, instances):
    owner = instances[name] if name in instances else NAMES[name]
    present = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
    assert set(attributes.split()) - present == set()


@pytest.mark.parametrize(("name", "bases"), BASES)
def test_a_released_class_keeps_its_bases(name, bases):
    assert all(issubclass(NAMES[name], (vars(builtins) | NAMES)[base]) for base in bases.split())


@pytest.mark.parametrize(("name", "words"), FLAGS)
def test_a_command_has_its_released_arguments_and_flags(name, words):
    parameters = COMMANDS[name].params
    if name == "resume":  # its hidden flags are only there to be refused
        parameters = [one for one in parameters if not one.hidden]
    arguments = [
        one.name.upper() for one in parameters if one.param_type_name == "argument" and not one.hidden
    ]
    assert arguments == [word for word in words.split() if word.isupper()]
    flags = {flag for one in parameters if one.param_type_name == "option" for flag in one.opts}
    assert flags == {word for word in words.split() if word.startswith("--")}


@pytest.mark.parametrize(("name", "words"), SETTINGS)
def test_the_settings_are_the_released_ones(name, words):
    assert set(words.split()) == set(Settings.__struct_fields__)


def test_every_line_is_checked_and_all_that_is_public_has_one():
    assert len(CALLS + ATTRIBUTES + BASES + FLAGS + SETTINGS) == len(LINES)
    assert set(gd.__all__) - {re.match(r"\w+", line)[0] for line in LINES} == {"__version__"}
    assert {one.id for one in FLAGS} == set(COMMANDS)


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, c=2, *more, d=None: None, []),
        (lambda a, b=1: None, ["c"]),
        (lambda x, b=1, *, c=2: None, ["a", "x"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, new=0, b=1, *, c=2: None, ["b"]),
        (lambda a, b=3, *, c: None, ["b", "c"]),
    ],
)
def test_a_signature_may_grow_but_not_change(now, broken):
    assert breaks("a, b=1, *, c=2", now) == broken

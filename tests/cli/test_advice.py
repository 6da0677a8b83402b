"""Whoever does as a refusal says must succeed."""

import ast
import io
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import gpudrop as gd
from gpudrop.cli import REFUSED
from gpudrop.runs import loop
from tests.cli.refusals import REFUSALS, furnish
from tests.manual.pages import ROOT
from tests.parallel.team import MPIEXEC

# The advice that no step here can follow, and why.
OUT_OF_REACH = [
    # It changes the machine. The last test here checks the extras that it names.
    *("`pip install ", "run `hf auth login`", "run `git lfs pull`", "; fetch that with `…`"),
    # It needs a card that is old, faulty, busy or missing. `--device cpu` and `doctor` have tests of their own.
    *(
        "is older than sm_60",
        "the GPU failed",
        "fails its self-check",
        "close other programs",
        "for each card",
    ),
    # These are followed in runs/test_resume.py, runs/test_diff.py and parallel/test_plan.py.
    *("or go on in float16", "raise --max-seconds", "keeps them all busy"),
    # These in runs/test_defaults.py and data/test_templates.py.
    *(
        "say how long the run is to be",
        "no answer begins within",
        "drops this record's",
    ),
    # These are warnings.
    *("the loss is diverging", "training has only"),
]
_ADVICE = re.compile(
    r"(; |, so |, or ).*(--[a-z]|`(gpudrop|train|pip|mpiexec|git|hf) )|(with|by|run|use|in) `\{\}`( and|$)"
    r"|; `\{\}` "
)


def pattern(says):
    """A `…` at the end takes the rest of the line."""
    return re.compile(re.escape(says).replace("…", "(.+?)") + "$" * says.endswith("…"), re.MULTILINE)


@pytest.fixture
def take(gpudrop, monkeypatch):
    def take(step, *found, **named):
        if callable(step):
            step()
        elif (line := step.format(*found, **named)).startswith("mpiexec"):
            _, *words = shlex.split(line.replace("gpudrop", f"{sys.executable} -m gpudrop"))
            subprocess.run([MPIEXEC, *words], check=True)
        else:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"Who?\n"))))
            result = gpudrop(line.removeprefix("gpudrop "))
            assert result.status == 0, f"{line}\n{result.err}"

    monkeypatch.setattr(loop, "report", lambda run: None)
    furnish()
    return take


@pytest.mark.parametrize(
    ("refusal", "way"),
    [
        pytest.param(refusal, way, id=f"{refusal.line}-{number}")
        for refusal in REFUSALS
        for number, way in enumerate(refusal.ways)
    ],
)
@pytest.mark.slow
def test_the_advice_works(gpudrop, take, refusal, way):
    for step in refusal.before:
        take(step)
    result = gpudrop(refusal.line)
    said = pattern(refusal.says).search(result.err.partition("Error: ")[2])
    assert (result.status, bool(said)) == (REFUSED, True), result.err
    for step in way if isinstance(way, tuple) else [way]:
        take(step, *said.groups(), line=refusal.line)


def messages(node):
    """The texts of some source, with `{}` for what is filled in, but for its docstrings, help and warnings."""
    match node:
        case ast.Expr(value=ast.Constant()) | ast.keyword(arg="help" | "epilog"):
            pass
        case ast.Call(func=ast.Attribute(attr="warning")) | ast.Subscript(value=ast.Name(id="Annotated")):
            pass
        case ast.JoinedStr(values=parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts)
        case ast.Constant(value=str(text)):
            yield text
        case _:
            for child in ast.iter_child_nodes(node):
                yield from messages(child)


@pytest.fixture(scope="module")
def advice():
    trees = (ast.parse(file.read_text("utf-8")) for file in Path(gd.__file__).parent.rglob("*.py"))
    return [text for tree in trees for text in messages(tree) if _ADVICE.search(text)]


def test_each_refusal_that_advises_a_flag_or_a_command_has_a_case(advice):
    known = [pattern(says.strip()) for says in (*(refusal.says for refusal in REFUSALS), *OUT_OF_REACH)]
    assert [text for text in advice if not any(one.search(text) for one in known)] == []
    assert [says for says in OUT_OF_REACH if not any(map(pattern(says).search, advice))] == []


def test_the_extras_that_refusals_advise_exist(advice):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    advised = {name for text in advice for name in re.findall(r'pip install "\.\[([\w{}]+)\]"', text)}
    assert {"parquet", "cuda{}"} <= advised
    assert {name.format(cuda) for name in advised for cuda in (12, 13)} <= set(extras)

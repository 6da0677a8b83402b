"""Reward functions, with trl's signature: finding them, calling them, and checking what they return."""

import asyncio
import copy
import difflib
import inspect
import math
import os
import re
import unicodedata
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from threading import Thread
from typing import Any

from gpudrop.base.errors import InputError
from gpudrop.data.questions import Question
from gpudrop.model.code import read_code

Function = Callable[..., Any]
GivenReward = str | os.PathLike[str] | Function | Sequence[Function]
Scores = dict[str, float | None]  # of one answer, by each function's name. None leaves a function out.

EXACT = "exact"
_OURS = ("prompts", "completions", "completion_ids")


class Rewards:
    """`exact`, the functions of a file whose names begin with `reward`, or functions themselves.

    Each is called with the answers to one of the `questions`, and gets by keyword those of its arguments that it takes.
    """

    def __init__(self, given: GivenReward, questions: Sequence[Question]) -> None:
        self._functions = _functions(given)
        self._columns = {name: None for one in questions for name in one.record if name != "prompt"}
        self._takes = {name: self._keywords(name, function) for name, function in self._functions.items()}
        if not self._functions:
            for question in questions:
                if question.answer is None:
                    raise InputError(
                        f"{question.place}: the record has no answer for the reward `exact` to compare with; "
                        "name its field with --completion-field"
                    )

    @property
    def names(self) -> list[str]:
        return list(self._functions) or [EXACT]

    def of(self, question: Question, texts: Sequence[str], ids: Sequence[list[int]]) -> list[Scores]:
        """For each of some answers, given as their texts and their ids."""
        if not self._functions:
            return [{EXACT: float(_gist(text) == _gist(question.answer or ""))} for text in texts]
        completions: list[Any] = list(texts)
        if not isinstance(question.shown, str):
            completions = [[{"role": "assistant", "content": text}] for text in texts]
        given = {name: [question.record.get(name)] * len(texts) for name in self._columns}
        given |= dict(zip(_OURS, ([question.shown] * len(texts), completions, list(ids)), strict=True))
        found = {name: self._call(name, given, question) for name in self._functions}
        return [dict(zip(found, scores, strict=True)) for scores in zip(*found.values(), strict=True)]

    def _keywords(self, name: str, function: Function) -> list[str]:
        offered, parameters = [*_OURS, *self._columns], inspect.signature(function).parameters.values()
        for one in parameters:
            is_needed = one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
            if is_needed and one.name not in offered:
                cause = f"{name} takes {one.name!r}, and the data offers only {', '.join(offered)}"
                odd = [column for column in self._columns if not column.isidentifier()]
                if odd:
                    (meant,) = difflib.get_close_matches(one.name, odd, n=1, cutoff=0)
                    cause += (
                        f'; for a name that no argument can have, take `**columns` and use columns["{meant}"]'
                    )
                raise InputError(cause)
        if any(one.kind == one.VAR_KEYWORD for one in parameters):
            return offered
        return [one.name for one in parameters if one.name in offered]

    def _call(self, name: str, given: dict[str, list[Any]], question: Question) -> list[float | None]:
        """It gets copies, so that it can change nothing for the next."""
        count = len(given["completions"])
        try:
            result = self._functions[name](**copy.deepcopy({key: given[key] for key in self._takes[name]}))
            if inspect.iscoroutine(result):
                result = asyncio.run_coroutine_threadsafe(
                    _returning_exit(result), _loop(os.getpid())
                ).result()
            if isinstance(result, BaseException):
                raise result
        except (Exception, SystemExit) as error:  # it may have run an answer that calls `exit`
            raise InputError(f"{question.place}: {name} failed: {type(error).__name__}: {error}") from error
        scores = _as_scores(result)
        if scores is None or len(scores) != count:
            raise InputError(
                f"{question.place}: {name} must return a list of {count}, with a finite number or None "
                f"for each completion, not {result!r:.100}"
            )
        return scores


def total(scores: Scores) -> float | None:
    """None if every function left the answer out."""
    given = [score for score in scores.values() if score is not None]
    return math.fsum(given) if given else None


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, as a client's connections belong to it. It has a thread, as a notebook's runs another."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="gpudrop-rewards", daemon=True).start()
    return loop


async def _returning_exit(work: Awaitable[Any]) -> Any:
    """If it were raised, it would end the loop."""
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        return error


def _functions(given: GivenReward) -> dict[str, Function]:
    """Empty for `exact`."""
    found: dict[str, Function] = {}
    if isinstance(given, str) and given == EXACT:
        return found
    if isinstance(given, str | os.PathLike):
        names = vars(read_code(os.fspath(given)).module)
        for name, one in names.items():  # any other callable may be a model that they use
            if name.startswith("reward") and (inspect.isroutine(one) or isinstance(one, partial)):
                found[name] = one
        if not found:
            raise InputError(f"{given} has no function whose name begins with `reward`")
        return found
    functions: list[Any] = list(given) if isinstance(given, Sequence) else [given]
    if not functions or not all(map(callable, functions)):
        raise InputError(f"--reward takes exact, a Python file or functions, not {given!r}")
    for number, function in enumerate(functions, 1):
        name = getattr(function, "__name__", type(function).__name__)
        found[f"{name} {number}" if name in found else name] = function
    return found


def _as_scores(result: Any) -> list[float | None] | None:
    try:
        items = list(result)
        scores = [None if item is None else float(item) for item in items]
    except (TypeError, ValueError, OverflowError):
        return None
    if isinstance(result, dict) or any(isinstance(item, str) for item in items):
        return None
    return scores if all(score is None or math.isfinite(score) for score in scores) else None


def _gist(answer: str) -> str:
    """Without any reasoning before it, and the spaces around it. A table may have written 12 as 12.0."""
    words = unicodedata.normalize("NFC", answer.rpartition("</think>")[2].strip())
    return re.sub(r"^(-?\d+)\.0$", r"\1", words)

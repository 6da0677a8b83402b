"""How the report looks."""

import io
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.journal import Journal, speed, validations

_LAYOUT = [["loss"] * 3 + ["val_loss"] * 3, ["grad_norm"] * 2 + ["lr"] * 2 + ["speed"] * 2]
_TITLES = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "grad_norm": "Gradient norm, before clipping",
    "lr": "Learning rate",
    "speed": "Tokens a second",
}
_DASHES: tuple[Literal["-", "--", "-."], ...] = ("-", "--", "-.")  # for when the ten colours run out
_SMOOTHED_POINTS = 100  # a noisy curve is drawn faint, under about this many means
_MOST_FIGURES = 12
_LABEL_LENGTH = 48
_LARGEST = 1e100  # an axis that reaches much further overflows

_log = logging.getLogger(__name__)

Points = list[tuple[int, float]]


def draw(runs: Sequence[tuple[Run, Journal]]) -> Figure:
    layout = [*_LAYOUT, *_rows_of_figures(runs)]
    figure = Figure(figsize=(12, 3.75 * len(layout)), dpi=110, layout="constrained")
    panels = figure.subplot_mosaic(layout, sharex=True)  # type: ignore[arg-type]
    keys, drawn = [], {run.record.identity for run, _ in runs}
    for number, ((run, journal), label) in enumerate(zip(runs, _labels(runs), strict=True)):
        colour, dashes = f"C{number % 10}", _DASHES[number // 10 % len(_DASHES)]
        keys.append(Line2D([], [], color=colour, linestyle=dashes, linewidth=2, label=label))
        parent = run.record.parent
        # Where the parent is drawn too, a branch leaves its curve at the fork.
        first = 0
        if parent and parent.identity in drawn:
            first = parent.start.updates
        for name, axes in panels.items():
            _plot(
                axes, name, [point for point in _points(journal, name) if point[0] >= first], colour, dashes
            )
            if parent is not None:
                axes.axvline(parent.start.updates, color=colour, linestyle="--", linewidth=1, gid="fork")
            for step in {resumption.step for resumption in run.record.resumes} & journal.keys():
                axes.axvline(step, color=colour, linestyle=":", linewidth=1, gid="resume")
    if any(run.record.resumes for run, _ in runs):
        keys.append(Line2D([], [], color="0.3", linestyle=":", label="resumed"))
    if any(run.record.parent for run, _ in runs):
        keys.append(Line2D([], [], color="0.3", linestyle="--", label="branched"))
    for name, axes in panels.items():
        _dress(axes, name)
    legend = figure.legend(handles=keys, loc="outside upper center", ncols=min(len(keys), 3), frameon=False)
    for number, text in enumerate(legend.get_texts(), 1):
        _letter(text, number)
    return figure


def _rows_of_figures(runs: Sequence[tuple[Run, Journal]]) -> list[list[str]]:
    """A panel for each of the objectives' own, three or two to a row."""
    found = (name for _, journal in runs for line in journal.values() for name in line.figures)
    names = list(dict.fromkeys(name.removesuffix("_before") for name in found))[:_MOST_FIGURES]
    names.sort(key=lambda name: name.startswith("val_"))
    rows = np.array_split(names, -(-len(names) // 3)) if names else []
    return [np.repeat(row, 6 // len(row)).tolist() for row in rows]


def rendered(figure: Figure, kind: str) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=kind)
    return picture.getvalue()


def _points(journal: Journal, name: str) -> Points:
    if name == "speed":
        values = [
            (after.step, speed(before, after)) for before, after in itertools.pairwise(journal.values())
        ]
    elif name == "val_loss":
        values = list(validations(journal).items())
    elif name in _TITLES:
        values = [(step, getattr(line, name)) for step, line in journal.items()]
    else:
        values = [(step - 1, line.figures.get(f"{name}_before")) for step, line in journal.items()]
        values += [(step, line.figures.get(name)) for step, line in journal.items()]
        values.sort(key=lambda point: point[0])
    return [(step, value) for step, value in values if value is not None and abs(value) < _LARGEST]


def _plot(axes: Axes, name: str, points: Points, colour: str, dashes: str) -> None:
    if not points:
        return
    curve = np.array(points, float)
    if name != "lr" and not name.startswith("val_") and len(curve) > 2 * _SMOOTHED_POINTS:
        axes.plot(*curve.T, color=colour, alpha=0.25, linewidth=0.6)
        curve = np.array([piece.mean(axis=0) for piece in np.array_split(curve, _SMOOTHED_POINTS)])
    sparse = len(curve) == 1 or (name.startswith("val_") and len(curve) <= 50)
    axes.plot(*curve.T, color=colour, linestyle=dashes, marker="o" if sparse else "", markersize=4, gid=name)


def _dress(axes: Axes, name: str) -> None:
    title = _TITLES.get(name) or _label(re.sub("^val_", "validation ", name).replace("_", " ").capitalize())
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold", parse_math=False)
    axes.set_xlabel("update")
    axes.tick_params(labelbottom=True)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    low, high = axes.dataLim.intervaly
    if not any(line.get_gid() == name for line in axes.lines):
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not measured", color="0.5", ha="center", transform=axes.transAxes)
    elif name in ("lr", "speed"):
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    elif 0 < 30 * low < high:  # one spike would flatten all the rest
        axes.set_yscale("log")
        if high < 1000 * low:  # which may hold a single power of ten
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=20))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def _labels(runs: Sequence[tuple[Run, Journal]]) -> list[str]:
    """The folders' names, or as much of their paths as tells them apart."""
    names = [os.path.basename(os.path.abspath(run.folder)) for run, _ in runs]
    if len(set(names)) < len(names):
        names = [str(run.folder) for run, _ in runs]
    return [_label(name) for name in names]


def _label(text: str) -> str:
    if len(text) > _LABEL_LENGTH:
        text = f"…{text[-_LABEL_LENGTH:]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in unicodedata.normalize("NFC", text))


def _letter(text: Text, number: int) -> None:
    """A character that the font lacks would be drawn as an empty box."""
    text.set(parse_math=False, usetex=False)
    drawable = font_manager.get_font(font_manager.findfont(text.get_fontproperties())).get_charmap()
    if not all(ord(character) in drawable for character in text.get_text()):
        _log.warning(
            "the picture's font cannot draw %s, so that is called run %d; Matplotlib's font.family names the font",
            text.get_text(),
            number,
        )
        text.set_text(f"run {number}")

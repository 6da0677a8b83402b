"""One picture of one or more runs."""

from pathlib import Path

from gpudrop.base.checks import AnyPath
from gpudrop.base.disk import write_whole
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import JOURNAL, REPORT, open_run
from gpudrop.checkpoints.journal import read_journal

_FORMATS = (".png", ".svg", ".pdf")


def report(*runs: AnyPath, out: AnyPath | None = None) -> Path:
    """Draw the runs' loss, validation loss, gradient norm, rate and speed, and return the picture's path.

    By default that is `report.png`: in the run's folder for one run, and in the current folder for several.
    """
    if not runs:
        raise InputError("name at least one run to draw")
    opened = [open_run(run) for run in runs]
    if out is not None:
        path = Path(out)
    elif len(opened) == 1:
        path = opened[0].folder / REPORT
    else:
        path = Path(REPORT)
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"the picture's name must end in {', '.join(_FORMATS)}, and {path} does not")
    journals = [(run, read_journal(run.folder / JOURNAL)) for run in opened]

    from gpudrop.runs.analysis.picture import draw, rendered  # matplotlib is slow to import

    write_whole(path, rendered(draw(journals), suffix[1:]))
    return path

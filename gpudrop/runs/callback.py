"""How Python code watches a run."""

from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.journal import Metrics
from gpudrop.data.summary import DataSummary


class Callback:
    """Watches a run. Override the methods that you need."""

    def on_read(self, done: int, total: int) -> None:
        """So many of the data's bytes are read, in a pass that begins at 0. Stored tokens need no pass."""

    def on_data(self, summary: DataSummary) -> None:
        """The data of a new run is ready."""

    def on_start(self, run: Run, step: int) -> None:
        """Training starts after update `step`, which is 0 for a new run. Any later lines were taken back."""

    def on_update(self, metrics: Metrics) -> None:
        """An update is in the journal."""

    def on_save(self, step: int) -> None:
        """The snapshot after update `step` is whole on the disk."""

    def on_end(self) -> None:
        """Training has ended, for whatever reason."""

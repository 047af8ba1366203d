"""`compare`, and the `Comparison` that it returns."""

from __future__ import annotations

import io
import os
from typing import Any

from trackdiag.analysis import comparison
from trackdiag.core.notices import InputError
from trackdiag.store.runs import find_runs


class Comparison(comparison.Comparison):
    """What `trackdiag.compare` found. Printing it gives the table and the sentences of `trackdiag compare`.

    `verdict()` is the conclusion, `tuned` has each setting at its own best rate, and `as_json()` has all of it.
    """

    def plot(self) -> Any:
        """Returns the first chart, for Altair: the score against the rate, or if nothing was tuned, the effects."""
        from trackdiag.views import panels, sweeps  # Altair is slow to import
        from trackdiag.views.sources import SweepSource

        if not (charts := panels.draw(sweeps.leading_panels(self), SweepSource(self))):
            raise InputError(f"there is no chart of these runs. {self.verdict()}")
        return charts[0].altair()

    def __repr__(self) -> str:
        from rich.console import Console

        from trackdiag.views.terminal import print_comparison

        print_comparison(
            self, Console(file=(stream := io.StringIO()), width=160, force_jupyter=False, color_system=None)
        )
        return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def compare(
    *dirs: str | os.PathLike[str],
    metric: str | None = None,
    tune: str | bool = True,
    across: str | None = None,
    sweep: str | None = None,
) -> Comparison:
    """Compare the settings of a sweep, each at its own best learning rate.

    Args:
        dirs: Watch dirs, run folders, or folders of them.
        metric: The logged key to rank by, which may end in ":min" or ":max". By default it is the task's metric, or
            else a validation metric, or else the loss.
        tune: The config key at whose best value each setting is judged. True finds the learning rate, if the runs
            differ in it and in something else. False makes the rate a factor like any other.
        across: The config key of a width or a depth, to see whether the winner and its best rate hold as that grows.
        sweep: The id of a W&B sweep, to compare only its runs.

    Returns:
        The comparison, to print. It has `verdict()`, `tuned`, `as_json()`, and `plot()` for an Altair chart of the
        score against the rate.

    Example:
        >>> best = compare("runs", metric="val/loss").tuned[0]  # doctest: +SKIP
        >>> best.setting, best.best  # doctest: +SKIP
        ({'placement': 'pre'}, 0.01)
    """
    if not dirs or not all(isinstance(path, str | os.PathLike) for path in dirs):
        raise InputError('compare takes one or more folders, as in compare("runs") or compare(*folders)')
    return Comparison(find_runs(dirs, sweep), metric, tune, across)

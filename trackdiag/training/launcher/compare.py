"""Compares the runs of a `--multirun`: in the terminal, on a page and optionally in W&B."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from trackdiag.core.notices import InputError, Notices, printable
from trackdiag.sinks.keys import Keys
from trackdiag.sinks.wandb import workspace
from trackdiag.sinks.wandb.runs import close_run, open_run


class Compare(Callback):
    """The Hydra callback that compares a sweep's runs when the sweep ends.

    Hydra skips `on_multirun_end` when a job fails, so the callback only notes the sweep, for `afterwards` to compare.

    Args:
        summary_run: Whether to log the comparison to W&B too, as one more run in the sweep's group.
    """

    begun: ClassVar[list[tuple[Compare, Path, str, bool]]] = []

    def __init__(self, summary_run: bool = False) -> None:
        self.summary_run = summary_run

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        folder = Path(config.hydra.sweep.dir).absolute()
        self.begun.append((self, folder, config.wandb.mode.value, config.wandb.get("workspace", False)))

    @classmethod
    @contextlib.contextmanager
    def afterwards(cls) -> Iterator[None]:
        """Compare the sweeps that begin in the block, unless they are stopped."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            cls.begun.clear()
            raise
        finally:
            while cls.begun:
                callback, folder, mode, wants_a_view = cls.begun.pop()
                callback._compare(folder, mode, wants_a_view)

    def _compare(self, folder: Path, mode: str, wants_a_view: bool) -> None:
        from trackdiag.analysis.comparison import Comparison
        from trackdiag.store.runs import find_runs
        from trackdiag.views.page import write_page
        from trackdiag.views.terminal import print_comparison

        try:
            runs = find_runs([folder])
        except InputError:  # Hydra refused the sweep before any job began
            return
        comparison = Comparison(runs)
        page = write_page(runs, folder / "comparison.html")
        identity = next((run.info["wandb"] for run in runs if "wandb" in run.info), None)
        if self.summary_run and identity is not None:
            _log_summary(comparison, folder, identity, mode)
        # Only a job that was online has left its project, so this asks nothing of a W&B that was not reached.
        project = next((run.info["wandb_project"] for run in runs if "wandb_project" in run.info), None)
        if wants_a_view and project and mode in ("auto", "online"):
            workspace.open_on_a_sweep(project, comparison, self.summary_run)
        print_comparison(comparison)
        print(f"comparison page: {printable(page)}")


def _log_summary(comparison: Any, folder: Path, identity: dict[str, Any], mode: str) -> None:
    from trackdiag.sinks.wandb import media
    from trackdiag.views.panels import sweep_charts

    identity = {**identity, "id": f"{identity['id']}-summary", "name": "comparison", "job_type": "summary"}
    run = open_run(folder, identity, {}, mode, resume=(folder / "wandb").exists())
    try:
        if not run.disabled:
            tables = {"tables/settings": comparison.rows(), "tables/runs": comparison.run_rows()}
            tables |= {"tables/effects": effects} if (effects := comparison.effect_rows()) else {}
            drawn, options = sweep_charts(comparison), comparison.runs[0].info.get("config", {}).get("diagnostics", {})
            public, notices = options.get("public_presets", False), Notices()
            charts = media.media_of(drawn, Keys(notices), run, {chart.key for chart in drawn}, public, notices)
            run.log({**{key: media.table_of(rows) for key, rows in tables.items()}, **charts})
            run.summary["verdict"] = comparison.verdict()
            run.summary["effects"] = "\n\n".join(comparison.summary()[:-1])
    finally:
        close_run(run)

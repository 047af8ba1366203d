"""Compares the runs of a `--multirun`: in the terminal, on a page and optionally in W&B."""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from trackdiag.core.notices import InputError, Notices, printable, say
from trackdiag.sinks.keys import Keys
from trackdiag.sinks.wandb import workspace
from trackdiag.sinks.wandb.runs import close_run, open_run
from trackdiag.store import run_file
from trackdiag.store.runs import Run, find_runs


class Compare(Callback):
    """The Hydra callback that compares a sweep's runs when the sweep ends.

    Hydra skips `on_multirun_end` when a job fails, so the callback only notes the sweep, for `afterwards` to compare.

    Args:
        summary_run: Whether to log the comparison to W&B too, as one more run in the sweep's group.
        metric: The logged key to rank by, as for `trackdiag.compare`.
        tune: The key at whose best value each setting is judged, true for the learning rate, or false for none.
        across: The key of a width or a depth, along which to follow the winner. With several keys, each gets a
            comparison of its own.
    """

    begun: ClassVar[list[tuple[Compare, Path, str, bool]]] = []

    def __init__(
        self,
        summary_run: bool = False,
        metric: str | None = None,
        tune: str | bool = True,
        across: str | Sequence[str] | None = None,
    ) -> None:
        self.summary_run, self.metric, self.tune, self.across = summary_run, metric, tune, across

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
                callback._compare_all(folder, mode, wants_a_view)

    def _compare_all(self, folder: Path, mode: str, wants_a_view: bool) -> None:
        try:
            runs = find_runs([folder])
        except InputError:  # Hydra refused the sweep before any job began
            return
        if self.across is None or isinstance(self.across, str):
            return self._compare(runs, self.across, "", folder, mode, wants_a_view)
        for i, (key, own) in enumerate(_by_size(runs, self.across).items()):
            suffix = f"-{key.rpartition('.')[2]}" if i and key else ""
            self._compare(own, key, suffix, folder, mode, wants_a_view and not i)

    def _compare(
        self, runs: list[Run], across: str | None, suffix: str, folder: Path, mode: str, wants_a_view: bool
    ) -> None:
        from trackdiag.analysis.comparison import Comparison
        from trackdiag.views.page import write_page
        from trackdiag.views.terminal import print_comparison

        try:
            comparison = Comparison(runs, self.metric, self.tune, across)
        except InputError as error:  # as when an override has left one width. The runs are still worth comparing
            say(f"{error}. The sweep is compared without its metric, tune and across", logging.WARNING)
            comparison = Comparison(runs)
        page = write_page(runs, folder / f"comparison{suffix}.html", comparison)
        identity = next((run.info["wandb"] for run in runs if "wandb" in run.info), None)
        if self.summary_run and identity is not None:
            _log_summary(comparison, folder, identity, mode, suffix)
        # Only a job that was online has left its project, so this asks nothing of a W&B that was not reached.
        project = next((run.info["wandb_project"] for run in runs if "wandb_project" in run.info), None)
        if wants_a_view and project and mode in ("auto", "online"):
            workspace.open_on_a_sweep(project, comparison, self.summary_run)
        print_comparison(comparison)
        print(f"comparison page: {printable(page)}")


def _by_size(runs: list[Run], keys: Sequence[str]) -> dict[str | None, list[Run]]:
    """For each of the `keys` that varies, the runs in which the others have their commonest value."""
    configs = [run_file.flat(run.config or {}) for run in runs]
    counts = {key: collections.Counter(str(config.get(key)) for config in configs) for key in keys}
    usual = {key: own.most_common(1)[0][0] for key, own in counts.items() if len(own) > 1}
    unusual = [{key for key in usual if str(config.get(key)) != usual[key]} for config in configs]
    found: dict[str | None, list[Run]] = {
        key: [run for run, own in zip(runs, unusual, strict=True) if own <= {key}] for key in usual
    }
    return found or {None: runs}


def _log_summary(comparison: Any, folder: Path, identity: dict[str, Any], mode: str, suffix: str) -> None:
    from trackdiag.sinks.wandb import media
    from trackdiag.views.sweeps import sweep_charts

    identity = {
        **identity,
        "id": f"{identity['id']}-summary{suffix}",
        "name": f"comparison{suffix}",
        "job_type": "summary",
    }
    run = open_run(folder, identity, {}, mode, resume=any(folder.glob(f"wandb/*-{identity['id']}")))
    try:
        if not run.disabled:
            tables = {"tables/settings": comparison.rows(), "tables/runs": comparison.run_rows()}
            tables |= {"tables/effects": effects} if (effects := comparison.effect_rows()) else {}
            tables |= {"tables/tuned": comparison.tuned_rows()} if comparison.tuned else {}
            drawn, options = sweep_charts(comparison), comparison.runs[0].info.get("config", {}).get("diagnostics", {})
            public, notices = options.get("public_presets", False), Notices()
            charts = media.media_of(drawn, Keys(notices), run, {chart.key for chart in drawn}, public, notices)
            run.log({**{key: media.table_of(rows) for key, rows in tables.items()}, **charts})
            run.summary["verdict"] = comparison.verdict()
            run.summary["effects"] = "\n\n".join(comparison.summary()[:-1])
    finally:
        close_run(run)

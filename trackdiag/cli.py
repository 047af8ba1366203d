"""The `trackdiag` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import trackdiag
from trackdiag.notices import InputError, say


def train(cfg: Any) -> float:
    """The job of `train_example.py`, which is not installed."""
    from trackdiag.training import Job

    job = Job(cfg)
    with trackdiag.experiment(cfg) as run, trackdiag.watch(job.model, job.optimizer, **job.watch_options) as monitor:
        job.fit(monitor, run)
    return job.summarise()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trackdiag", description=trackdiag.__doc__)
    parser.add_argument("--version", action="version", version=trackdiag.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="train with diagnostics; takes Hydra's overrides and flags")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["train"]:  # the rest is Hydra's to parse
        from trackdiag.training import launch

        launch(train, arguments[1:])
        return 0
    options = _parser().parse_args(arguments)
    try:
        return options.command(options) or 0
    except InputError as error:
        say(f"error: {error}")
        return 2

"""`experiment`: opens one W&B run for each Hydra job, in the job's folder, and always closes it."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from trackdiag.core.notices import InputError
from trackdiag.monitoring.watching import recording_to
from trackdiag.sinks.wandb.runs import close_run, open_run
from trackdiag.store import run_file
from trackdiag.store.folders import claim, new_folder
from trackdiag.training.config import resolving, schema, spelling
from trackdiag.training.config.credentials import Secrets
from trackdiag.training.launcher import multirun, ranks


def run_folder(cfg: Any) -> Path:
    """The folder being resumed, or Hydra's output folder, or outside Hydra a new one."""
    resume = cfg.get("resume")
    if isinstance(resume, str) and run_file.read(Path(resume).expanduser()):
        return Path(resume).expanduser().absolute()
    return Path(HydraConfig.get().runtime.output_dir) if HydraConfig.initialized() else new_folder()


@contextlib.contextmanager
def experiment(cfg: Any) -> Iterator[Any]:
    """Open a W&B run that holds the resolved `cfg`, and yield it.

    With no W&B login the run is offline. A `watch` inside the block records to the job's folder and sends its samples
    as they are taken. The run is closed however the block ends. Under torchrun, only rank 0 gets a real run.

    Args:
        cfg: A Hydra config, a dict or a dataclass instance. Its optional `wandb` section may set `mode`, `project`,
            `entity`, `group`, `name` and `tags`. Secrets in it are neither stored nor sent.

    Example:
        In your own Hydra app::

            @hydra.main(config_path="conf", config_name="config", version_base="1.3")
            def main(cfg):
                model = make_model(cfg)
                with trackdiag.experiment(cfg) as run, trackdiag.watch(model):
                    run.summary["accuracy"] = train(model)
    """
    if ranks.rank():
        with wandb.init(mode="disabled") as run:
            yield run
        return
    values, known = resolving.shareable(cfg), resolving.secrets_of(cfg)
    is_the_example = OmegaConf.get_type(cfg) is schema.Config
    if not is_the_example:  # `launch` has read the example's config with its quotes in sight
        _unset_none(values)
    folder = run_folder(values)
    with contextlib.ExitStack() as stack:
        stack.callback(claim(folder, ".run.lock").release)
        earlier = run_file.read(folder)
        if earlier and not values.get("resume"):
            raise run_file.already_used(folder)
        identity = earlier.get("wandb") or _identity(values, folder, is_the_example)
        # Opening the run takes seconds. Writing run.json first lets a job that is killed meanwhile be resumed.
        choices = earlier.get("choices", multirun.choices())
        # `unsent` counts the processes, this one included, that may not have sent all their rows to W&B.
        unsent = 1 + earlier.get("unsent", earlier.get("status") == "running")
        run_file.update(
            folder, config=values, choices=choices, wandb=identity, status="running", error=None, unsent=unsent
        )
        try:
            run = open_run(folder, identity, values, str(_options(values).get("mode") or "auto").lower(), bool(earlier))
        except InputError:
            if not earlier:
                (folder / run_file.FILE_NAME).unlink()
            raise
        ending = {"status": "finished", "error": None}
        exit_code = 0
        try:
            if not run.disabled and run.id != identity["id"]:  # a sweep agent chooses it
                run_file.update(folder, wandb={**identity, "id": run.id})
            if not (run.disabled or run.offline):
                run_file.update(folder, wandb_project=f"{run.entity}/{run.project}")
            with recording_to(folder):
                yield run
        except BaseException as error:
            ending, exit_code = _ending(error, known)
            if exit_code == 128 + signal.SIGTERM:
                run.mark_preempting()
            raise
        finally:
            with contextlib.suppress(InputError):  # a full disk must not hide the error that it caused
                run_file.update(folder, **ending)
            if close_run(run, exit_code):
                with contextlib.suppress(InputError):
                    run_file.update(folder, unsent=run_file.read(folder).get("unsent", 1) - 1)


def _unset_none(values: dict[str, Any]) -> None:
    """In a user's own app, `entity: None` arrives as a string, and W&B would look for a team of that name."""
    for section, keys in ((values, ("resume",)), (_options(values), ("entity", "group", "name"))):
        section.update({key: spelling.meant(section[key]) for key in keys if key in section})


def _ending(error: BaseException, known: Secrets) -> tuple[dict[str, Any], int]:
    """The fields for `run.json` and the exit code for W&B, for a job that ended with `error`."""
    if isinstance(error, KeyboardInterrupt):
        return {"status": "interrupted"}, 255  # the code that W&B shows as "killed"
    if isinstance(error, SystemExit) and not error.code:
        return {"status": "finished"}, 0
    if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
        return {"status": "interrupted"}, 128 + signal.SIGTERM
    return {"status": "failed", "error": known.described(error)}, 1


def _options(values: dict[str, Any]) -> dict[str, Any]:
    return values["wandb"] if isinstance(values.get("wandb"), dict) else {}


def _identity(values: dict[str, Any], folder: Path, is_the_example: bool) -> dict[str, Any]:
    group, name = multirun.group_and_name(folder)
    # A sweep ignores WANDB_RUN_ID, which would merge all its jobs into one run.
    identity = {
        "id": (not group and os.environ.get("WANDB_RUN_ID")) or secrets.token_hex(4),
        "group": group,
        "name": name,
    }
    if name is None and "WANDB_NAME" not in os.environ and is_the_example:
        identity["name"] = multirun.name_of_a_single_run()
    if "WANDB_PROJECT" not in os.environ:
        identity["project"] = "trackdiag"
    options = _options(values)
    identity |= {key: options[key] for key in ("project", "entity", "group", "name", "tags") if options.get(key)}
    if name and options.get("name"):
        identity["name"] = f"{options['name']} {name}"
    return identity

"""One W&B run for each Hydra job, in the job's own folder, and always closed."""

from __future__ import annotations

import contextlib
import os
import secrets
import shlex
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb
from hydra.core.hydra_config import HydraConfig

from trackdiag import run_file
from trackdiag.monitor import new_folder
from trackdiag.notices import InputError, say
from trackdiag.sinks.record import claim
from trackdiag.sinks.wandb_outbox import outbox_of
from trackdiag.training import config, multirun, ranks
from trackdiag.training.schema import Mode
from trackdiag.watching import recording_to

INIT_SECONDS = 20.0
FINISH_SECONDS = 60.0


def run_folder(cfg: Any) -> Path:
    """The folder being resumed, or Hydra's output folder, or outside Hydra a new one."""
    resume = cfg.get("resume")
    if isinstance(resume, str) and run_file.read(Path(resume).expanduser()):
        return Path(resume).expanduser().absolute()
    return Path(HydraConfig.get().runtime.output_dir) if HydraConfig.initialized() else new_folder()


@contextlib.contextmanager
def experiment(cfg: Any) -> Iterator[Any]:
    """Open a W&B run that holds the resolved `cfg`, and yield it.

    An optional `cfg.wandb` may set `mode`, `project`, `entity`, `group`, `name` and `tags`. With no login the run is
    offline. A `watch` inside records to the job's folder and sends its samples live.
    """
    if ranks.rank():
        with wandb.init(mode="disabled") as run:
            yield run
        return
    values = config.shareable(cfg)
    folder = run_folder(values)
    with contextlib.ExitStack() as stack:
        stack.callback(claim(folder, ".run.lock").release)
        earlier = run_file.read(folder)
        if earlier and not values.get("resume"):
            raise InputError(f"{folder} already holds a run. Go on with it by resume={folder}, or choose a new folder")
        identity = earlier.get("wandb") or _identity(values, folder)
        run = open_run(folder, identity, values, resume=bool(earlier))
        ending = {"status": "finished", "error": None}
        exit_code = 0
        try:
            run_file.update(folder, config=values, wandb={**identity, "id": run.id}, status="running", error=None)
            if not earlier:
                run_file.update(folder, choices=multirun.choices())
            with recording_to(folder):
                yield run
        except BaseException as error:
            ending, exit_code = _ending(error)
            if exit_code == 128 + signal.SIGTERM:
                run.mark_preempting()
            raise
        finally:
            with contextlib.suppress(OSError):  # a full disk must not hide the error that it caused
                run_file.update(folder, **ending)
            close_run(run, exit_code)


def _ending(error: BaseException) -> tuple[dict[str, Any], int]:
    if isinstance(error, KeyboardInterrupt):
        return {"status": "interrupted"}, 255  # the code that W&B shows as "killed"
    if isinstance(error, SystemExit) and not error.code:
        return {"status": "finished"}, 0
    if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
        return {"status": "interrupted"}, 128 + signal.SIGTERM
    return {"status": "failed", "error": f"{type(error).__name__}: {error}"}, 1


def _options(values: dict[str, Any]) -> dict[str, Any]:
    return values["wandb"] if isinstance(values.get("wandb"), dict) else {}


def _identity(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    group, name = multirun.group_and_name(folder)
    # WANDB_RUN_ID would make one run of all the jobs of a sweep.
    identity = {"id": secrets.token_hex(4) if group else None, "group": group, "name": name}
    if "WANDB_PROJECT" not in os.environ:
        identity["project"] = "trackdiag"
    options = _options(values)
    identity |= {key: options[key] for key in ("project", "entity", "group", "name", "tags") if options.get(key)}
    if name and options.get("name"):
        identity["name"] = f"{options['name']} {name}"
    return identity


def open_run(folder: Path, identity: dict[str, Any], values: dict[str, Any], resume: bool = False) -> Any:
    """A run whose steps are ours. It never prompts, and goes offline where it cannot go online."""
    mode = str(_options(values).get("mode") or "auto").lower()
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE", "online").replace("dryrun", "offline")
    if mode not in Mode.__members__:
        raise InputError(f"wandb.mode must be one of {', '.join(Mode.__members__)}, not {mode!r}")
    # Silent, because we say where the run is ourselves, in one line.
    wandb.setup(wandb.Settings(silent=True))
    settings = wandb.Settings(silent=True, console="off", init_timeout=INIT_SECONDS, finish_timeout=FINISH_SECONDS)

    def start(mode: Any) -> Any:
        again: Any = "allow" if resume else None
        return wandb.init(
            dir=folder, config=values, mode=mode, settings=settings, reinit="finish_previous", resume=again, **identity
        )

    try:
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            say("no W&B login was found, so this run is offline")
            mode = "offline"
        try:
            run = start(mode)
        except wandb.errors.CommError as error:
            say(f"W&B could not be reached ({str(error).splitlines()[0]}), so this run is offline")
            run = start("offline")
    except (wandb.errors.UsageError, ValueError) as error:
        raise InputError(f"W&B refused the run's settings: {error}") from error
    if not run.disabled:
        outbox_of(run).live = True
        if not run.offline:
            say(f"the W&B run is at {run.url}")
    return run


def close_run(run: Any, exit_code: int = 0) -> None:
    files = Path(run.dir).parent if run.offline and not run.disabled else None
    run.finish(exit_code=exit_code)
    if files is not None:
        say(f"to upload the W&B run: wandb sync {shlex.quote(str(files))}")

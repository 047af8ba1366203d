"""Hydra's command line around a job, with short messages for bad input and no half-made run left behind."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from trackdiag.notices import InputError, say
from trackdiag.store import run_file
from trackdiag.training import config, hydra_patches, multirun, overrides, ranks, starting
from trackdiag.training.credentials import Secrets
from trackdiag.training.messages import explained
from trackdiag.training.sweeps import Compare

_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # installed, or a checkout


def launch(job: Callable[[DictConfig], Any], arguments: Sequence[str] | None = None) -> None:
    """Run `job(cfg)` as `@hydra.main` would on trackdiag's configs, with `arguments` or else the command line."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for a `_target_` in the user's own files
    try:
        given, flags = overrides.apart_from_flags(arguments)
        arguments = [overrides.tidied(text) for text in given]
        for text in arguments:
            overrides.refuse_secrets(text)
        config_name, arguments = starting.config_and_overrides(arguments, flags, CONF)
        if ranks.rank():  # rank 0 alone has a folder
            arguments = [*arguments, "hydra.run.dir=.", "hydra.output_subdir=null"]
        try:
            with hydra_patches.as_command_line([*arguments, *flags]):
                hydra.main(str(CONF), config_name, version_base="1.3")(_tidy_on_refusal(job))()
        finally:
            Compare.finish()
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, UnicodeDecodeError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1" or not _is_users(error):
            raise
        say(f"error: {explained(error, arguments, CONF)}")
        sys.exit(2)


def _tidy_on_refusal(job: Callable[[DictConfig], Any]) -> Callable[[DictConfig], Any]:
    @functools.wraps(job)
    def run(cfg: DictConfig) -> Any:
        try:
            return job(cfg)
        except Exception as error:
            folder = Path(HydraConfig.get().runtime.output_dir)
            if multirun.is_multirun() and not run_file.read(folder):  # so that the comparison shows what became of it
                with contextlib.suppress(InputError, OmegaConfBaseException):
                    failure = {"status": "failed", "error": Secrets(config.plain(cfg)).described(error)}
                    run_file.update(folder, config=config.shareable(cfg), choices=multirun.choices(), **failure)
            # Hydra makes the folder before the job can look at its config.
            elif (
                isinstance(error, InputError)
                and not ranks.rank()
                and {file.name for file in folder.iterdir()} <= {".hydra", ".run.lock"}
            ):
                shutil.rmtree(folder / ".hydra", ignore_errors=True)
                (folder / ".run.lock").unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    for empty in (folder, *folder.parents[:2]):
                        if Path.cwd() in empty.parents or empty == folder:
                            empty.rmdir()
            raise

    return run


def _is_users(error: Exception) -> bool:
    """An OSError is bad input only where Hydra met it, on its folders and files. One in training keeps its trace."""
    if not isinstance(error, OSError | UnicodeDecodeError):
        return True
    trace, modules = error.__traceback__, []
    while trace is not None:
        modules.append(trace.tb_frame.f_globals.get("__name__", ""))
        trace = trace.tb_next
    return __name__ not in modules[1:]

"""Hydra's command line around a job, with short messages for bad input and no half-made run left behind."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trackdiag import run_file
from trackdiag.notices import InputError, say
from trackdiag.training import config, multirun, overrides, ranks, resume, schema
from trackdiag.training.messages import explained
from trackdiag.training.sweeps import Compare

_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # installed, or a checkout
_RESUMED = "trackdiag_resumed"


def launch(job: Callable[[DictConfig], Any], arguments: Sequence[str] | None = None) -> None:
    """Run `job(cfg)` as `@hydra.main` would on trackdiag's configs, with `arguments` or else the command line."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for a `_target_` in the user's own files
    try:
        arguments = [text if text.startswith("-") else overrides.tidied(text) for text in arguments]
        config_name, arguments = _resuming(arguments)
        if ranks.rank():  # rank 0 alone has a folder
            arguments = [*arguments, "hydra.run.dir=.", "hydra.output_subdir=null"]
        try:
            with _as_command_line(arguments):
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


def _resuming(arguments: list[str]) -> tuple[str, list[str]]:
    """With `resume=FOLDER`, the config stored there takes the place of `config.yaml`."""
    given = [overrides.value_of(text) for text in arguments if text.startswith("resume=")]
    if not given or given[-1] is None:
        _refuse_a_used_folder(arguments)
        return "config", arguments
    folder = Path(given[-1]).expanduser().absolute()
    stored = resume.stored_config(folder)
    if {"-m", "--multirun"} & set(arguments):
        raise InputError("resume goes on with one run, so it cannot be used with --multirun")
    kept = []
    for text in arguments:
        key, _, value = text.partition("=")
        if key == "sweep":
            raise InputError("resume goes on with one run, so it cannot be used with sweep=")
        if key in schema.GROUPS:  # the first command again, with resume= added, is fine
            chosen = run_file.read(folder).get("choices", {}).get(key)
            if value != chosen:
                raise InputError(f"{text} does not fit the run in {folder}, which has {key}={chosen}")
        elif key not in ("resume", "hydra.run.dir"):
            kept.append(f"+{text}" if re.match(r"\+[^+]", text) else text)
    # Settings that are newer than the stored run keep their defaults.
    defaults = {
        k: v for k, v in config.plain(OmegaConf.load(CONF / "config.yaml")).items() if k not in ("defaults", "hydra")
    }
    node = OmegaConf.merge(
        {"defaults": [schema.NAME, "_self_", {"override hydra/job_logging": "stdout"}]},
        defaults,
        stored,
        {"resume": str(folder), "hydra": {"run": {"dir": str(folder)}, "output_subdir": None}},
    )
    ConfigStore.instance().store(name=_RESUMED, node=node)
    return _RESUMED, kept


def _refuse_a_used_folder(arguments: list[str]) -> None:
    """Before Hydra writes its own files over the earlier run's."""
    for key, file in (("hydra.run.dir=", run_file.FILE_NAME), ("hydra.sweep.dir=", multirun.SWEEP_FILE)):
        for folder in (overrides.value_of(text) for text in arguments if text.startswith(key)):
            if folder and not ranks.rank() and os.path.exists(os.path.join(folder, file)):
                go_on = f"Go on with it by resume={folder}, or choose" if file == run_file.FILE_NAME else "Choose"
                raise InputError(f"{folder} already holds a run. {go_on} a new folder")


@contextlib.contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [sys.argv[0], *arguments]
        if "HYDRA_FULL_ERROR" not in os.environ:  # so that errors reach us, and are not printed first
            undo.callback(os.environ.pop, "HYDRA_FULL_ERROR")
            os.environ["HYDRA_FULL_ERROR"] = "1"
        # Notepad's byte order mark would hide a file's `# @package` line, and its values would land elsewhere.
        read_header = vars(ConfigSource)["_get_header_dict"]
        undo.callback(setattr, ConfigSource, "_get_header_dict", read_header)
        ConfigSource._get_header_dict = staticmethod(lambda text: read_header(text.lstrip("\ufeff")))  # type: ignore[method-assign, assignment]
        if hasattr(argparse.ArgumentParser, "_check_help"):  # Python 3.14 refuses Hydra 1.3's lazy help text
            undo.callback(setattr, argparse.ArgumentParser, "_check_help", argparse.ArgumentParser._check_help)
            argparse.ArgumentParser._check_help = lambda *_: None
        yield


def _tidy_on_refusal(job: Callable[[DictConfig], Any]) -> Callable[[DictConfig], Any]:
    @functools.wraps(job)
    def run(cfg: DictConfig) -> Any:
        try:
            return job(cfg)
        except Exception as error:
            folder = Path(HydraConfig.get().runtime.output_dir)
            if multirun.is_multirun() and not run_file.read(folder):  # so that the comparison shows what became of it
                with contextlib.suppress(InputError, OmegaConfBaseException):
                    failure = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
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

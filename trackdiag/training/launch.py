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
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trackdiag import run_file
from trackdiag.notices import InputError, near, say
from trackdiag.training import config, multirun, overrides, ranks, resume, schema
from trackdiag.training.sweeps import Compare

_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # installed, or a checkout
_GROUPS = ("task", "optimizer")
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
    except (InputError, HydraException, OmegaConfBaseException, yaml.YAMLError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1" or not _is_users(error):
            raise
        say(f"error: {_explained(error, arguments)}")
        sys.exit(2)


def _resuming(arguments: list[str]) -> tuple[str, list[str]]:
    """With `resume=FOLDER`, the config stored there takes the place of `config.yaml`."""
    given = [overrides.value_of(text) for text in arguments if text.startswith("resume=")]
    if not given or given[-1] is None:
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
        if key in _GROUPS:  # the first command again, with resume= added, is fine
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


@contextlib.contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [sys.argv[0], *arguments]
        if "HYDRA_FULL_ERROR" not in os.environ:  # so that errors reach us, and are not printed first
            undo.callback(os.environ.pop, "HYDRA_FULL_ERROR")
            os.environ["HYDRA_FULL_ERROR"] = "1"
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
                with contextlib.suppress(OSError, OmegaConfBaseException):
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
    if not isinstance(error, OSError):
        return True
    trace, modules = error.__traceback__, []
    while trace is not None:
        modules.append(trace.tb_frame.f_globals.get("__name__", ""))
        trace = trace.tb_next
    return __name__ not in modules[1:]


def _explained(error: Exception, arguments: list[str]) -> str:
    text = str(error).strip()
    if isinstance(error, OSError) and error.filename:
        return f"cannot write to {error.filename}: {error.strerror}. Choose another folder with hydra.run.dir="
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        extra = {"joblib": "sweep", "submitit": "cluster"}.get(name.partition("_")[0])
        if extra and group == "hydra/launcher":
            return f'the {name} launcher is not installed. In the trackdiag checkout, run: pip install ".[{extra}]"'
        return f"there is no {group} named {name!r}; the choices are {', '.join(error.options)}"
    if isinstance(error, yaml.YAMLError):
        tab = " YAML is indented with spaces, not tabs." if "\\t" in text else ""
        return f"a config file is not valid YAML.{tab} {' '.join(text.split())}"
    unknown = re.match(r"Could not override '(.+?)'", text)
    if unknown and isinstance(error, ConfigCompositionException):
        keys = _keys(arguments)
        return f"there is no setting {unknown[1]!r}. The nearest are: {near(unknown[1], keys)}. --help lists them all"
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, OmegaConfBaseException):
        where = f"{cause.full_key}: " if cause.full_key else ""
        return where + str(cause).splitlines()[0]
    return re.split(r"\n(?:Config search path:|See https)", text)[0].strip()


def _keys(arguments: list[str]) -> list[str]:
    choices = [text for text in arguments if text.partition("=")[0] in _GROUPS and "," not in text]
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        try:
            cfg = hydra.compose("config", choices)
        except HydraException:
            cfg = hydra.compose("config")
    values: Any = OmegaConf.to_container(cfg)
    return [*run_file.flat(values), *_GROUPS]

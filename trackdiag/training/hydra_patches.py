"""What must be changed in Hydra 1.3 while a job runs. All of it is put back afterwards."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterator

from hydra.core.hydra_config import HydraConfig
from hydra.plugins.config_source import ConfigSource


def _package_line(text: str) -> str:
    """Hydra misses it after a byte order mark, a comment or `---`, and the file's values then land elsewhere."""
    lines = (line.strip() for line in text.lstrip("\ufeff").splitlines())
    head = itertools.takewhile(lambda line: line in ("", "---") or line.startswith("#"), lines)
    return next((line for line in head if re.fullmatch(r"#\s*@package\s+\S+", line)), "")


@contextlib.contextmanager
def as_command_line(arguments: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        # A multirun leaves its own behind, and a later `experiment` would take itself for one of its jobs.
        undo.callback(setattr, HydraConfig.instance(), "cfg", HydraConfig.instance().cfg)
        sys.argv = [sys.argv[0], *arguments]
        if "HYDRA_FULL_ERROR" not in os.environ:  # so that errors reach us, and are not printed first
            undo.callback(os.environ.pop, "HYDRA_FULL_ERROR")
            os.environ["HYDRA_FULL_ERROR"] = "1"
        read_header = vars(ConfigSource)["_get_header_dict"]
        undo.callback(setattr, ConfigSource, "_get_header_dict", read_header)
        ConfigSource._get_header_dict = staticmethod(lambda text: read_header(_package_line(text)))  # type: ignore[method-assign, assignment]
        if hasattr(argparse.ArgumentParser, "_check_help"):  # Python 3.14 refuses Hydra 1.3's lazy help text
            undo.callback(setattr, argparse.ArgumentParser, "_check_help", argparse.ArgumentParser._check_help)
            argparse.ArgumentParser._check_help = lambda *_: None
        yield

"""Overrides as people and sweep agents write them, turned into what Hydra's grammar takes."""

from __future__ import annotations

import os

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from trackdiag.notices import InputError
from trackdiag.training import credentials
from trackdiag.training.schema import CHOICES

PATH_KEYS = ("resume", "hydra.run.dir", "hydra.sweep.dir")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def tidied(override: str) -> str:
    """
    >>> [tidied(text) for text in ("norm.placement=Pre,None", "clip_grad_norm=None", "resume=my runs/a=b")]
    ['norm.placement=pre,none', 'clip_grad_norm=null', "resume='my runs/a=b'"]
    """
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if not equals or value[:1] in ("'", '"'):
        return override
    if name.lower().endswith("api_key") and name.startswith("wandb."):
        raise InputError("an API key must not be in a config, which is stored. Use `wandb login` or WANDB_API_KEY")
    if name in CHOICES:
        return f"{key}={','.join('none' if v == 'null' else v for v in value.lower().split(','))}"
    if value in ("None", "null"):  # a W&B agent writes Python's None
        return f"{key}=null"
    if name in PATH_KEYS:
        return f"{key}={quoted(os.path.expanduser(value))}"
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        # A glob, a name with spaces or non-ASCII letters. Anything with brackets is left for Hydra to explain.
        return override if set(value) & set("[]{}()") else f"{key}={quoted(value)}"
    return override


def refuse_secrets(override: str) -> None:
    """Before Hydra writes the command line to the run's folder."""
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:  # Hydra will say why
        return
    values = list(parsed.sweep_iterator()) if parsed.is_choice_sweep() else parsed.value()
    written = {parsed.key_or_group: values}
    credentials.refuse_hidden(credentials.Secrets().hidden(written, written))


def value_of(override: str) -> str | None:
    value = OverridesParser.create().parse_override(override).value()
    return None if value is None else str(value)

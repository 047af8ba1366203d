"""Holds `docs/glossary.md` to what real runs log."""

import re

from tests.support.toy import ROOT


def entries():
    """(section, key as a regex, whether it is always logged) for each key in the tables' first columns."""
    for section in (ROOT / "docs/glossary.md").read_text().split("\n## ")[1:]:
        for first, rest in re.findall(r"^\| (`.+?) \|(.*)$", section, re.MULTILINE):
            for key in re.findall(r"`(.+?)`", first):
                yield section.partition("\n")[0], re.sub(r"<\w+>", ".+", re.escape(key)), "Only " not in rest


def assert_documented(run, sections):
    """Every key of `run` is in the glossary, and every key that `sections` promise is in `run`."""
    keys = {key for row in run.rows for key in row if not key.startswith(("_", "Custom Chart Tables/"))} | set(
        run.charts
    )
    known = list(entries())
    assert {section for section, _, _ in known} >= set(sections)
    assert not [key for key in keys if not any(re.fullmatch(pattern, key) for _, pattern, _ in known)]
    promised = [pattern for section, pattern, always in known if always and section in sections]
    assert not [pattern for pattern in promised if not any(re.fullmatch(pattern, key) for key in keys)]

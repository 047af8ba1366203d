"""Find the runs in some folders, and write their page."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from trackdiag import run_file
from trackdiag.atomic import write_atomically
from trackdiag.notices import InputError
from trackdiag.sinks.history import load
from trackdiag.sinks.record_format import FILE_NAME
from trackdiag.views.comparison import Comparison, Run
from trackdiag.views.page import comparison_page, run_page

MOST_RUNS = 500
_DEEPEST = 4


def _run_folders(folder: Path, depth: int = 0) -> Iterator[Path]:
    if (folder / FILE_NAME).exists() or (folder / run_file.FILE_NAME).exists():
        yield folder
    elif depth < _DEEPEST and os.access(folder, os.R_OK):
        below = (child for child in folder.iterdir() if child.is_dir() and not child.name.startswith("."))
        for child in sorted(below, key=lambda child: (len(child.name), child.name)):
            yield from _run_folders(child, depth + 1)


def find_runs(paths: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Each path is a record, a watch dir, a run folder, or a folder with those below it."""
    places: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        found = [path] if path.is_file() else list(_run_folders(path))
        if not found:
            raise InputError(f"{path} holds no trackdiag run: no {FILE_NAME} was found in it or below it")
        places |= {place.resolve(): place for place in found}
    if len(places) > MOST_RUNS:
        raise InputError(f"that is {len(places)} runs, and a page compares at most {MOST_RUNS}; name fewer folders")
    return [_read(place, alone=len(places) == 1) for place in places.values()]


def _read(place: Path, alone: bool) -> Run:
    try:
        recorded = place.is_file() or (place / FILE_NAME).exists()
        folder = place.parent if place.name == FILE_NAME else place
        return Run(folder.absolute(), load(place) if recorded else None, run_file.read(folder))
    except InputError as error:
        if alone:
            raise
        return Run(place.absolute(), None, {"status": "unreadable", "error": str(error)})


def write_page(runs: Sequence[Run], file: Path) -> Path:
    html = run_page(runs[0]) if len(runs) == 1 else comparison_page(Comparison(runs))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, lambda stream: stream.write(html.encode()))
    except OSError as error:
        raise InputError(f"cannot write the page to {file}: {error.strerror}") from None
    return file

"""Reads back what the real SDK wrote for an offline run."""

import functools
import json
import struct
from pathlib import Path

from wandb.proto import wandb_internal_pb2

BLOCK, HEADER = 32768, 7


def records(file):
    data, position, pending = file.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if BLOCK - position % BLOCK < HEADER:
            position += BLOCK - position % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (1, 4) and position <= len(data):
            yield wandb_internal_pb2.Record.FromString(pending)
            pending = b""


def nest(items, into):
    for item in items:
        *parents, last = list(item.nested_key) or [item.key]
        place = into
        for key in parents:
            place = place.setdefault(key, {})
        place[last] = json.loads(item.value_json)
    return into


class OfflineRun:
    def __init__(self, file):
        self.file = file
        self.rows, self.artifacts, self.alerts, self.config, self.summary = [], [], [], {}, {}
        self.definitions = []
        self.exit_code = None
        for record in records(file):
            kind = record.WhichOneof("record_type")
            if kind == "history":
                self.rows.append(nest(record.history.item, {}))
            elif kind == "run":
                self.info = record.run
                nest(record.run.config.update, self.config)
            elif kind == "config":
                nest(record.config.update, self.config)
            elif kind == "summary":
                nest(record.summary.update, self.summary)
            elif kind == "artifact":
                self.artifacts.append(record.artifact)
            elif kind == "alert":
                self.alerts.append(record.alert)
            elif kind == "metric":
                self.definitions += [record.metric] * (not record.metric.expanded_from_glob)
            elif kind == "exit":
                self.exit_code = record.exit.exit_code

    @functools.cached_property
    def defined(self):
        """Each logged key's definition: its own last one, or else that of the one glob that matches it."""
        own = {metric.name: metric for metric in self.definitions if metric.name}
        globs = {metric.glob_name[:-1]: metric for metric in self.definitions if metric.glob_name}
        for key in {key for row in self.rows for key in row if not key.startswith("_")} - set(own):
            matching = [metric for start, metric in globs.items() if key.startswith(start)]
            assert len(matching) < 2, f"W&B would pick a glob for {key} at random"
            own |= {key: matching[0]} if matching else {}
        return own

    @property
    def axes(self):
        return {key: metric.step_metric for key, metric in self.defined.items()}

    @property
    def keys(self):
        return {key for row in self.rows for key in row if not key.startswith("_")} | set(self.charts)

    @property
    def shown(self):
        return self.keys - {key for key, metric in self.defined.items() if metric.options.hidden}

    @property
    def charts(self):
        return self.config.get("_wandb", {}).get("visualize", {})

    def series(self, key):
        return {row["trackdiag/step"]: row[key] for row in self.rows if key in row}

    def table(self, key):
        """The rows of the last table logged under `key`."""
        logged = [row[key] for row in self.rows if key in row][-1]
        table = json.loads((self.file.parent / "files" / logged["path"]).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def offline_runs(folder):
    return [OfflineRun(file) for file in sorted(Path(folder).glob("**/offline-run-*/*.wandb"))]


def finished(run):
    folder = Path(run.dir).parent
    run.finish()
    return OfflineRun(next(folder.glob("*.wandb")))

"""Reads back what the real SDK wrote for an offline run."""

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
        self.rows, self.artifacts, self.alerts, self.config, self.summary, self.axes = [], [], [], {}, {}, {}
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
                self.axes[record.metric.name] = record.metric.step_metric
            elif kind == "exit":
                self.exit_code = record.exit.exit_code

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

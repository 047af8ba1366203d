import json
from pathlib import Path

import wandb

from tests.support.offline import finished, offline_runs, records
from tests.support.toy import mlp, train
from trackdiag import watch
from trackdiag.sinks.keys import STEP
from trackdiag.sinks.wandb.catch_up import catch_up
from trackdiag.sinks.wandb.private import values_in_run_file
from trackdiag.store import run_file


def test_a_torn_or_damaged_run_file_gives_the_rows_that_are_whole(run):
    for step in range(1, 41):
        run.log({STEP: step, "padding": "x" * (70_000 if step == 20 else 97 * step)})  # one row spans three blocks
    data, file = finished(run).file.read_bytes(), Path("copy.wandb")

    def steps_in(content):
        file.write_bytes(content)
        return list(values_in_run_file(file, STEP))

    assert steps_in(data) == list(range(1, 41))
    for size in [*range(16), *range(32_760, 32_780), *range(16, len(data), 4999)]:
        steps = steps_in(data[:size])
        items = [item for record in records(file) for item in record.history.item]
        assert steps == [json.loads(item.value_json) for item in items if STEP in (item.key, *item.nested_key)]
        assert steps_in(data[:size] + bytes(50_000)) == steps  # a crash of the machine may leave zeros
    middle = data.index(b"x" * 20_000) + 100
    assert steps_in(data[:middle] + b"y" + data[middle + 1 :]) == list(range(1, 20))
    assert steps_in(b"not a run" * 99) == []


def test_a_resume_sends_only_the_lost_rows_under_the_watchs_name(tmp_path):
    with watch(model := mlp(), every=1, dir=tmp_path, run=False):
        train(model, 6)
    run_file.update(tmp_path, unsent=2)
    with wandb.init(mode="offline", dir=tmp_path, id="one") as first:
        first.log({STEP: 4})
    Path(first.dir).parent.rename(tmp_path / "wandb/offline-run-20000101_000000-one")
    with wandb.init(mode="offline", dir=tmp_path, id="one") as second:
        catch_up(second, tmp_path, {"name": "actor"})
    assert list(offline_runs(tmp_path)[-1].series("grad_norm/actor.0.bias")) == [4, 5, 6]

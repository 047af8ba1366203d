from pathlib import Path

import pytest
import yaml

from tests.support.forked import forked
from tests.support.offline import offline_runs
from tests.support.toy import CUSTOM, ROOT, python, trackdiag_train
from trackdiag.store.runs import find_runs

ONE_OF_EACH = "steps=2", *CUSTOM, "norm.kind=rms", "norm.affine=true", "hydra.sweep.dir=sweep"


@pytest.mark.slow
def test_the_ready_sweep_runs_in_parallel_and_adds_a_summary_run():
    # Each worker reads the config files again, and must read a byte order mark as the launcher does.
    Path("own/optimizer").mkdir(parents=True)
    Path("own/optimizer/mine.yaml").write_text(
        "# @package _global_\noptimizer: {_target_: torch.optim.SGD, lr: 0.1}", "utf-8-sig"
    )
    swept = "norm.placement=pre,post", "seed=0,1", "optimizer=mine", "--config-dir", "own"
    done = python(ROOT / "train_example.py", "sweep=layer_norm", *swept, *ONE_OF_EACH)
    runs = {run.info.display_name: run for run in offline_runs("sweep")}
    assert set(runs) == {"comparison", *(f"norm.placement={p},seed={s}" for p in ("pre", "post") for s in "01")}
    assert len({run.info.run_group for run in runs.values()}) == 1
    assert {(row["norm.placement"], row["runs"]) for row in runs["comparison"].table("tables/settings")} == {
        ("pre", 2),
        ("post", 2),
    }
    assert "Joblib" in done.stdout and done.stdout.endswith(
        f"comparison page: {Path('sweep/comparison.html').absolute()}\n"
    )


@pytest.mark.slow
def test_submitit_runs_it_locally():
    launcher = "hydra/launcher=submitit_local", "wandb.mode=disabled"
    done = forked(
        ROOT / "train_example.py", "sweep=layer_norm", *launcher, "norm.placement=pre", "seed=0,1", *ONE_OF_EACH
    )
    assert len(list(Path("sweep").glob("*/record.sqlite"))) == 2 and "differ by their seed alone" in done.stdout


@pytest.mark.filterwarnings("ignore::trackdiag.TrackdiagWarning")
@pytest.mark.slow
def test_jobs_that_crash_or_diverge_are_shown_and_the_others_go_on(capsys):
    options = "optimizer=sgd", "optimizer.lr=-1,1e30,0.1", "steps=4", "wandb.mode=disabled", "hydra.sweep.dir=sweep"
    assert trackdiag_train("-m", *options) == 2
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    rows = {line[0]: " ".join(line[1:]) for line in lines if line[:1] in (["-1"], ["1e+30"], ["0.1"])}
    assert next(iter(rows)) == "0.1" and "1 crashed" in rows["-1"] and "1 diverged" in rows["1e+30"]
    assert Path("sweep/comparison.html").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::trackdiag.TrackdiagWarning")
@pytest.mark.parametrize(("task", "best"), [((), max), (("task=nearest_entity",), min)], ids=["accuracy", "loss"])
def test_optuna_follows_the_tasks_metric_and_goes_on_past_a_diverged_trial(task, best):
    search = "sweep=optuna", "optimizer.lr=choice(1e30,0.03,0.001)", "hydra.sweeper.n_trials=6", "optimizer=sgd"
    quiet = "steps=6", "stop_on_error=true", "wandb.mode=disabled", "hydra.sweep.dir=sweep"
    assert trackdiag_train(*task, *search, *quiet) == 0
    runs = find_runs(["sweep"])
    scores = [run.final(run.info["metric"]) for run in runs if not run.has_diverged]
    assert len(runs) == 6 and 1 < len(set(scores)) <= len(scores) < 6
    found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert found["best_value"] == pytest.approx(best(scores))

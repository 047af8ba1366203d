"""The real SDK, after an edit that gives the private methods which trackdiag wraps other names."""

import re
import shutil
from pathlib import Path

import pytest
import wandb

from tests.support.forked import forked
from tests.support.offline import offline_runs

PROGRAM = """
import sys; sys.path.insert(0, "next")
import wandb, trackdiag
from tests.support import toy
from trackdiag.sinks.wandb import media
media.MOST_CHARTS = 0
assert not hasattr(wandb.Run, "_log")
for ending in ("wandb.finish", "with", "step="):
    with wandb.init(mode="offline", name=ending):
        model = toy.mlp()
        monitor = trackdiag.watch(model, every=1, rules=False)
        for i in range(3):
            toy.train(model, 1)
            monitor.flush()
            wandb.log({"mine": i}, **({"step": 10 * i} if ending == "step=" else {}))
        if ending == "wandb.finish":
            wandb.finish()
"""


@pytest.mark.slow
def test_the_public_methods_are_followed_with_one_warning():
    real = Path(wandb.__file__).parent
    shutil.copytree(real, "next/wandb", ignore=shutil.ignore_patterns("bin", "__pycache__"))
    Path("next/wandb/bin").symlink_to(real / "bin")
    source = Path("next/wandb/sdk/wandb_run.py")
    private = r"(?<=def )_(log|finish|define_metric)\b|(?<=self\.)_(log|finish|define_metric)\b"
    source.write_text(re.sub(private, r"\g<0>_now", source.read_text()))
    done = forked("-c", PROGRAM, charts=True)  # which leaves wandb unimported
    assert done.stderr.count("follows its public methods (log, finish, define_metric)") == 1
    runs = {run.info.display_name: run for run in offline_runs(".")}
    assert len(runs) == 3
    for ending, run in runs.items():
        steps = [row["_step"] for row in run.rows if "mine" in row]
        assert steps == ([0, 10, 20] if ending == "step=" else [0, 1, 2]), ending
        assert "global/grad_norm" in run.rows[0] and list(run.series("global/grad_norm")) == [1, 2, 3], ending

"""Train with full diagnostics: python train_example.py [task=digits] [norm.placement=post] [seed=1] ...

The settings are in conf/. `trackdiag train` is the same job.
"""

from omegaconf import DictConfig

import trackdiag
from trackdiag.training import Job, launch


def train(cfg: DictConfig) -> float:
    job = Job(cfg)  # the model, data and optimizer that the config names
    with (
        trackdiag.experiment(cfg) as run,  # one W&B run, offline if there is no login
        trackdiag.watch(job.model, job.optimizer, **job.watch_options) as monitor,  # the line to add to your own loop
    ):
        job.fit(monitor, run)
    return job.summarise()


if __name__ == "__main__":
    launch(train)

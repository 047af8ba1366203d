# @package _global_
# Optuna searches for the best learning rate and placement, by the task's metric. Needs the `optuna` extra.
# Add or replace a dimension on the command line: 'optimizer.weight_decay=interval(0,0.2)'
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 12
    n_jobs: 1
    sampler:
      seed: 0
      n_startup_trials: 5
    params:
      optimizer.lr: tag(log, interval(1e-4, 1e-1))
      norm.placement: choice(none, pre, post)

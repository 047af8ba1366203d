# @package _global_
# The same question for entity attention. Add task=dodge to ask it of an RL task. Needs the `sweep` extra.
defaults:
  - override /task: nearest_entity
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  callbacks:
    compare:
      summary_run: true
  sweeper:
    params:
      norm.encoder: none,before,after
      norm.placement: none,pre,post
      norm.affine: true,false
      seed: 0,1,2

# @package _global_
# Does a norm keep a network able to learn, and does it need weight projection too? Needs the `sweep` extra.
defaults:
  - override /task: plasticity
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  callbacks:
    compare:
      summary_run: true
  sweeper:
    params:
      norm.placement: none,pre
      task.project: false,true
      seed: 0,1,2

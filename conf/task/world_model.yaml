# @package _global_
# An MDN-RNN on CartPole transitions, with its shuffled twin. Needs the `rl` extra.
defaults:
  - override /optimizer: adam

task:
  _target_: trackdiag.tasks.world_model.WorldModel
  count: 40000
  length: 4
  batch_size: 64
  width: 50
  layers: 2
  components: 1
  probe_every: 100

steps: 600
clip_grad_norm: 1.0
optimizer:
  lr: 5.0e-3
schedule:
  decay_steps: 600
diagnostics:
  exclude: [shuffled] # it is meant to ignore its input

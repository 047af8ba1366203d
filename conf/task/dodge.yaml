# @package _global_
# PPO with entity attention dodges bullets. Needs the `rl` extra.
defaults:
  - override /optimizer: adam

task:
  _target_: trackdiag.tasks.dodge.Dodge
  envs: 32
  rollout_steps: 32
  batch_size: 256
  entropy_weight: 0.003
  network:
    width: 32
    placement: ${norm.placement}
    kind: ${norm.kind}
    affine: ${norm.affine}
    qk: ${norm.qk}
    encoder: ${norm.encoder}

steps: 960
clip_grad_norm: 1.0
norm:
  placement: post
optimizer:
  lr: 2.0e-3
schedule:
  warmup_steps: 24
  decay_steps: 960
  final_fraction: 0.1

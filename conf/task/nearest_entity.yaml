# @package _global_
# Entity attention regresses the nearest of five points.
defaults:
  - override /optimizer: adam

task:
  _target_: trackdiag.tasks.nearest_entity.NearestEntity
  batch_size: 128
  model:
    _target_: trackdiag.tasks.entity_attention.EntityNetwork
    own_size: 3
    entity_size: 3
    outputs: 3
    width: 32
    placement: ${norm.placement}
    kind: ${norm.kind}
    affine: ${norm.affine}
    qk: ${norm.qk}
    encoder: ${norm.encoder}

steps: 1000
norm:
  placement: post
optimizer:
  lr: 5.0e-3
schedule:
  warmup_steps: 50
  decay_steps: 1000

# @package _global_
# The same algorithm with the settings of the Pong script in Deep Reinforcement Learning Hands-On.
# Needs the `atari` extra. These few steps show the diagnostics; learning to play takes millions of transitions.
defaults:
  - override /optimizer: adam

task:
  _target_: trackdiag.tasks.policy_gradient.PolicyGradient
  model:
    _target_: trackdiag.tasks.pong.PongPolicy
  envs:
    _target_: trackdiag.tasks.pong.envs
    count: 32
  batch_size: 128
  reward_steps: 10
  gamma: 0.99
  entropy_weight: 0.01
  baseline_steps: 7800 # the script's million transitions
  probe_every: 40

steps: 160 # 20,480 transitions
clip_grad_norm: 0.1
optimizer:
  lr: 1.0e-4
  eps: 1.0e-3
diagnostics:
  every: 40

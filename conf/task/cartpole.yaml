# @package _global_
# Policy gradient with a baseline and an entropy bonus. Needs the `rl` extra.
defaults:
  - override /optimizer: adam

task:
  _target_: trackdiag.tasks.policy_gradient.PolicyGradient
  model:
    _target_: trackdiag.tasks.cartpole.policy
    width: 64
  envs:
    _target_: trackdiag.tasks.cartpole.envs
    count: 32
  batch_size: 1024
  reward_steps: 64
  gamma: 0.99
  entropy_weight: 0.01
  baseline_steps: 2 # a baseline that lags the returns makes training collapse
  probe_every: 20
  names: [cart position, cart velocity, pole angle, pole angular velocity]

steps: 800
optimizer:
  lr: 2.5e-3
schedule:
  decay_steps: 800

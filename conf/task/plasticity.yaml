# @package _global_
# An MLP memorises random labels for 256 digits, 30 times over. Does it stay able to learn?
defaults:
  - override /optimizer: adam

task:
  _target_: trackdiag.tasks.plasticity.RedrawnLabels
  examples: 256
  redraw_every: 100
  project: false # scale each hidden layer's weight back to its first norm after each step
  model:
    _target_: trackdiag.tasks.plasticity.mlp
    width: 64
    depth: 2
    placement: ${norm.placement} # pre is before each ReLU, and post is after it
    kind: ${norm.kind}
    affine: ${norm.affine}

steps: 3000
evaluate_every: ${task.redraw_every} # at the end of each set of labels
optimizer:
  lr: 1.0e-2
diagnostics:
  rules:
    loss_spike: false # the loss jumps by design at each new set of labels
checkpoint:
  every: 1000

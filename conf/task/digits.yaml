# @package _global_
# A small transformer on scikit-learn's 8x8 handwritten digits.
task:
  _target_: trackdiag.training.Supervised
  batch_size: 64
  model:
    _target_: trackdiag.tasks.digits.DigitsTransformer
    width: 48
    depth: 3
    heads: 4
    placement: ${norm.placement}
    kind: ${norm.kind}
    affine: ${norm.affine}
    qk: ${norm.qk}
  data:
    _target_: trackdiag.tasks.digits.load
  loss:
    _target_: torch.nn.CrossEntropyLoss
    label_smoothing: 0.1

steps: 400
optimizer:
  lr: 3.0e-3
schedule:
  warmup_steps: 40
  decay_steps: 400
diagnostics:
  saliency: true
